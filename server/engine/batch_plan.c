/* Launching a batch's plan, step by step or as a graph. */
#include "server/engine/batch_plan.h"

#include "server/base/counters.h"
#include "server/base/workers.h"

struct batch_graph {
    struct task finishing;
    struct backend *backend;
    struct launch_graph *graph; /* null if it could not be recorded */
    uint64_t scratch;           /* which stands for the arena's address too */
    bool works;
    bool is_final; /* it has all the fused kernels that it will get */
};

static void finish_graph(struct task *task) {
    struct batch_graph *made = CONTAINER_OF(task, struct batch_graph, finishing);
    backend_enter_thread(made->backend);
    made->works = made->backend->ops->graph_finish(made->backend, made->graph);
}

static void free_graph(struct task *task) {
    struct batch_graph *made = CONTAINER_OF(task, struct batch_graph, finishing);
    if (made->graph)
        made->backend->ops->graph_free(made->backend, made->graph);
    free(made);
}

static void drop_graph(struct batch_graph **graph) {
    if (*graph)
        task_release(&(*graph)->finishing);
    *graph = NULL;
}

void batch_plan_free(struct batch_plan *plan) {
    if (!plan)
        return;
    for (int i = 0; i < BATCH_QUEUES; i++)
        drop_graph(&plan->graphs[i]);
    executable_free(plan->executable);
    free(plan->steps);
    free(plan->arrays);
    free(plan->numbers);
    free(plan);
}

enum launch_outcome batch_launch_step(const struct batch_plan *plan, uint32_t *step,
                                      struct launch launch) {
    struct backend *backend = plan->executable->backend;
    uint32_t next = *step;
    const struct prepared *prepared = executable_has_group(plan->executable, next)
                                          ? executable_take(plan->executable, &next)
                                          : plan->executable->prepared[next++];
    struct interval whole = {0, prepared->estimate_ns};
    launch.part = &whole;
    struct error unused;
    if (!backend->ops->launch(backend, prepared, &launch, &unused))
        return LAUNCH_FAILED;
    if (whole.end_ns < prepared->estimate_ns)
        return LAUNCH_POSTPONED;
    *step = next;
    return LAUNCH_MADE;
}

static bool is_all_fused(const struct executable *executable) {
    struct backend *backend = executable->backend;
    for (uint32_t at = 0; at < executable->count;) {
        const struct prepared *work = executable_take(executable, &at);
        if (work->fusable && !backend->ops->is_fused(backend, work))
            return false;
    }
    return true;
}

/* False if a step was postponed, so that another try may work. */
static bool record(const struct batch_plan *plan, const struct launch *launch,
                   struct launch_graph **graph) {
    struct backend *backend = plan->executable->backend;
    if (!backend->ops->graph_begin(backend, launch->queue))
        return true;
    enum launch_outcome outcome = LAUNCH_MADE;
    for (uint32_t step = 0; outcome == LAUNCH_MADE && step < plan->step_count;)
        outcome = batch_launch_step(plan, &step, *launch);
    *graph = backend->ops->graph_end(backend, launch->queue);
    if (*graph && outcome != LAUNCH_MADE) {
        backend->ops->graph_free(backend, *graph);
        *graph = NULL;
    }
    return outcome != LAUNCH_POSTPONED;
}

void batch_graph_record(struct batch_plan *plan, const struct launch *launch, bool expects_fused) {
    struct batch_graph **place = &plan->graphs[launch->queue - QUEUE_BATCH];
    bool has_one = *place && (*place)->scratch == launch->scratch;
    if (has_one && (*place)->is_final)
        return;
    bool is_final = !expects_fused || is_all_fused(plan->executable);
    if (has_one && !is_final)
        return;
    drop_graph(place);
    struct batch_graph *made = *place = malloc(sizeof *made);
    if (!made)
        return;
    *made = (struct batch_graph){.finishing = {.run = finish_graph, .destroy = free_graph},
                                 .backend = plan->executable->backend,
                                 .scratch = launch->scratch,
                                 .is_final = is_final};
    if (!record(plan, launch, &made->graph)) {
        drop_graph(place);
        return;
    }
    if (!made->graph)
        return;
    counters.graphs_recorded++;
    task_start(TASK_PLAN, &made->finishing);
}

bool batch_graph_is_final(const struct batch_plan *plan, enum queue queue) {
    const struct batch_graph *graph = plan->graphs[queue - QUEUE_BATCH];
    return graph && graph->is_final;
}

bool batch_graph_launch(struct batch_plan *plan, const struct launch *launch) {
    struct batch_graph **place = &plan->graphs[launch->queue - QUEUE_BATCH], *made = *place;
    if (!made || made->scratch != launch->scratch || made->finishing.is_pending || !made->graph)
        return false;
    if (made->works &&
        made->backend->ops->graph_launch(made->backend, made->graph, launch->queue)) {
        counters.graph_launches++;
        return true;
    }
    drop_graph(place);
    return false;
}
