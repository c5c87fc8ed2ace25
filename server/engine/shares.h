/* Fair shares of the device: which uid has the turn, and which of its jobs is next.
 * See "Fair shares" in docs/architecture.md. */
#pragma once

#include "server/engine/job.h"

enum job_class {
    /* Microseconds of work, which may overtake the uid that has the turn. */
    JOBS_SMALL,
    /* Launched only during their uid's turn, and never queued behind another uid's work. */
    JOBS_LARGE,
    JOBS_BLOCKING, /* large, and a slice may keep its queue for seconds */
    /* Large, in a context of the uid's own, which the driver can preempt. */
    JOBS_ISOLATED,
};

/* One executor's jobs, as the shares see them. */
struct run_queue {
    struct shares *shares;
    enum job_class class;
    uint32_t job_count;       /* between shares_enter and shares_leave */
    struct link admitted;     /* small jobs that may start, oldest first */
    uint32_t slice_count;     /* on the device */
    struct share *last_share; /* of the latest slice */
};

struct shares {
    struct share *by_uid;
    struct link contenders;
    struct share *holder; /* has the turn; null if nobody contends */
    bool may_launch;      /* the holder no longer waits for the others' slices to end */
    bool device_is_free;  /* of large work, both running and about to be launched */
    uint64_t limit_ns;    /* the holder's clock at the end of its turn */
    uint64_t floor_ns;    /* follows the lowest contender's clock, and never falls */
    uint64_t overtaken_ns, updated_ns;
    const uint64_t *now_ns;

    /* Sandboxes and steady small jobs alternate: see "Windows" in shares.c. */
    struct link outside_window; /* small jobs that wait for the sandboxes' window to end */
    uint32_t isolated_jobs, isolated_slices;
    uint64_t window_ends_ns, isolated_launched_ns;
    uint64_t gap_ends_ns; /* no sandbox launches before this */
};

void shares_init(struct shares *shares, const uint64_t *now_ns);
void shares_free(struct shares *shares);
/* Null if memory ran out. */
struct share *share_of(struct shares *shares, uid_t uid);
/* Runs the clocks, and passes the turn on when that is due. */
void shares_update(struct shares *shares);
/* Whether the turn may have to pass on with no event to announce it. */
bool shares_are_contended(const struct shares *shares);

/* From shares_enter to shares_leave, the job's uid wants the device. */
void shares_enter(struct run_queue *queue, struct job *job);
void shares_leave(struct job *job);

/* A job stays queued, by its `link`, until shares_dequeue. */
void shares_enqueue(struct job *job);
void shares_dequeue(struct job *job);
/* The queued job that may be launched now, or null. */
struct job *shares_next(struct run_queue *queue);
/* For small jobs, when shares_next gives one that matches: those that may run with it, itself
 * first. Jobs that wait for their uid's turn come along, unless its clock is far ahead. */
size_t shares_companions(struct run_queue *queue,
                         bool (*matches)(const struct job *job, const void *context),
                         const void *context, struct job **jobs, size_t capacity);
/* Any queued job, or null. */
struct job *shares_any_queued(struct run_queue *queue);

/* A large job's slice is launched only if shares_next gave the job or shares_may_launch allows it.
 * Its uid's clock runs from shares_launched to shares_completed. */
bool shares_may_launch(const struct job *job);
void shares_launched(struct job *job, uint64_t expected_ns);
void shares_completed(struct job *job, uint64_t expected_ns);
/* Adds to the device time that the job's connection and uid are shown to have used. */
void shares_record(struct job *job, uint64_t ns);
