/* Values that only the data can tell. Planning goes as far as it can without them, so that one
 * round of the device answers all those that do not depend on each other. */
#include "proto/util.h"
#include "server/plan/language/graph.h"

static size_t add_probe(struct graph *graph, const struct lazy *scalar, const char *message) {
    scalar = lazy_reshape(graph, lazy_cast(graph, scalar, GPUOPS_I64), 0, (int64_t[]){0});
    for (size_t i = 0; i < graph->probe_count; i++)
        if (graph->probes[i].scalar->node == scalar->node && graph->probes[i].message == message)
            return i;
    if (graph->probe_count == MAX_PROBED)
        refuse_past_limit(graph, "at most %d lengths and checks may depend on the data",
                          MAX_PROBED);
    graph->probes =
        workspace_grow(&graph->space, graph->probes, graph->probe_count, sizeof *graph->probes);
    graph->probes[graph->probe_count] =
        (struct probe){scalar, message, graph->space.at, graph->space.subject};
    return graph->probe_count++;
}

size_t probe_ask(struct graph *graph, const struct lazy *scalar) {
    return add_probe(graph, scalar, NULL);
}

int64_t probe_answer(struct graph *graph, size_t probe) {
    if (probe < graph->answer_count)
        return graph->request->probed[probe];
    graph->is_waiting = true;
    longjmp(graph->space.escape, 1);
}

void probe_check(struct graph *graph, const struct lazy *faults, const char *message) {
    if (lazy_count(faults))
        add_probe(graph, lazy_reduce(graph, faults, REDUCE_SUM, all_axes(faults), GPUOPS_I64),
                  message);
}

size_t probe_round_size(const struct graph *graph) {
    return MIN(graph->probe_count - graph->answer_count, MAX_RESULTS);
}

bool probe_take_round(struct graph *graph) {
    size_t end = graph->answer_count + probe_round_size(graph);
    if (graph->request->probed_count < end)
        return false;
    for (; graph->answer_count < end; graph->answer_count++) {
        const struct probe *probe = &graph->probes[graph->answer_count];
        if (probe->message && graph->request->probed[graph->answer_count]) {
            graph->space.at = probe->at;
            graph->space.subject = probe->subject;
            refuse(graph, "%s", probe->message);
        }
    }
    return true;
}
