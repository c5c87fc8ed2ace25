/* An executor is one way to get work done on the device. The engine knows none by name: it offers
 * a job's next step to each in turn, and calls those that have jobs on every turn of the loop.
 *
 * An executor pulls its jobs from the shares, and may pull several to run as one. It may keep a job
 * for any number of steps, and moves `execution.step` past those that it has done. */
#pragma once

#include "server/engine/engine.h"

struct executor;

struct executor_ops {
    size_t size; /* of its state, which starts zeroed and begins with a struct executor */
    enum job_class class;
    const char *waiting_for; /* as `gpuopsctl clients` shows it */
    bool dispatches_at_once; /* as each job arrives, since that costs no launch */
    bool is_urgent;          /* the device idles if a turn of the loop takes tens of microseconds */
    bool ends_are_events;    /* so the loop may sleep while its jobs run */

    /* These five may be null. */
    void (*open)(struct executor *executor);
    void (*close)(struct executor *executor); /* with the device drained */
    /* Whether it runs the job's next step. Without this, jobs come by executor_submit alone. */
    bool (*takes)(const struct job *job);
    /* In place of shares_enqueue, for an executor whose slices each serve many jobs. It asks
     * shares_may_launch before each slice, and sets job->interrupt. False fails the job. */
    bool (*enqueue)(struct executor *executor, struct job *job);
    /* After a fatal error of the daemon's context: fails the jobs that have left the queue. */
    void (*abandon)(struct executor *executor, const struct error *error);

    /* Both say whether something happened. */
    bool (*poll)(struct executor *executor);     /* collects what has ended */
    bool (*dispatch)(struct executor *executor); /* launches what the shares allow */
};

struct executor {
    const struct executor_ops *ops;
    struct engine *engine;
    struct link link;
    struct run_queue queue;
    bool wants_polling; /* even with no job, and without sleeping */
};

/* Those added earlier are offered a step first. Null if memory ran out. */
struct executor *executor_add(struct engine *engine, const struct executor_ops *ops);
/* With no job left. */
void executor_remove(struct executor *executor);

/* A way for a stage to wait: `then` follows executor_finish. */
enum job_state executor_submit(struct executor *executor, struct job *job, job_stage *then);
/* Gives back a job that is neither queued nor on the device; it has failed if job->error has a
 * status. The first runs its next stage inside the call, and the second soon after. */
void executor_finish(struct job *job);
void executor_finish_later(struct job *job);
/* Gives back a job of a batch, to run from its current step on, alone. */
void executor_run_alone(struct job *job);
/* Has the fused kernels of an executable that is no job's own compiled, if it deserves them. */
void executor_compile(struct executor *executor, struct executable *executable);
/* Takes a job from the queue, to launch all that is left of it. */
void executor_dequeue(struct job *job);
/* Fails all of its jobs that depend on the daemon's context. */
void executor_abandon(struct executor *executor, const struct error *error);

static inline struct executor *executor_of(const struct job *job) {
    return CONTAINER_OF(job->execution.run_queue, struct executor, queue);
}
