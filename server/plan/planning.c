/* Making a plan and its executable. */
#include "server/plan/planning.h"

#include "server/plan/bundle_header.h"

#include <string.h>

static bool binds_these_numbers(const struct planning *planning) {
    uint64_t buffers[MAX_ARGUMENTS + MAX_RESULTS + 1 + MAX_NUMBERS];
    return plan_bind_numbers(planning->plan, planning->arguments,
                             expression_variable_count(planning->expression), buffers);
}

static bool gave_up(const struct planning *planning) {
    return planning->request.gives_up_early && planning->error.status == GPUOPS_LIMIT;
}

static bool try_plan(struct planning *planning) {
    struct plan_request request = planning->request;
    return plan_make(planning->expression, &request, &planning->plan, &planning->error);
}

/* With free variables if that works for these values, and else with none. */
static bool make_plan(struct planning *planning) {
    struct plan_request *request = &planning->request;
    if (request->free_variables) {
        if (try_plan(planning)) {
            planning->specialised |= planning->plan->specialised;
            request->free_variables &= ~planning->specialised;
            if (binds_these_numbers(planning))
                return true;
            plan_free(planning->plan);
            planning->plan = NULL;
        }
        if (gave_up(planning))
            return false;
        planning->error.status = GPUOPS_OK;
        request->free_variables = 0;
    }
    return try_plan(planning);
}

static void prepare(struct planning *planning) {
    const struct plan *plan = planning->plan;
    size_t buffer = expression_variable_count(planning->expression) + plan->result_count;
    if (executable_new(planning->backend, plan->steps, plan->step_count, &planning->executable,
                       &planning->error))
        executable_try_express(planning->executable,
                               (struct temporary_buffer){(uint32_t)buffer, plan->temporary_bytes});
}

static bool uses_library(const struct plan *plan) {
    for (size_t i = 0; i < plan->step_count; i++)
        if (step_has_trait(&plan->steps[i], STEP_USES_LIBRARY))
            return true;
    return false;
}

static void finish_on_worker(struct task *task) {
    struct planning *planning = CONTAINER_OF(task, struct planning, task);
    planning->request.gives_up_early = false;
    planning->error.status = GPUOPS_OK;
    backend_enter_thread(planning->backend);
    if (planning->plan || make_plan(planning))
        prepare(planning);
}

static void free_planning(struct task *task) {
    struct planning *planning = CONTAINER_OF(task, struct planning, task);
    executable_free(planning->executable);
    if (planning->plan)
        plan_free(planning->plan);
    for (size_t i = 0; i < expression_variable_count(planning->expression); i++)
        cached_drop(bundle_header_of(planning->arguments[i].bundle));
    if (planning->ended) {
        list_remove(&planning->in_progress);
        wait_queue_wake(planning->ended);
    }
    cached_drop(planning->expression_owner);
    free(planning);
}

struct planning *planning_start(struct backend *backend, struct cached *expression_owner,
                                const struct expression *expression,
                                const struct plan_request *request) {
    size_t argument_bytes = expression_variable_count(expression) * sizeof(struct argument);
    struct planning *planning = malloc(sizeof *planning + argument_bytes);
    if (!planning)
        return NULL;
    *planning = (struct planning){.task = {.run = finish_on_worker, .destroy = free_planning},
                                  .backend = backend,
                                  .expression_owner = cached_hold(expression_owner),
                                  .expression = expression,
                                  .request = *request};
    planning->request.arguments = memcpy(planning->arguments, request->arguments, argument_bytes);
    for (size_t i = 0; i < expression_variable_count(expression); i++)
        if (request->arguments[i].bundle)
            cached_hold(bundle_header_of(request->arguments[i].bundle));
    planning->request.probed = planning->probed;
    for (size_t i = 0; i < request->probed_count; i++)
        planning->probed[i] = request->probed[i];

    planning->request.gives_up_early = true;
    if (make_plan(planning) ? uses_library(planning->plan) : gave_up(planning))
        task_start(expression_has_calls(expression) ? TASK_FUNCTION : TASK_PLAN, &planning->task);
    else if (planning->plan)
        prepare(planning);
    return planning;
}
