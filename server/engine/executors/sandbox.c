/* Users' kernels: gives each uid's sandbox one launch at a time, as the shares allow. */
#include "server/engine/executors/sandbox.h"

#include <inttypes.h>

struct sandbox_executor {
    struct executor base;
    struct sandboxes *sandboxes;
    struct link running;
};

static struct sandbox_executor *self_of(struct executor *executor) {
    return CONTAINER_OF(executor, struct sandbox_executor, base);
}

static void on_done(struct sandbox_launch *launch) {
    struct sandbox_work *work = CONTAINER_OF(launch, struct sandbox_work, launch);
    struct job *job = work->job;
    list_remove(&work->link);
    shares_completed(job, 0);
    shares_record(job, launch->ran_ns);
    if (launch->output)
        *work->text = launch->output;
    if (launch->error.status)
        job->error = launch->error;
    executor_finish_later(job);
}

static void interrupt(struct job *job) {
    struct sandbox_work *work = job->execution.state;
    struct error why;
    if (job->stop == GPUOPS_DEADLINE)
        error_format(&why, GPUOPS_DEADLINE, "the launch outran its deadline of %" PRIu64 " ms",
                     work->deadline_ms);
    else
        error_format(&why, GPUOPS_CANCELLED, "the launch was cancelled");
    sandbox_launch_stop(&work->launch, &why);
}

static bool sandbox_is_busy(struct sandbox_executor *self, const struct account *account) {
    LIST_FOR_EACH (struct sandbox_work, work, &self->running, link)
        if (work->job->queue->account == account)
            return true;
    return false;
}

static bool dispatch(struct executor *executor) {
    struct sandbox_executor *self = self_of(executor);
    struct job *job = shares_next(&executor->queue);
    if (!job || sandbox_is_busy(self, job->queue->account))
        return false;
    struct sandbox_work *work = job->execution.state;
    executor_dequeue(job);
    job->interrupt = interrupt;
    list_append(&self->running, &work->link);
    /* Nothing tells how long a user's kernel will take. */
    shares_launched(job, 0);
    sandboxes_launch(self->sandboxes, job->queue->account, &work->launch);
    return true;
}

static bool poll_sandboxes(struct executor *executor) {
    return executor->wants_polling && sandboxes_turn(self_of(executor)->sandboxes);
}

static const struct executor_ops sandbox_executor = {
    .size = sizeof(struct sandbox_executor),
    .class = JOBS_ISOLATED,
    .waiting_for = "sandbox",
    .ends_are_events = true,
    .poll = poll_sandboxes,
    .dispatch = dispatch,
};

struct executor *sandbox_executor_add(struct engine *engine, struct event_base *events) {
    struct executor *executor = executor_add(engine, &sandbox_executor);
    if (!executor)
        return NULL;
    struct sandbox_executor *self = self_of(executor);
    list_init(&self->running);
    self->sandboxes = sandboxes_new(engine->allocator, events, &executor->wants_polling);
    if (self->sandboxes)
        return executor;
    executor_remove(executor);
    return NULL;
}

void sandbox_executor_remove(struct executor *executor) {
    sandboxes_free(self_of(executor)->sandboxes);
    executor_remove(executor);
}

struct sandboxes *sandbox_executor_sandboxes(struct executor *executor) {
    return self_of(executor)->sandboxes;
}

enum job_state job_run_in_sandbox(struct job *job, struct executor *executor,
                                  struct sandbox_work *work, job_stage *then) {
    work->job = job;
    work->launch.done = on_done;
    job->execution.state = work;
    /* The job may never have run an executable, which would have set these. */
    job->execution.slice_count = 0;
    job->execution.is_held = false;
    return executor_submit(executor, job, then);
}
