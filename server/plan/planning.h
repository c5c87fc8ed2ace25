/* Making a plan and its executable. A short one is made at once, and any other on a worker. */
#pragma once

#include "server/base/workers.h"
#include "server/engine/executable.h"
#include "server/plan/cache.h"
#include "server/plan/language/expr.h"

struct planning {
    struct task task;
    struct backend *backend;
    struct cached *expression_owner;
    const struct expression *expression;
    struct plan_request request; /* afterwards, with the variables that the plan leaves free */
    uint64_t specialised;

    /* For plans.c, where other jobs wait for this plan. */
    struct link in_progress;
    struct wait_queue *ended;
    unsigned key_hash;

    /* The outcome. Whoever takes the plan and the executable sets them to null. */
    struct plan *plan;
    struct executable *executable;
    struct error error;

    int64_t probed[MAX_PROBED];
    struct argument arguments[];
};

/* Copies the request, and holds the owner of the expression and the arguments' bundles. The caller
 * releases its task, which may have ended already. Null if memory ran out. */
struct planning *planning_start(struct backend *backend, struct cached *expression_owner,
                                const struct expression *expression,
                                const struct plan_request *request);
