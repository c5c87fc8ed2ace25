/* The engine's turn, and its watch on the device's health. */
#include "server/base/log.h"
#include "server/base/workers.h"
#include "server/engine/executors/search.h"
#include "server/engine/internal.h"

#include <inttypes.h>
#include <stdio.h>

/* A fault shows only as marks that are not passed, and asking the driver takes time. */
static const uint64_t CHECK_EVERY_NS = 5 * MILLISECOND;

bool engine_open(struct engine *engine, struct allocator *allocator, struct compiler *compiler,
                 struct event_base *events, struct error *error) {
    *engine = (struct engine){.settings = allocator->settings,
                              .backend = allocator->backend,
                              .allocator = allocator,
                              .now_ns = now_ns()};
    struct link *lists[] = {&engine->ready,          &engine->retrying,
                            &engine->deadlines,      &engine->pollers,
                            &engine->express_posted, &engine->express_waiting,
                            &engine->quick_waiting,  &engine->contenders,
                            &engine->deferred,       &engine->deferred_until_drained};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    engine->deadline_timer = evtimer_new(events, deadlines_expire, engine);
    engine->jit = jit_new(engine, compiler);
    if (!engine->deadline_timer || !engine->jit)
        return fail_no_memory(error);
    return scans_open(engine, &engine->scans, error);
}

void engine_close(struct engine *engine) {
    if (engine->scans)
        scans_close(engine->scans);
    if (engine->deadline_timer)
        event_free(engine->deadline_timer);
    jit_free(engine->jit);
    shares_free(engine);
}

bool engine_has_marks_ahead(const struct engine *engine) {
    for (int queue = 0; queue < QUEUE_COUNT; queue++)
        if (engine->passed[queue] < engine->marked[queue])
            return true;
    return false;
}

uint64_t engine_mark(struct engine *engine, enum queue queue) {
    if (!engine_has_marks_ahead(engine))
        engine->advanced_ns = engine->now_ns;
    return engine->marked[queue] = engine->backend->ops->mark(engine->backend, queue);
}

bool engine_is_drained(struct engine *engine) {
    if (engine_has_marks_ahead(engine) || engine->express_count)
        return false;
    engine->may_be_resident = !engine->backend->ops->express_stop(engine->backend);
    return !engine->may_be_resident;
}

static void fail_all(struct engine *engine, struct link *list) {
    LIST_FOR_EACH (struct job, job, list, link) {
        list_remove(&job->link);
        job->error = engine->fatal_error;
        job_resume(job);
    }
}

void engine_fail(struct engine *engine, const struct error *cause) {
    if (engine->fatal_error.status)
        return;
    error_format(&engine->fatal_error, GPUOPS_DEVICE_FAILED,
                 "the daemon had a fatal CUDA error: %.400s", cause->message);
    log_message(LOG_ERR, "%s", engine->fatal_error.message);
}

static void abandon_device(struct engine *engine) {
    queues_abandon(engine);
    fail_all(engine, &engine->express_waiting);
    fail_all(engine, &engine->express_posted);
    fail_all(engine, &engine->quick_waiting);
    fail_all(engine, &engine->deferred);
    fail_all(engine, &engine->deferred_until_drained);
    engine->express_count = 0;
}

/* For how long the device has had work without finishing any. */
static uint64_t stall(const struct engine *engine) {
    uint64_t since_ns = engine->now_ns;
    if (engine_has_marks_ahead(engine))
        since_ns = engine->advanced_ns;
    if (engine->express_count)
        since_ns = MIN(since_ns, engine->express_advanced_ns);
    return engine->now_ns - since_ns;
}

bool engine_health(const struct engine *engine, char *text, size_t size) {
    uint64_t stalled_ns = stall(engine);
    bool stalled = stalled_ns > engine->settings->stuck_seconds * SECOND / 4;
    if (stalled && !engine->fatal_error.status)
        snprintf(text, size, "the device has finished nothing for %.1f s",
                 (double)stalled_ns / SECOND);
    else
        snprintf(text, size, "%s", engine->fatal_error.status ? engine->fatal_error.message : "ok");
    return !stalled && !engine->fatal_error.status;
}

static void watch_device(struct engine *engine) {
    for (int queue = 0; queue < QUEUE_COUNT; queue++) {
        if (engine->passed[queue] == engine->marked[queue])
            continue;
        uint64_t passed = engine->backend->ops->passed(engine->backend, (enum queue)queue);
        if (passed != engine->passed[queue])
            engine->advanced_ns = engine->now_ns;
        engine->passed[queue] = passed;
    }
    if (engine->now_ns - engine->checked_ns < CHECK_EVERY_NS)
        return;
    uint64_t stalled_ns = stall(engine);
    /* A gap between checks means that the daemon itself was stopped, and has yet to look. */
    bool was_watching = engine->now_ns - engine->checked_ns < SECOND;
    engine->checked_ns = engine->now_ns;
    struct error cause;
    if (stalled_ns < CHECK_EVERY_NS)
        return;
    if (!engine->backend->ops->check(engine->backend, &cause)) {
        engine_fail(engine, &cause);
    } else if (was_watching && stalled_ns > engine->settings->stuck_seconds * SECOND) {
        error_format(&cause, GPUOPS_DEVICE_FAILED,
                     "the device has finished nothing for %" PRIu64 " s",
                     engine->settings->stuck_seconds);
        engine_fail(engine, &cause);
    }
}

bool engine_turn(struct engine *engine) {
    bool any = false, device_is_shared = false;
    if (!engine->fatal_error.status)
        watch_device(engine);
    LIST_FOR_EACH (struct poller, poller, &engine->pollers, link) {
        any |= poller->busy && poller->turn(poller);
        device_is_shared |= poller->shares_device;
    }
    any |= workers_collect();
    any |= jobs_turn(engine);
    bool scanning = scans_are_busy(engine->scans);
    if (engine->fatal_error.status) {
        abandon_device(engine);
    } else {
        bool may_stay = engine->settings->spin && !device_is_shared && !scanning &&
                        engine->hold != HOLD_ALL && !engine->bulk_waiting &&
                        !engine->flights[QUEUE_BULK].count;
        any |= express_turn(engine, may_stay);
        any |= queues_turn(engine);
        any |= deferred_calls_turn(engine);
    }
    if (scans_are_busy(engine->scans))
        any |= scans_turn(engine->scans);
    return any;
}

bool engine_is_busy(const struct engine *engine) {
    LIST_FOR_EACH (struct poller, poller, &engine->pollers, link)
        if (poller->busy)
            return true;
    return !list_is_empty(&engine->ready) || !list_is_empty(&engine->retrying) ||
           engine->express_count || !list_is_empty(&engine->express_waiting) ||
           !queues_are_idle(engine) || scans_are_busy(engine->scans) ||
           (!engine->fatal_error.status && deferred_calls_are_waiting(engine));
}
