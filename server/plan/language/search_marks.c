/* Follows a search's row numbers through a plan, since their padding of -1 must not index the last
 * row. Storage that holds them is marked, and so is what is computed from it. A bool, such as
 * `rows >= 0`, carries no row number and so is not marked. */
#include "server/plan/language/graph.h"

bool lazy_is_from_search(struct graph *graph, const struct lazy *x) {
    if (!graph->has_search)
        return false;
    struct schedule schedule;
    bool marked[FORMULA_MAX_LENGTH], is_marked = false;
    schedule_nodes(graph, x->node, &schedule);
    for (unsigned place = 0; place < schedule.count; place++) {
        const struct scheduled *entry = &schedule.entries[place];
        const struct node *node = entry->node;
        is_marked = node->opcode == OP_INPUT && graph->storages[node->source].is_from_search;
        for (unsigned i = 0; i < 3 && node->operands[i]; i++)
            is_marked |= marked[entry->operands[i]];
        is_marked &= node->dtype != GPUOPS_BOOL;
        marked[place] = is_marked;
    }
    return is_marked;
}

void lazy_mark_from_search(struct graph *graph, const struct lazy *stored) {
    if (lazy_count(stored))
        graph->has_search = graph->storages[stored->node->source].is_from_search = true;
}

void lazy_inherit_search_mark(struct graph *graph, const struct lazy *x,
                              const struct lazy *stored) {
    if (lazy_is_from_search(graph, x))
        lazy_mark_from_search(graph, stored);
}
