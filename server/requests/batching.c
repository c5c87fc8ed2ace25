/* Whether a Run joins a batch or a search's pass before its connection's earlier jobs end. */
#include "kernels/search.h"
#include "server/requests/run.h"

enum {
    /* With fewer jobs at once, gathering and scattering cost more than a batch saves. */
    LEAST_JOBS_AT_ONCE = 3,
    /* These bound the memory that one connection's searches hold at once. */
    MOST_SEARCHES = 2 * SEARCH_BATCH,
    MOST_SEARCH_BYTES = 4 << 20,
};

/* A lone quick job does not wait behind so much: it takes the quick queue. */
static const uint64_t LONG_BACKLOG_NS = 500 * MICROSECOND;

struct cohort_request run_cohort_request(const struct run *run) {
    return (struct cohort_request){run->planned, run->arguments, run->named_variables,
                                   run->variable_count, run->buffers};
}

/* Whether `writer` writes what `other` reads or writes. */
static bool writes_into(const struct run *writer, const struct run *other) {
    for (size_t i = 0; i < writer->result_count; i++) {
        const struct result *result = &writer->results[i];
        if (result->destination != TO_GIVEN && result->destination != TO_ROOM)
            continue;
        uint64_t start = array_address(&result->array);
        for (size_t j = 0; j < other->variable_count; j++)
            if (other->arguments[j].kind == ARGUMENT_ARRAY &&
                ranges_overlap(start, result->room, other->buffers[j],
                               array_type_bytes(&other->arguments[j].type)))
                return true;
        for (size_t j = 0; j < other->result_count; j++)
            if (ranges_overlap(start, result->room, other->buffers[other->variable_count + j],
                               other->results[j].room))
                return true;
    }
    return false;
}

/* The jobs before one that has started are all Runs that joined a batch or a pass. */
static bool is_independent(const struct job *job, const struct run *run) {
    LIST_FOR_EACH (struct job, earlier, &job->queue->jobs, in_queue) {
        if (earlier == job)
            break;
        const struct run *other = request_of(earlier)->state;
        if (!earlier->has_ended && (writes_into(run, other) || writes_into(other, run)))
            return false;
    }
    return true;
}

static bool gains_from_batch(const struct job *job, const struct run *run) {
    const struct engine *engine = job->queue->engine;
    const struct executable *executable = run->planned->executable;
    /* The cache holds one reference, and each running job another. */
    uint32_t jobs_at_once = MAX(run->cohort->cached.references - 1, job->queue->count);
    bool is_quick = executable->estimate_ns <= QUICK_JOB_NS;
    if (job->has_low_priority || engine->now_ns < job->queue->alone_until_ns ||
        !(is_quick || executable->kept_to_estimate))
        return false;
    if (jobs_at_once >= LEAST_JOBS_AT_ONCE || job_is_early(job))
        return true;
    return engine->backend->ops->graph_begin && executable->count >= LONG_PLAN_STEPS &&
           (!is_quick || engine->batch_backlog_ns < LONG_BACKLOG_NS);
}

bool run_joins_batch(struct request *request, struct run *run) {
    const struct job *job = &request->job;
    if (run->planned->executable->express || run->plan_request.probed_count)
        return false;
    struct cohort_request wanted = run_cohort_request(run);
    run->cohort = cohorts_find(plans_cohorts(request->client->server->plans), &wanted);
    return run->cohort && gains_from_batch(job, run) && cohort_is_ready(run->cohort) &&
           is_independent(job, run);
}

bool run_shares_search_pass(const struct job *job, const struct run *run) {
    const struct plan *plan = run->planned->plan;
    const struct executable *executable = run->planned->executable;
    return executable->first_search < executable->count && !plan->is_probe &&
           !run->plan_request.probed_count && !job->has_low_priority &&
           job->queue->running <= MOST_SEARCHES &&
           plan->temporary_bytes + executable->scratch_bytes <= MOST_SEARCH_BYTES &&
           is_independent(job, run);
}
