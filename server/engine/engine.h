/* The engine: moves jobs along, shares the device fairly, and notices what has finished. */
#pragma once

#include "server/engine/job.h"

/* Something outside the engine that must be looked at every turn while it is `busy`. */
struct poller {
    struct link link;
    bool busy;          /* the loop does not sleep for long */
    bool shares_device; /* another context wants the GPU, so no kernel stays resident */
    bool (*turn)(struct poller *poller); /* true if something happened */
};

/* Launches that end at one mark. */
struct flight {
    struct job *job;
    uint64_t mark, launched_ns, estimate_ns;
};

enum {
    MAX_FLIGHTS = 64,
    MAX_EXPRESS_JOBS = 256,
};

struct flights {
    struct flight ring[MAX_FLIGHTS];
    uint32_t first, count;
    uint64_t estimate_ns, landed_ns;
};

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

    struct link ready, retrying, deadlines, pollers;
    uint64_t retry_at_ns;
    struct event *deadline_timer;
    uint64_t deadline_timer_ns;

    struct link express_waiting, express_posted;
    uint32_t express_count, express_batch;
    uint64_t express_advanced_ns;
    bool may_be_resident;

    struct link quick_waiting;
    struct flights flights[QUEUE_SEARCH];
    uint64_t marked[QUEUE_COUNT], passed[QUEUE_COUNT];
    uint64_t advanced_ns, checked_ns;

    struct share *shares;
    struct link contenders;
    uint64_t virtual_floor_ns;
    uint32_t bulk_waiting;

    struct link deferred, deferred_until_drained;
    enum hold hold;
    uint64_t deferred_at_ns, drain_wanted_ns;
    bool drained_last;

    struct scans *scans;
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
bool engine_has_marks_ahead(const struct engine *engine);
/* Also tells a resident kernel to leave. */
bool engine_is_drained(struct engine *engine);
/* Says how the device is doing. False if it had a fatal error or has long finished nothing. */
bool engine_health(const struct engine *engine, char *text, size_t size);
/* Gives up on the context: the next turn fails what is on the device, so that the daemon can hand
 * over. */
void engine_fail(struct engine *engine, const struct error *cause);

static inline void engine_add_poller(struct engine *engine, struct poller *poller) {
    list_append(&engine->pollers, &poller->link);
}

static inline bool engine_may_launch(const struct engine *engine) {
    return engine->hold == HOLD_NOTHING && !engine->fatal_error.status;
}

/* Marks go through here, so that the engine knows when the device has drained or is stuck. Compare
 * the result with engine->passed[queue], which is refreshed every turn. */
uint64_t engine_mark(struct engine *engine, enum queue queue);
