/* Each uid has a clock that runs while the device works for it. Uids that contend for the device
 * take turns, lowest clock first, and have it to themselves meanwhile: what work of different kinds
 * costs while it overlaps cannot be measured, but the length of a turn can. */
#include "server/engine/shares.h"

enum {
    /* A batch job's time counts this many times against its connection. */
    LOW_PRIORITY_WEIGHT = 8,
    /* With this many small jobs at once, for SATURATION_NS, a uid wants the whole device. */
    SATURATION_JOBS = 4,
};

/* A turn ends when the holder's clock is this far past the lowest of the others. */
static const uint64_t QUANTUM_NS = SLICE_NS / 2;
/* The most that being idle saves up. */
static const uint64_t CREDIT_NS = 2 * SLICE_NS;
/* How far ahead of the others a uid may be before even an occasional small job waits. */
static const uint64_t MAX_LEAD_NS = 4 * SLICE_NS;
/* A new holder waits for another uid's slice only until that is this old. */
static const uint64_t LONG_SLICE_NS = 2 * SLICE_NS;
/* A client that asks for one job at a time is away for a moment after each. */
static const uint64_t ANTICIPATION_NS = 150 * MICROSECOND;
static const uint64_t SATURATION_NS = 10 * MILLISECOND;
/* A shorter pause does not end saturation: clients that slept through a turn are slow to wake. */
static const uint64_t MAX_PAUSE_NS = 400 * MICROSECOND;

/* A switch to a sandbox's context and back takes about 0.28 ms on an H100. */
static const uint64_t WINDOW_NS = SLICE_NS;
static const uint64_t GAP_NS = 800 * MICROSECOND;

struct share {
    uid_t uid;
    uint64_t clock_ns, connection_floor_ns;
    struct link in_contenders;

    struct link queued; /* large jobs */
    uint32_t large_jobs, slice_count;
    uint64_t expected_ns; /* of its slices on the device */
    uint64_t launched_ns, idle_since_ns;
    uint64_t free_idle_ns; /* for how long it may still hold an idle device at no charge */
    bool is_prompt;        /* last time, it was back within ANTICIPATION_NS */

    struct link held; /* small jobs that are not admitted yet */
    uint32_t small_jobs, held_jobs;
    uint64_t busy_since_ns, paused_ns;
    bool saturates;

    uint32_t isolated_jobs;
    uint64_t small_ended_ns;

    UT_hash_handle hh;
};

void shares_init(struct shares *shares, const uint64_t *now_ns) {
    *shares = (struct shares){.device_is_free = true, .now_ns = now_ns};
    list_init(&shares->contenders);
    list_init(&shares->outside_window);
}

struct share *share_of(struct shares *shares, uid_t uid) {
    struct share *share;
    HASH_FIND(hh, shares->by_uid, &uid, sizeof uid, share);
    if (share || !(share = calloc(1, sizeof *share)))
        return share;
    share->uid = uid;
    list_init(&share->queued);
    list_init(&share->held);
    list_init(&share->in_contenders);
    HASH_ADD(hh, shares->by_uid, uid, sizeof uid, share);
    if (share->hh.tbl)
        return share;
    free(share);
    return NULL;
}

void shares_free(struct shares *shares) {
    struct share *share = shares->by_uid;
    HASH_CLEAR(hh, shares->by_uid);
    while (share) {
        struct share *next = share->hh.next;
        free(share);
        share = next;
    }
}

static void limit_credit(uint64_t *clock_ns, uint64_t floor_ns) {
    if (*clock_ns + CREDIT_NS < floor_ns)
        *clock_ns = floor_ns - CREDIT_NS;
}

static void contend(struct shares *shares, struct share *share) {
    if (!list_is_empty(&share->in_contenders))
        return;
    limit_credit(&share->clock_ns, shares->floor_ns);
    list_append(&shares->contenders, &share->in_contenders);
}

/* Windows
 *
 * Each small job that comes between two kernels of a sandbox costs both two context switches. So
 * while a uid sends small jobs one after another, those wait for a window in which the sandboxes
 * have the device, and then the sandboxes wait for a gap. An occasional small job never waits. */

static bool is_in_gap(const struct shares *shares) {
    uint64_t now = *shares->now_ns;
    return now < shares->gap_ends_ns ||
           (now >= shares->window_ends_ns && !list_is_empty(&shares->outside_window));
}

/* The driver preempts a long kernel, so nothing is gained by waiting for its end. */
static bool has_long_kernel(const struct shares *shares) {
    return shares->isolated_slices && *shares->now_ns - shares->isolated_launched_ns > WINDOW_NS;
}

/* A job that comes back for its next steps is not one that follows another. */
static bool must_wait_for_window(const struct shares *shares, const struct job *job) {
    const struct share *share = job->queue->share;
    uint64_t now = *shares->now_ns;
    return !job->execution.step && !share->isolated_jobs && now < shares->window_ends_ns &&
           now - share->small_ended_ns < ANTICIPATION_NS;
}

static void open_window(struct shares *shares) {
    shares->isolated_slices++;
    shares->isolated_launched_ns = *shares->now_ns;
    if (*shares->now_ns >= shares->window_ends_ns)
        shares->window_ends_ns = *shares->now_ns + WINDOW_NS;
}

static void close_window(struct shares *shares) {
    uint64_t now = *shares->now_ns;
    /* Between two launches, a client that waits for each has no job for a moment. */
    bool is_abandoned =
        !shares->isolated_jobs && now - shares->isolated_launched_ns > WINDOW_NS / 4;
    if (list_is_empty(&shares->outside_window) ||
        (shares->isolated_slices ? !has_long_kernel(shares)
                                 : now < shares->window_ends_ns && !is_abandoned))
        return;
    shares->window_ends_ns = now;
    shares->gap_ends_ns = now + GAP_NS;
    LIST_FOR_EACH (struct job, job, &shares->outside_window, link) {
        list_remove(&job->link);
        shares_enqueue(job);
    }
}

/* Jobs */

void shares_enter(struct run_queue *queue, struct job *job) {
    struct share *share = job->queue->share;
    uint64_t now = *queue->shares->now_ns;
    job->execution.run_queue = queue;
    queue->job_count++;
    share->isolated_jobs += queue->class == JOBS_ISOLATED;
    queue->shares->isolated_jobs += queue->class == JOBS_ISOLATED;
    if (queue->class != JOBS_SMALL) {
        if (!share->large_jobs++)
            share->is_prompt = now - share->idle_since_ns < ANTICIPATION_NS;
        contend(queue->shares, share);
    } else if (++share->small_jobs >= SATURATION_JOBS && !share->saturates) {
        if (share->small_jobs == SATURATION_JOBS && now - share->paused_ns > MAX_PAUSE_NS)
            share->busy_since_ns = now;
        share->saturates = now - share->busy_since_ns > SATURATION_NS;
        if (share->saturates)
            contend(queue->shares, share);
    }
}

void shares_leave(struct job *job) {
    struct run_queue *queue = job->execution.run_queue;
    struct share *share = job->queue->share;
    queue->job_count--;
    share->isolated_jobs -= queue->class == JOBS_ISOLATED;
    queue->shares->isolated_jobs -= queue->class == JOBS_ISOLATED;
    if (queue->class == JOBS_SMALL)
        share->small_ended_ns = *queue->shares->now_ns;
    if (queue->class != JOBS_SMALL) {
        if (!--share->large_jobs)
            share->idle_since_ns = *queue->shares->now_ns;
    } else if (share->small_jobs-- == SATURATION_JOBS) {
        share->paused_ns = *queue->shares->now_ns;
    }
}

static bool admits_small_jobs(const struct shares *shares, const struct share *share) {
    if (!shares->holder)
        return true;
    if (share->saturates)
        return share == shares->holder && shares->may_launch;
    return share->clock_ns <= shares->floor_ns + MAX_LEAD_NS;
}

static void admit(struct job *job) {
    struct run_queue *queue = job->execution.run_queue;
    if (job->queue->share->saturates)
        job->queue->share->launched_ns = *queue->shares->now_ns;
    list_append(&queue->admitted, &job->link);
}

INLINE void shares_enqueue(struct job *job) {
    struct run_queue *queue = job->execution.run_queue;
    struct share *share = job->queue->share;
    if (queue->class != JOBS_SMALL) {
        /* Its clock also ran for work that did not pass through this queue. */
        uint64_t *clock_ns = &job->queue->virtual_ns;
        *clock_ns = MIN(*clock_ns, share->connection_floor_ns + LOW_PRIORITY_WEIGHT * CREDIT_NS);
        limit_credit(clock_ns, share->connection_floor_ns);
        list_append(&share->queued, &job->link);
    } else if (!share->saturates && must_wait_for_window(queue->shares, job)) {
        list_append(&queue->shares->outside_window, &job->link);
    } else if (!share->held_jobs && admits_small_jobs(queue->shares, share)) {
        admit(job);
    } else {
        job->execution.is_held = true;
        share->held_jobs++;
        list_append(&share->held, &job->link);
        contend(queue->shares, share);
    }
}

void shares_dequeue(struct job *job) {
    list_remove(&job->link);
    job->queue->share->held_jobs -= job->execution.is_held;
    job->execution.is_held = false;
}

static bool may_launch(const struct run_queue *queue, const struct share *share) {
    const struct shares *shares = queue->shares;
    if (queue->class == JOBS_ISOLATED && is_in_gap(shares))
        return false;
    return share == shares->holder && shares->may_launch &&
           share->clock_ns + share->expected_ns <= shares->limit_ns &&
           (queue->class == JOBS_ISOLATED || !queue->slice_count || queue->last_share == share);
}

bool shares_may_launch(const struct job *job) {
    return may_launch(job->execution.run_queue, job->queue->share);
}

struct job *shares_next(struct run_queue *queue) {
    if (queue->class == JOBS_SMALL)
        return list_is_empty(&queue->admitted) ? NULL
                                               : LIST_FIRST(&queue->admitted, struct job, link);
    struct share *share = queue->shares->holder;
    if (!share || !may_launch(queue, share))
        return NULL;
    struct job *best = NULL;
    LIST_FOR_EACH (struct job, job, &share->queued, link)
        if (job->execution.run_queue == queue &&
            (!best || job->queue->virtual_ns < best->queue->virtual_ns))
            best = job;
    if (best)
        share->connection_floor_ns = MAX(share->connection_floor_ns, best->queue->virtual_ns);
    return best;
}

size_t shares_companions(struct run_queue *queue,
                         bool (*matches)(const struct job *job, const void *context),
                         const void *context, struct job **jobs, size_t capacity) {
    size_t count = 0;
    LIST_FOR_EACH (struct job, job, &queue->admitted, link)
        if (count < capacity && matches(job, context))
            jobs[count++] = job;
    LIST_FOR_EACH (struct share, share, &queue->shares->contenders, in_contenders)
        if (share->clock_ns <= queue->shares->floor_ns + MAX_LEAD_NS)
            LIST_FOR_EACH (struct job, job, &share->held, link)
                if (count < capacity && job->execution.run_queue == queue && matches(job, context))
                    jobs[count++] = job;
    return count;
}

struct job *shares_any_queued(struct run_queue *queue) {
    if (!list_is_empty(&queue->admitted))
        return LIST_FIRST(&queue->admitted, struct job, link);
    LIST_FOR_EACH (struct job, job, &queue->shares->outside_window, link)
        if (job->execution.run_queue == queue)
            return job;
    LIST_FOR_EACH (struct share, share, &queue->shares->contenders, in_contenders) {
        struct link *jobs = queue->class == JOBS_SMALL ? &share->held : &share->queued;
        LIST_FOR_EACH (struct job, job, jobs, link)
            if (job->execution.run_queue == queue)
                return job;
    }
    return NULL;
}

void shares_launched(struct job *job, uint64_t expected_ns) {
    struct run_queue *queue = job->execution.run_queue;
    struct share *share = queue->last_share = job->queue->share;
    if (queue->class == JOBS_ISOLATED)
        open_window(queue->shares);
    queue->slice_count++;
    share->slice_count++;
    share->expected_ns += expected_ns;
    share->launched_ns = *queue->shares->now_ns;
}

void shares_completed(struct job *job, uint64_t expected_ns) {
    struct share *share = job->queue->share;
    struct run_queue *queue = job->execution.run_queue;
    queue->shares->isolated_slices -= queue->class == JOBS_ISOLATED;
    queue->slice_count--;
    share->slice_count--;
    share->expected_ns -= expected_ns;
}

INLINE void shares_record(struct job *job, uint64_t ns) {
    struct job_queue *connection = job->queue;
    struct share *share = connection->share;
    const struct run_queue *queue = job->execution.run_queue;
    struct shares *shares = queue->shares;
    connection->gpu_ns += ns;
    connection->account->gpu_ns += ns;
    if (queue->class != JOBS_SMALL) {
        connection->virtual_ns += job->has_low_priority ? ns * LOW_PRIORITY_WEIGHT : ns;
    } else if (shares->holder && !share->saturates) {
        /* It overtook the holder, who does not pay for that time. */
        limit_credit(&share->clock_ns, shares->floor_ns);
        share->clock_ns += ns;
        shares->overtaken_ns = MIN(shares->overtaken_ns + ns, CREDIT_NS);
    }
}

/* Turns */

static bool is_on_device(const struct share *share) {
    return share->slice_count || (share->saturates && share->small_jobs > share->held_jobs);
}

static void run_clocks(struct shares *shares) {
    /* After a longer gap the daemon has slept, with nobody waiting. */
    uint64_t ns = MIN(*shares->now_ns - shares->updated_ns, SLICE_NS);
    uint64_t overtaken_ns = MIN(shares->overtaken_ns, ns);
    shares->overtaken_ns -= overtaken_ns;
    ns -= overtaken_ns;

    uint32_t on_device = 0;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders)
        on_device += is_on_device(share);
    if (!on_device) {
        uint64_t free_ns = MIN(shares->holder->free_idle_ns, ns);
        shares->holder->free_idle_ns -= free_ns;
        shares->holder->clock_ns += ns - free_ns;
        return;
    }
    ns /= on_device;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders)
        if (is_on_device(share)) {
            share->clock_ns += ns;
            share->free_idle_ns = MIN(share->free_idle_ns + ns / 2, ANTICIPATION_NS);
        }
}

static void drop_idle_contenders(struct shares *shares) {
    uint64_t now = *shares->now_ns;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders) {
        if (share->small_jobs < SATURATION_JOBS && now - share->paused_ns > MAX_PAUSE_NS)
            share->saturates = false;
        if (share->large_jobs || share->held_jobs || share->saturates ||
            (share->is_prompt && now - share->idle_since_ns < ANTICIPATION_NS))
            continue;
        list_remove(&share->in_contenders);
        if (share == shares->holder)
            shares->holder = NULL;
    }
}

/* Whether all its jobs wait behind another uid's library call, so that it has no use for a turn. */
static bool is_blocked(const struct share *share) {
    uint32_t blocked = 0;
    LIST_FOR_EACH (struct job, job, &share->queued, link) {
        const struct run_queue *queue = job->execution.run_queue;
        if (queue->class != JOBS_BLOCKING || !queue->slice_count || queue->last_share == share)
            return false;
        blocked++;
    }
    return blocked && blocked == share->large_jobs && !share->held_jobs && !share->saturates;
}

/* The contender with the lowest clock, other than the holder; or null. */
static struct share *next_holder(struct shares *shares) {
    struct share *next = NULL;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders)
        if (is_blocked(share))
            limit_credit(&share->clock_ns, shares->floor_ns);
        else if (share != shares->holder && (!next || share->clock_ns < next->clock_ns))
            next = share;
    return next;
}

static void choose_holder(struct shares *shares) {
    struct share *next = next_holder(shares);
    if (next && (!shares->holder || is_blocked(shares->holder) ||
                 shares->holder->clock_ns > next->clock_ns + QUANTUM_NS)) {
        shares->holder = next;
        shares->may_launch = false;
        next = next_holder(shares);
    }
    if (!shares->holder)
        return;
    shares->limit_ns = next ? next->clock_ns + QUANTUM_NS : UINT64_MAX;
    uint64_t lowest_ns = MIN(shares->holder->clock_ns, next ? next->clock_ns : UINT64_MAX);
    shares->floor_ns = MAX(shares->floor_ns, lowest_ns);
}

void shares_update(struct shares *shares) {
    close_window(shares);
    if (list_is_empty(&shares->contenders))
        return;
    if (shares->holder)
        run_clocks(shares);
    shares->updated_ns = *shares->now_ns;
    drop_idle_contenders(shares);
    choose_holder(shares);

    bool others_are_done = true;
    shares->device_is_free = !shares->holder || !shares->holder->large_jobs;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders) {
        shares->device_is_free &= !share->slice_count;
        others_are_done &= share == shares->holder || !is_on_device(share) ||
                           *shares->now_ns - share->launched_ns > LONG_SLICE_NS;
    }
    shares->may_launch |= others_are_done;
    LIST_FOR_EACH (struct share, share, &shares->contenders, in_contenders)
        if (share->held_jobs && admits_small_jobs(shares, share))
            LIST_FOR_EACH (struct job, job, &share->held, link) {
                shares_dequeue(job);
                admit(job);
            }
}

bool shares_are_contended(const struct shares *shares) {
    return shares->contenders.next != shares->contenders.previous ||
           (shares->isolated_jobs && is_in_gap(shares));
}
