/* Which jobs may share a batch, and the cache of their cohorts and of those cohorts' plans. */
#pragma once

#include "server/engine/batch_plan.h"
#include "server/plan/plans.h"

enum {
    /* A graph of so many steps is quicker than their launches, even for one job. */
    LONG_PLAN_STEPS = 5
};

/* One job, bound to its plan. */
struct cohort_request {
    struct cached_plan *planned;
    const struct argument *arguments;
    uint64_t named_variables; /* a bit for each */
    size_t variable_count;
    const uint64_t *buffers;
};

struct cohort {
    struct cached cached;
    struct batch_cohort batches;
    struct cached_plan *planned;
    size_t variable_count;
    struct cohort_planning *planning;
    uint32_t size_count; /* the sizes from this one on have proved too large */
    uint64_t key[];      /* the plan, each variable's own bytes, and the buffers that jobs share */
};

/* Why such jobs are never batched, as the end of a sentence; or null. */
const char *cohort_obstacle(const struct cohort_request *request);
/* Gives a reference; or null if the plan is not hot yet, or there is an obstacle. */
struct cohort *cohorts_find(struct cache *cohorts, const struct cohort_request *request);
/* For a job that would gain from a batch: whether the cohort can run one now. Starts making the
 * plans that it lacks. */
bool cohort_is_ready(struct cohort *cohort);
