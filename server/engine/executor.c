/* What all executors have in common: a job's way in and out. */
#include "server/engine/executor.h"

#include "server/engine/internal.h"

struct executor *executor_add(struct engine *engine, const struct executor_ops *ops) {
    struct executor *executor = calloc(1, ops->size);
    if (!executor)
        return NULL;
    executor->ops = ops;
    executor->engine = engine;
    executor->queue = (struct run_queue){.shares = &engine->shares, .class = ops->class};
    list_init(&executor->queue.admitted);
    list_append(&engine->executors, &executor->link);
    if (ops->open)
        ops->open(executor);
    return executor;
}

void executor_remove(struct executor *executor) {
    if (executor->ops->close)
        executor->ops->close(executor);
    list_remove(&executor->link);
    free(executor);
}

void executor_compile(struct executor *executor, struct executable *executable) {
    jit_consider(executor->engine->jit, executable);
}

void executor_dequeue(struct job *job) {
    shares_dequeue(job);
    job->interrupt = NULL;
}

void executor_finish(struct job *job) {
    shares_leave(job);
    job_advance(job);
}

void executor_finish_later(struct job *job) {
    shares_leave(job);
    job_resume(job);
}

/* A job with slices on the device is finished by its executor, when they end. */
static void withdraw(struct job *job) {
    executor_dequeue(job);
    if (!job->execution.slice_count)
        executor_finish_later(job);
}

INLINE enum job_state executor_submit(struct executor *executor, struct job *job, job_stage *then) {
    const struct executor_ops *ops = executor->ops;
    shares_enter(&executor->queue, job);
    job_park(job, ops->waiting_for, withdraw, then);
    if (!ops->enqueue)
        shares_enqueue(job);
    else if (!ops->enqueue(executor, job))
        executor_finish_later(job);
    if (ops->dispatches_at_once)
        ops->dispatch(executor);
    return JOB_WAITING;
}

void executor_abandon(struct executor *executor, const struct error *error) {
    for (struct job *job; (job = shares_any_queued(&executor->queue));) {
        job->error = *error;
        withdraw(job);
    }
    if (executor->ops->abandon)
        executor->ops->abandon(executor, error);
}
