/* Makes a batch's plan from one job's. It touches nothing shared, so any thread may call it. */
#pragma once

#include "server/engine/batch_plan.h"
#include "server/plan/language/expr.h"

struct batch_request {
    const struct plan *plan; /* outlives the batch's plan */
    uint32_t step_count;     /* those before any search, which has its own way to share */
    size_t variable_count;
    /* For each variable, the bytes that each job brings: 0 for a number or a shared array. */
    const uint64_t *own_bytes;
    bool shares_numbers;
    uint32_t size;
};

/* False if a step cannot take its constants from each job, so that they must be equal. */
bool batching_takes_numbers(const struct plan *plan);
/* With no executable yet. Null if it would be too large, or memory ran out. */
struct batch_plan *batch_plan_make(const struct batch_request *request);
