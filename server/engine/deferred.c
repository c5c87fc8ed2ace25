/* Calls that block the daemon's thread, or stop the world, done in short spells between requests.
 */
#include "server/base/counters.h"
#include "server/engine/internal.h"
#include "server/memory/region.h"

/* How long to hope that the device drains by itself, before holding launches back. */
static const uint64_t PATIENCE_NS = 10 * MILLISECOND;
static const uint64_t SPELL_NS = 200 * MICROSECOND;
/* Others count as active for this long after their last work on the device. */
static const uint64_t ACTIVE_NS = 20 * MILLISECOND;

enum job_state job_chore(struct job *job, bool drained, job_stage *then) {
    struct engine *engine = job->queue->engine;
    return drained ? job_wait_in(job, &engine->drained_chores, "drain", then)
                   : job_wait_in(job, &engine->chores, "its turn", then);
}

static bool wants_drain(const struct engine *engine) {
    return !list_is_empty(&engine->drained_chores) || fusion_has_images(engine->fusion) ||
           !list_is_empty(&engine->store->dying_regions);
}

bool chores_are_waiting(const struct engine *engine) {
    return !list_is_empty(&engine->chores) || wants_drain(engine);
}

/* Small jobs are held back last, and only for the microseconds that they take to end. */
static bool drain(struct engine *engine) {
    if (!engine->drain_wanted_ns)
        engine->drain_wanted_ns = engine->now_ns;
    if (engine_has_marks_ahead(engine)) {
        if (engine->now_ns - engine->drain_wanted_ns > PATIENCE_NS)
            engine->hold = HOLD_QUEUES;
        return false;
    }
    engine->hold = HOLD_ALL;
    return engine_is_drained(engine);
}

static void do_drained_chores(struct engine *engine) {
    counters.drains++;
    do {
        if (fusion_has_images(engine->fusion))
            fusion_load_one(engine->fusion);
        else if (!list_is_empty(&engine->drained_chores))
            job_advance(first_job(&engine->drained_chores));
        else
            region_reclaim_piece(engine->store);
    } while (wants_drain(engine) && now_ns() - engine->now_ns < SPELL_NS);
    engine->hold = HOLD_NOTHING;
    engine->drain_wanted_ns = 0;
}

bool chores_turn(struct engine *engine) {
    if (engine->now_ns < engine->chore_at_ns || !chores_are_waiting(engine))
        return false;
    bool has_plain = !list_is_empty(&engine->chores);
    /* The two kinds take turns, so that neither a flood of one nor a slow drain starves the other.
     */
    bool drain_first = !has_plain || !engine->drained_last;
    engine->drained_last = drain_first && wants_drain(engine) && drain(engine);
    if (engine->drained_last)
        do_drained_chores(engine);
    else if (has_plain && engine->hold != HOLD_ALL)
        job_advance(first_job(&engine->chores));
    else
        return false;

    uint64_t now = now_ns(), worked_ns = MAX(engine->advanced_ns, engine->express_advanced_ns);
    if (engine->now_ns - worked_ns < ACTIVE_NS)
        engine->chore_at_ns = now + MIN(2 * (now - engine->now_ns), PATIENCE_NS);
    return true;
}
