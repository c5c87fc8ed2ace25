/* Takes a job through its executable, choosing an executor for each stretch of steps. */
#include "server/engine/executor.h"
#include "server/engine/internal.h"
#include "server/memory/span.h"
#include "server/memory/staging.h"

#include <inttypes.h>

/* A bad index makes its whole batch run again, so that connection's jobs stay out for a while. */
static const uint64_t ALONE_AFTER_ERROR_NS = SECOND;

static OUT_OF_LINE enum job_state fail_as_reported(struct job *job,
                                                   const struct step_report *report) {
    static const char *const faults[] = {[-FAILURE_SINGULAR] = "is singular",
                                         [-FAILURE_NOT_POSITIVE] = "is not positive definite",
                                         [-FAILURE_NO_CONVERGENCE] = "did not converge"};
    if (report->length == FAILURE_NO_MEMORY)
        return job_fail(job, GPUOPS_NO_MEMORY, "a numerical library ran out of memory");
    if (report->length < FAILURE_NO_CONVERGENCE)
        return job_fail(job, GPUOPS_UNSUPPORTED, "a numerical library failed with status %" PRId64,
                        report->index);
    if (report->index)
        return job_fail(job, GPUOPS_INVALID, "matrix %" PRId64 " of the batch %s", report->index,
                        faults[-report->length]);
    return job_fail(job, GPUOPS_INVALID, "a matrix %s", faults[-report->length]);
}

static enum job_state conclude(struct job *job) {
    struct execution *execution = &job->execution;
    if (execution->report) {
        const struct step_report *report = (void *)(uintptr_t)execution->report->address;
        if (report->length < 0)
            return fail_as_reported(job, report);
        if (report->length)
            job->queue->alone_until_ns = job->queue->engine->now_ns + ALONE_AFTER_ERROR_NS;
        if (report->length && report->index < 0 && report->index >= -report->length)
            return job_fail(job, GPUOPS_INVALID, "an index " SEARCH_PADDING_CAUSE);
        if (report->length)
            return job_fail(job, GPUOPS_INVALID,
                            "index %" PRId64 " is out of range for an axis of length %" PRId64,
                            report->index, report->length);
    }
    execution_end(job);
    return execution->then(job);
}

static INLINE enum job_state go_on(struct job *job) {
    struct execution *execution = &job->execution;
    struct engine *engine = job->queue->engine;
    const struct executable *executable = execution->executable;
    if (execution->step == executable->count)
        return conclude(job);
    if (engine->fatal_error.status) {
        job->error = engine->fatal_error;
        return JOB_DONE;
    }
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        if (executor->ops->takes && executor->ops->takes(job))
            return executor_submit(executor, job, go_on);
    return job_fail(job, GPUOPS_UNSUPPORTED, "no executor runs this kind of step");
}

static job_stage clear_new_memory;

static enum job_state after_clearing(struct job *job) {
    return span_end_clearing(LIST_FIRST(&job->uncleared_spans, struct span, link), &job->error)
               ? clear_new_memory(job)
               : JOB_DONE;
}

static INLINE enum job_state clear_new_memory(struct job *job) {
    if (list_is_empty(&job->uncleared_spans))
        return go_on(job);
    struct span *span = LIST_FIRST(&job->uncleared_spans, struct span, link);
    if (!span_start_clearing(span, &job->error))
        return JOB_DONE;
    return job_await_task(job, &span->clearing->task, "clearing", after_clearing);
}

static INLINE enum job_state take_scratch(struct job *job) {
    struct execution *execution = &job->execution;
    uint64_t bytes = execution->executable->scratch_bytes;
    if (bytes && !execution->express &&
        !job_alloc(job, PURPOSE_SCRATCH, bytes, &execution->scratch)) {
        if (!job_is_early(job))
            return job_await_memory(job, take_scratch);
        job->error.status = GPUOPS_OK;
        return job_wait(job, &job->queue->advanced, "its turn", take_scratch);
    }
    execution->has_scratch = true;
    return clear_new_memory(job);
}

static INLINE enum job_state acquire_resources(struct job *job) {
    struct execution *execution = &job->execution;
    struct engine *engine = job->queue->engine;
    struct account *account = job->queue->account;
    struct executable *executable = execution->executable;

    if (executable->fusable && engine->settings->tier == TIER_FUSED) {
        struct wait_queue *compiled;
        if (!jit_require(engine->jit, executable, &compiled, &job->error))
            return JOB_DONE;
        if (compiled)
            return job_wait(job, compiled, "compile", acquire_resources);
    }
    if (executable->fusable && !execution->express && engine->settings->tier == TIER_AUTO)
        jit_consider(engine->jit, executable);

    if (executable->reports) {
        if (!staging_alloc_report(account, &execution->report, &job->error))
            return JOB_DONE;
        if (!execution->report)
            return job_wait(job, staging_queue(account->allocator), "staging", acquire_resources);
        *(struct step_report *)(uintptr_t)execution->report->address = (struct step_report){0};
    }
    return take_scratch(job);
}

bool job_would_run_express(const struct job *job, const struct executable *executable) {
    return executable->express &&
           !(executable->fusable && job->queue->engine->settings->tier == TIER_FUSED);
}

/* A connection's jobs take scratch in order, so that none fails for a later one's. Only a search
 * gains by having it before it is the first: it shares the pass of those before it. */
static bool is_turn_for_scratch(const struct job *job) {
    const struct executable *executable = job->execution.executable;
    LIST_FOR_EACH (struct job, earlier, &job->queue->jobs, in_queue) {
        if (earlier == job)
            break;
        if (executable->first_search == executable->count ||
            !(earlier->has_ended || earlier->execution.has_scratch))
            return false;
    }
    return true;
}

static INLINE enum job_state acquire_resources_in_turn(struct job *job) {
    return is_turn_for_scratch(job)
               ? acquire_resources(job)
               : job_wait(job, &job->queue->advanced, "its turn", acquire_resources_in_turn);
}

static void begin(struct job *job, struct executable *executable, const uint64_t *buffers,
                  job_stage *then) {
    ZERO(&job->execution);
    job->execution.executable = executable;
    job->execution.buffers = buffers;
    job->execution.then = then;
}

static INLINE enum job_state start(struct job *job, struct executable *executable, bool owned,
                                   const uint64_t *buffers, job_stage *then) {
    begin(job, executable, buffers, then);
    job->execution.owns_executable = owned;
    job->execution.express = job_would_run_express(job, executable);
    return acquire_resources_in_turn(job);
}

enum job_state job_run(struct job *job, struct executable *executable, const uint64_t *buffers,
                       job_stage *then) {
    return start(job, executable, false, buffers, then);
}

enum job_state job_run_in_batch(struct job *job, struct batch_cohort *cohort,
                                struct executable *executable, const uint64_t *buffers,
                                job_stage *then) {
    begin(job, executable, buffers, then);
    job->execution.cohort = cohort;
    return clear_new_memory(job);
}

void executor_run_alone(struct job *job) {
    job->execution.cohort = NULL;
    job->next = acquire_resources_in_turn;
    executor_finish_later(job);
}

enum job_state job_run_steps(struct job *job, const struct step *steps, size_t count,
                             const uint64_t *buffers, job_stage *then) {
    struct executable *executable;
    if (!executable_new(job->queue->engine->backend, steps, count, &executable, &job->error))
        return JOB_DONE;
    executable_try_express(executable, NO_TEMPORARIES);
    return start(job, executable, true, buffers, then);
}
