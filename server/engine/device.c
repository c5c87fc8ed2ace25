/* What is on the device, and whether it is making progress. */
#include "server/base/log.h"
#include "server/engine/engine.h"

#include <inttypes.h>
#include <stdio.h>

/* A fault shows only as marks that are not passed, and asking the driver takes time. */
static const uint64_t CHECK_EVERY_NS = 5 * MILLISECOND;

bool engine_has_marks_ahead(const struct engine *engine) {
    for (int queue = 0; queue < QUEUE_COUNT; queue++)
        if (engine->passed[queue] < engine->marked[queue])
            return true;
    return false;
}

bool engine_is_in_library_call(const struct engine *engine) {
    return engine->passed[QUEUE_LIBRARY] < engine->marked[QUEUE_LIBRARY];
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

void engine_fail(struct engine *engine, const struct error *cause) {
    if (engine->fatal_error.status)
        return;
    error_format(&engine->fatal_error, GPUOPS_DEVICE_FAILED,
                 "the daemon had a fatal CUDA error: %.400s", cause->message);
    log_message(LOG_ERR, "%s", engine->fatal_error.message);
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

/* A library call shows no progress until it ends, and its estimate is rough. */
static uint64_t stall_limit_seconds(const struct engine *engine) {
    return engine->settings->stuck_seconds +
           (engine_is_in_library_call(engine) ? 10 * MAX_LIBRARY_CALL_SECONDS : 0);
}

bool engine_health(const struct engine *engine, char *text, size_t size) {
    uint64_t stalled_ns = stall(engine);
    bool stalled = stalled_ns > stall_limit_seconds(engine) * SECOND / 4;
    if (stalled && !engine->fatal_error.status)
        snprintf(text, size, "the device has finished nothing for %.1f s",
                 (double)stalled_ns / SECOND);
    else
        snprintf(text, size, "%s", engine->fatal_error.status ? engine->fatal_error.message : "ok");
    return !stalled && !engine->fatal_error.status;
}

void engine_watch_device(struct engine *engine) {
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
    } else if (was_watching && stalled_ns > stall_limit_seconds(engine) * SECOND) {
        error_format(&cause, GPUOPS_DEVICE_FAILED,
                     "the device has finished nothing for %" PRIu64 " s",
                     stall_limit_seconds(engine));
        engine_fail(engine, &cause);
    }
}
