/* Calls that block the daemon's thread, or stop the world, done a few at a time between requests.
 */
#include "server/base/counters.h"
#include "server/engine/internal.h"
#include "server/memory/region.h"

/* How long to hope that the device drains by itself, before holding launches back. */
static const uint64_t DRAIN_WAIT_NS = 10 * MILLISECOND;
static const uint64_t MAX_BLOCKING_NS = 200 * MICROSECOND;
/* Others count as active for this long after their last work on the device. */
static const uint64_t ACTIVE_NS = 20 * MILLISECOND;

enum job_state job_defer(struct job *job, bool drained, job_stage *then) {
    struct engine *engine = job->queue->engine;
    return drained ? job_wait_in(job, &engine->deferred_until_drained, "drain", then)
                   : job_wait_in(job, &engine->deferred, "its turn", then);
}

static bool wants_drain(const struct engine *engine) {
    return !list_is_empty(&engine->deferred_until_drained) || jit_has_images(engine->jit) ||
           !list_is_empty(&engine->allocator->dying_regions);
}

bool deferred_calls_are_waiting(const struct engine *engine) {
    return !list_is_empty(&engine->deferred) || wants_drain(engine);
}

bool engine_awaits_drain(const struct engine *engine) {
    return engine->drain_wanted_ns && wants_drain(engine);
}

/* Small jobs are held back last, and only for the microseconds that they take to end. */
static bool drain(struct engine *engine) {
    if (!engine->drain_wanted_ns)
        engine->drain_wanted_ns = engine->now_ns;
    /* That may take seconds, so only the next such call is held back meanwhile. */
    if (engine_is_in_library_call(engine)) {
        engine->hold = HOLD_NOTHING;
        return false;
    }
    if (engine_has_marks_ahead(engine)) {
        if (engine->now_ns - engine->drain_wanted_ns > DRAIN_WAIT_NS)
            engine->hold = HOLD_QUEUES;
        return false;
    }
    engine->hold = HOLD_ALL;
    return engine_is_drained(engine);
}

static void call_when_drained(struct engine *engine) {
    counters.drains++;
    do {
        if (jit_has_images(engine->jit))
            jit_load_one(engine->jit);
        else if (!list_is_empty(&engine->deferred_until_drained))
            job_advance(first_job(&engine->deferred_until_drained));
        else
            region_reclaim_piece(engine->allocator);
    } while (wants_drain(engine) && now_ns() - engine->now_ns < MAX_BLOCKING_NS);
    engine->hold = HOLD_NOTHING;
    engine->drain_wanted_ns = 0;
}

bool deferred_calls_turn(struct engine *engine) {
    if (engine->now_ns < engine->deferred_at_ns || !deferred_calls_are_waiting(engine))
        return false;
    bool has_plain = !list_is_empty(&engine->deferred);
    /* The two kinds take turns, so that neither a flood of one nor a slow drain starves the other.
     */
    bool drain_first = !has_plain || !engine->drained_last;
    engine->drained_last = drain_first && wants_drain(engine) && drain(engine);
    if (engine->drained_last)
        call_when_drained(engine);
    else if (has_plain && engine->hold != HOLD_ALL)
        job_advance(first_job(&engine->deferred));
    else
        return false;

    uint64_t now = now_ns(), worked_ns = MAX(engine->advanced_ns, engine->express_advanced_ns);
    if (engine->now_ns - worked_ns < ACTIVE_NS)
        engine->deferred_at_ns = now + MIN(2 * (now - engine->now_ns), DRAIN_WAIT_NS);
    return true;
}
