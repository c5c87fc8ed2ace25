/* Takes a job through its routine, choosing an executor for each stretch of steps. */
#include "server/engine/executors/search.h"
#include "server/engine/internal.h"
#include "server/memory/pool.h"
#include "server/memory/staging.h"

#include <inttypes.h>

void progress_end(struct job *job) {
    struct progress *progress = &job->progress;
    if (!progress->routine)
        return;
    buffer_drop(progress->scratch);
    buffer_drop(progress->report);
    if (progress->owns_routine)
        routine_free(progress->routine);
    progress->routine = NULL;
}

static enum job_state conclude(struct job *job) {
    struct progress *progress = &job->progress;
    if (progress->report) {
        const struct step_report *report = (void *)(uintptr_t)progress->report->address;
        if (report->length && report->index < 0 && report->index >= -report->length)
            return job_fail(job, GPUOPS_INVALID, "an index " SEARCH_PADDING_CAUSE);
        if (report->length)
            return job_fail(job, GPUOPS_INVALID,
                            "index %" PRId64 " is out of range for an axis of length %" PRId64,
                            report->index, report->length);
    }
    progress_end(job);
    return progress->then(job);
}

static enum job_state go_on(struct job *job) {
    struct progress *progress = &job->progress;
    struct engine *engine = job->queue->engine;
    const struct routine *routine = progress->routine;
    if (progress->step == routine->count)
        return conclude(job);
    if (engine->ruin.status) {
        job->error = engine->ruin;
        return JOB_DONE;
    }
    if (progress_has_slices(progress))
        return progress->express ? express_start(job, go_on) : queues_start(job, go_on);
    if (job_is_ahead(job))
        return job_retry(job, "its share", go_on);
    const struct search_step *search = &routine->steps[progress->step++].search;
    return scans_join(engine->scans, job, search, progress->buffers, go_on);
}

static enum job_state equip(struct job *job) {
    struct progress *progress = &job->progress;
    struct engine *engine = job->queue->engine;
    struct account *account = job->queue->account;
    struct routine *routine = progress->routine;

    if (routine->fusable && engine->settings->tier == TIER_FUSED) {
        bool ready;
        if (!fusion_require(engine->fusion, routine, &ready, &job->error))
            return JOB_DONE;
        if (!ready)
            return job_retry(job, "compile", equip);
        progress->express = false;
    }
    if (routine->fusable && !progress->express && engine->settings->tier == TIER_AUTO)
        fusion_consider(engine->fusion, routine);

    if (routine->reports) {
        if (!staging_has_room(account, sizeof(struct step_report)))
            return job_retry(job, "staging", equip);
        if (!staging_alloc(account, sizeof(struct step_report), &progress->report, &job->error))
            return JOB_DONE;
        *(struct step_report *)(uintptr_t)progress->report->address = (struct step_report){0};
    }
    if (routine->scratch_bytes && !pool_alloc(account, PURPOSE_SCRATCH, routine->scratch_bytes,
                                              &progress->scratch, &job->error))
        return JOB_DONE;
    return go_on(job);
}

static enum job_state start(struct job *job, struct routine *routine, bool owned,
                            const uint64_t *buffers, job_stage *then) {
    job->progress = (struct progress){.routine = routine,
                                      .owns_routine = owned,
                                      .express = routine->express,
                                      .buffers = buffers,
                                      .then = then};
    return equip(job);
}

enum job_state job_run(struct job *job, struct routine *routine, const uint64_t *buffers,
                       job_stage *then) {
    return start(job, routine, false, buffers, then);
}

enum job_state job_run_steps(struct job *job, const struct step *steps, size_t count,
                             const uint64_t *buffers, job_stage *then) {
    struct routine *routine;
    if (!routine_new(job->queue->engine->backend, steps, count, &routine, &job->error))
        return JOB_DONE;
    return start(job, routine, true, buffers, then);
}
