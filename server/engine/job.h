/* A job goes through stages. Each stage either ends it, or says what to wait for and what comes
 * next. A connection's jobs start in order and finish in order. They run one at a time, unless
 * job_let_next_start says otherwise. */
#pragma once

#include "proto/list.h"
#include "server/base/workers.h"
#include "server/engine/executable.h"
#include "server/memory/allocator.h"
#include "server/memory/array.h"

struct batch_cohort;
struct job;
struct transaction;

enum job_state {
    JOB_DONE, /* failed, if job->error has a status */
    JOB_WAITING,
};

typedef enum job_state job_stage(struct job *job);

/* One for each connection. */
struct job_queue {
    struct engine *engine;
    struct account *account;
    struct share *share;
    struct link jobs;
    uint32_t count;
    uint32_t running;           /* how many of the first jobs have started */
    struct job *last_started;   /* while any is running */
    struct wait_queue advanced; /* woken when an early job becomes the first */
    uint64_t alone_until_ns;    /* its jobs join no batch before then */
    bool held;                  /* starts no job, because the client is not taking its replies */
    uint64_t gpu_ns, virtual_ns;
    uint64_t batched_jobs, batch_size_sum; /* the second adds up the size of each one's batch */
};

/* Where a job stands in its executable. The engine's alone. */
struct execution {
    struct executable *executable;
    struct batch_cohort *cohort; /* if it is to run in a batch */
    const uint64_t *buffers;
    struct buffer *scratch, *report;
    uint32_t step;
    uint64_t position_ns;        /* how much of the step is launched, by its estimate */
    uint64_t slice_ns;           /* how much of it makes a slice; 0 until that is measured */
    uint32_t slice_count;        /* on the device */
    struct run_queue *run_queue; /* of the executor that has the job */
    void *state;                 /* that executor's */
    bool runs_group;             /* from `step` on, as one */
    bool express, owns_executable, has_scratch, is_held, exceeded_estimate;
    job_stage *then;
};

/* Null at the end, and at a step that the backend does not prepare. */
static inline struct prepared *execution_prepared(const struct execution *execution) {
    const struct executable *executable = execution->executable;
    return execution->step < executable->count ? executable->prepared[execution->step] : NULL;
}

struct job {
    struct link in_queue;
    struct link link; /* in whatever the engine has it waiting for; free while it is parked */
    struct link in_deadlines;
    struct job_queue *queue;
    job_stage *next;
    void (*finish)(struct job *job); /* called last, and may free the job and its queue */
    void (*interrupt)(struct job *job);
    const char *waiting_for;
    uint64_t deadline_ns;  /* on the monotonic clock, or 0 */
    gpuops_status stop;    /* why it should end early, or GPUOPS_OK */
    bool has_low_priority; /* that which clients call "batch" */
    bool may_start_early, lets_next_start, has_ended;
    bool ignores_quotas;             /* set by a stage, for job_alloc and its steps' scratch */
    bool committed;                  /* set by a stage: too late to stop it */
    struct transaction *transaction; /* of a job that changes names: see catalog/transaction.h */
    struct link uncleared_spans; /* its new memory, which is cleared before its next steps run */
    struct execution execution;
    struct error error;
};

#define job_fail(job, status, ...) (error_format(&(job)->error, status, __VA_ARGS__), JOB_DONE)

/* A last stage with nothing left to do. */
job_stage job_succeed;

/* Ways for a stage to wait, as in `return job_run(...)`. If the wait fails or the job is stopped,
 * the job ends and `then` is not called. */

/* Runs the executable on the device. It and `buffers` are borrowed until then. */
enum job_state job_run(struct job *job, struct executable *executable, const uint64_t *buffers,
                       job_stage *then);
/* Likewise, with the cohort's other waiting jobs. The cohort has a plan for one job at least. */
enum job_state job_run_in_batch(struct job *job, struct batch_cohort *cohort,
                                struct executable *executable, const uint64_t *buffers,
                                job_stage *then);
/* Likewise, for steps that are used once; they and `buffers` are borrowed. */
enum job_state job_run_steps(struct job *job, const struct step *steps, size_t count,
                             const uint64_t *buffers, job_stage *then);
/* Waits for job_resume. If the job is stopped meanwhile, `interrupt` (which may be null) is called
 * once, and should bring that about soon. */
enum job_state job_park(struct job *job, const char *reason, void (*interrupt)(struct job *job),
                        job_stage *then);
/* Sleeps until the queue is woken or the job is stopped. `then` checks the condition again, since a
 * job that was woken earlier may have changed it. */
enum job_state job_wait(struct job *job, struct wait_queue *queue, const char *reason,
                        job_stage *then);
/* Waits for a task that has been started. A job that is stopped does not wait for it. */
enum job_state job_await_task(struct job *job, struct task *task, const char *reason,
                              job_stage *then);
/* What a stage returns after an allocation has failed. While freed memory is on its way back, the
 * job waits for it and runs `again`. Otherwise it fails. */
enum job_state job_await_memory(struct job *job, job_stage *again);
/* For a stage that blocks for up to a millisecond: such stages are spaced out between others' work.
 * With `drained`, the stage runs while no kernel does, and may make calls that stop the world. */
enum job_state job_defer(struct job *job, bool drained, job_stage *then);

/* If so, it needs no buffer for its temporaries. */
bool job_would_run_express(const struct job *job, const struct executable *executable);

/* Whether an allocation that has just failed may work once freed memory is back. */
bool job_expects_memory(const struct job *job);
/* Between these two calls, the clearing of new slabs may be left to a worker, and the job waits
 * for that in its next job_run. Nothing else may touch or publish the memory before then. */
static inline void job_begin_allocating(struct job *job) {
    job->queue->account->allocator->uncleared_spans = &job->uncleared_spans;
}

static inline void job_end_allocating(struct job *job) {
    job->queue->account->allocator->uncleared_spans = NULL;
}

/* pool_alloc for the job's account, between those. */
bool job_alloc(struct job *job, enum purpose purpose, uint64_t size, struct buffer **buffer);

/* From now on the next job may start, if it has `may_start_early`. While it is early, it must do
 * nothing that depends on an earlier job or disturbs one, and can wait in queue->advanced. */
void job_let_next_start(struct job *job);

static inline bool job_is_early(const struct job *job) {
    return job->queue->jobs.next != &job->in_queue;
}

/* Ends a park, from the next turn on. Fill in job->error first to fail the job instead. */
void job_resume(struct job *job);
/* Fills in job->error for job->stop. */
void job_explain_stop(struct job *job);
/* `why` is GPUOPS_CANCELLED or GPUOPS_DEADLINE. The job does not end inside this call. */
void job_stop(struct job *job, gpuops_status why);
/* Brings the job's deadline forward to this time, if it has none or a later one. */
void job_limit(struct job *job, uint64_t deadline_ns);

bool job_queue_init(struct job_queue *queue, struct engine *engine, struct account *account);
/* Of the job, only `batch` and `may_start_early` are read. It may start, and even finish, inside
 * this call. */
void job_submit(struct job_queue *queue, struct job *job, uint64_t deadline_ns, job_stage *first,
                void (*finish)(struct job *job));
void job_queue_hold(struct job_queue *queue, bool held);
/* Cancels the running jobs, and finishes the others at once. The queue must outlive the call.
 */
void job_queue_discard(struct job_queue *queue);
