/* The engine: moves jobs along, shares the device fairly, and notices what has finished. */
#pragma once

#include "server/engine/shares.h"

/* How much is held back so that the device drains. */
enum hold {
    HOLD_NOTHING,
    HOLD_QUEUES,
    HOLD_ALL, /* express too */
};

struct engine {
    const struct settings *settings;
    struct backend *backend;
    struct allocator *allocator;
    uint64_t now_ns; /* at the start of this turn */
    uint32_t job_count, running_count;

    struct link ready, deadlines;
    struct link end_of_ready; /* in `ready` while its jobs are advanced */
    struct event *deadline_timer;
    uint64_t deadline_timer_ns;

    struct link executors;
    struct shares shares;

    uint32_t express_count; /* jobs posted and not ended */
    uint64_t express_advanced_ns;
    bool may_be_resident;

    uint64_t batch_backlog_ns; /* the estimates of the batches on the device */

    uint64_t marked[QUEUE_COUNT], passed[QUEUE_COUNT];
    uint64_t advanced_ns, checked_ns;

    struct link deferred, deferred_until_drained;
    enum hold hold;
    uint64_t deferred_at_ns, drain_wanted_ns;
    bool drained_last;

    struct jit *jit;

    /* Has a status after a fatal (sticky) CUDA error. No job starts after that. */
    struct error fatal_error;
};

struct compiler;

bool engine_open(struct engine *engine, struct allocator *allocator, struct compiler *compiler,
                 struct event_base *events, struct error *error);
/* With no job left. */
void engine_close(struct engine *engine);
/* True if something happened. */
bool engine_turn(struct engine *engine);
/* Whether there is something to come back for that no event will announce. */
bool engine_is_busy(const struct engine *engine);
/* Whether the device would idle if the next turn came tens of microseconds late. */
bool engine_is_urgent(const struct engine *engine);
/* Fused kernels that are being compiled, or wait to be loaded. */
size_t engine_pending_kernels(const struct engine *engine);

/* The rest is in device.c. */

/* Reads the marks, and looks for a fault if they have stopped. */
void engine_watch_device(struct engine *engine);
bool engine_has_marks_ahead(const struct engine *engine);
bool engine_is_in_library_call(const struct engine *engine);
bool engine_awaits_drain(const struct engine *engine);
/* Also tells a resident kernel to leave. */
bool engine_is_drained(struct engine *engine);
/* Says how the device is doing. False if it had a fatal error or has long finished nothing. */
bool engine_health(const struct engine *engine, char *text, size_t size);
/* Gives up on the context: the next turn fails what is on the device, so that the daemon can hand
 * over. */
void engine_fail(struct engine *engine, const struct error *cause);

/* Library kernels plan on having every multiprocessor, and another context would have to wait.
 * So would a planner that loads a library's kernel. */
static inline bool engine_allows_resident_kernel(const struct engine *engine) {
    return engine->settings->spin && engine->shares.device_is_free && engine->hold != HOLD_ALL &&
           !workers_have(TASK_PLAN) && !workers_have(TASK_FUNCTION);
}

static inline bool engine_may_launch(const struct engine *engine) {
    return engine->hold == HOLD_NOTHING && !engine->fatal_error.status;
}

/* Marks go through here, so that the engine knows when the device has drained or is stuck. Compare
 * the result with engine->passed[queue], which is refreshed every turn. */
uint64_t engine_mark(struct engine *engine, enum queue queue);
