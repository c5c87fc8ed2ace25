/* Fair shares of device time: among uids, then among a uid's connections.
 *
 * Each has a virtual clock that runs while the device works for it, and the one that is furthest
 * behind goes next. Clocks are pulled up to a floor, so that idleness saves up little credit. */
#include "server/engine/internal.h"

/* A batch job's time counts this many times against its connection. */
enum {
    BATCH_WEIGHT = 8
};

static const uint64_t CREDIT_NS = 2 * SLICE_NS;
/* A client that asks one job at a time is away for a moment after each. Its place is kept that
 * long: briefly if the device then idles, and longer if it has other work. */
static const uint64_t KEEP_IDLE_NS = 150 * MICROSECOND;
static const uint64_t KEEP_BUSY_NS = SLICE_NS;

struct share {
    uid_t uid;
    uint64_t virtual_ns;
    uint64_t connection_floor_ns;
    uint64_t landed_ns;
    uint32_t flights;
    struct link waiting;
    struct link in_contenders; /* while it has bulk work, and for a moment after */
    UT_hash_handle hh;
};

struct share *share_of(struct engine *engine, uid_t uid) {
    struct share *share;
    HASH_FIND(hh, engine->shares, &uid, sizeof uid, share);
    if (share || !(share = calloc(1, sizeof *share)))
        return share;
    share->uid = uid;
    list_init(&share->waiting);
    list_init(&share->in_contenders);
    HASH_ADD(hh, engine->shares, uid, sizeof uid, share);
    if (share->hh.tbl)
        return share;
    free(share);
    return NULL;
}

void shares_free(struct engine *engine) {
    struct share *share = engine->shares;
    HASH_CLEAR(hh, engine->shares);
    while (share) {
        struct share *next = share->hh.next;
        free(share);
        share = next;
    }
}

static void pull_up(uint64_t *virtual_ns, uint64_t floor_ns) {
    if (*virtual_ns + CREDIT_NS < floor_ns)
        *virtual_ns = floor_ns - CREDIT_NS;
}

static bool contends(const struct engine *engine, const struct share *share, uint64_t keep_ns) {
    return !list_is_empty(&share->waiting) || share->flights ||
           engine->now_ns - share->landed_ns < keep_ns;
}

/* The lowest clock among those that want the bulk queue, or UINT64_MAX. */
static uint64_t lowest_clock(struct engine *engine, uint64_t keep_ns) {
    uint64_t lowest = UINT64_MAX;
    LIST_FOR_EACH (struct share, share, &engine->contenders, in_contenders) {
        if (contends(engine, share, keep_ns))
            lowest = MIN(lowest, share->virtual_ns);
        else if (!contends(engine, share, KEEP_BUSY_NS))
            list_remove(&share->in_contenders);
    }
    return lowest;
}

/* `ns` may be negative, modulo 2^64, to take back part of an estimate. */
static void run_clocks(struct job *job, uint64_t ns) {
    struct job_queue *queue = job->queue;
    queue->virtual_ns += job->batch ? ns * BATCH_WEIGHT : ns;
    queue->share->virtual_ns += ns;
}

static void record(struct job *job, uint64_t ns) {
    struct engine *engine = job->queue->engine;
    job->queue->gpu_ns += ns;
    job->queue->account->gpu_ns += ns;
    uint64_t lowest = lowest_clock(engine, KEEP_BUSY_NS);
    lowest = MIN(lowest, job->queue->share->virtual_ns);
    engine->virtual_floor_ns = MAX(engine->virtual_floor_ns, lowest);
}

void job_charge(struct job *job, uint64_t ns) {
    struct share *share = job->queue->share;
    pull_up(&share->virtual_ns, job->queue->engine->virtual_floor_ns);
    share->virtual_ns += ns;
    record(job, ns);
}

bool job_is_ahead(const struct job *job) {
    const struct share *mine = job->queue->share;
    uint64_t lowest = lowest_clock(job->queue->engine, KEEP_BUSY_NS);
    return mine->virtual_ns > lowest && mine->virtual_ns - lowest > CREDIT_NS;
}

void shares_enqueue(struct job *job) {
    struct engine *engine = job->queue->engine;
    struct share *share = job->queue->share;
    pull_up(&share->virtual_ns, engine->virtual_floor_ns);
    pull_up(&job->queue->virtual_ns, share->connection_floor_ns);
    list_append(&share->waiting, &job->link);
    if (list_is_empty(&share->in_contenders))
        list_append(&engine->contenders, &share->in_contenders);
    engine->bulk_waiting++;
}

void shares_dequeue(struct job *job) {
    list_remove(&job->link);
    job->queue->engine->bulk_waiting--;
}

static struct share *furthest_behind(struct engine *engine) {
    struct share *best = NULL;
    LIST_FOR_EACH (struct share, share, &engine->contenders, in_contenders)
        if (!list_is_empty(&share->waiting) && (!best || share->virtual_ns < best->virtual_ns))
            best = share;
    return best;
}

struct job *shares_any_waiting(struct engine *engine) {
    struct share *share = furthest_behind(engine);
    return share ? first_job(&share->waiting) : NULL;
}

struct job *shares_pick(struct engine *engine) {
    struct share *share = furthest_behind(engine);
    uint64_t keep_ns = engine->flights[QUEUE_BULK].count ? KEEP_BUSY_NS : KEEP_IDLE_NS;
    if (!share || lowest_clock(engine, keep_ns) < share->virtual_ns)
        return NULL;
    struct job *best = first_job(&share->waiting);
    for (struct link *link = share->waiting.next; link != &share->waiting; link = link->next) {
        struct job *job = CONTAINER_OF(link, struct job, link);
        /* It will only be taken off the list, and should not have to wait for that. */
        if (job->stop && !job->committed)
            return job;
        if (job->queue->virtual_ns < best->queue->virtual_ns)
            best = job;
    }
    share->connection_floor_ns = MAX(share->connection_floor_ns, best->queue->virtual_ns);
    return best;
}

void shares_launched(struct job *job, uint64_t estimate_ns) {
    job->queue->share->flights++;
    run_clocks(job, estimate_ns);
}

void shares_landed(struct job *job, uint64_t estimate_ns, uint64_t actual_ns) {
    struct share *share = job->queue->share;
    share->flights--;
    share->landed_ns = job->queue->engine->now_ns;
    run_clocks(job, actual_ns - estimate_ns);
    record(job, actual_ns);
}
