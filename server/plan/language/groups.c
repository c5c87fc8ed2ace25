/* Finds the steps that can be groups: see kernels/group.h. */
#include "kernels/group.h"
#include "proto/util.h"
#include "server/plan/language/graph.h"

static bool is_overwritten(const struct graph *graph, uint64_t variables,
                           const struct operand *input) {
    return input->buffer < graph->variable_count && variables >> input->buffer & 1;
}

/* One row may be written before another is read, so only a step's own row may depend on it. */
static bool rows_are_independent(const struct graph *graph, const struct row_group *group,
                                 const uint64_t *overwritten) {
    const struct row_view *views = group->views, *end = views + group->view_count;
    for (const struct row_view *output = views; output < end; output++)
        for (const struct row_view *other = views; output->is_output && other < end; other++) {
            if (is_overwritten(graph, overwritten[output->at.buffer], &other->at))
                return false;
            if (other != output && other->at.buffer == output->at.buffer &&
                !(other->is_output && row_views_interleave(output, other)))
                return false;
        }
    return true;
}

static bool is_biased_product(const struct graph *graph, size_t first,
                              const uint64_t *overwritten) {
    if (first + 1 == graph->step_count)
        return false;
    const struct step *product = graph->steps[first], *map = graph->steps[first + 1];
    const struct operand *bias = product_bias(product, map);
    if (!bias || bias->buffer == product->matmul.output.buffer)
        return false;
    uint32_t output = map->map.output.at.buffer;
    return !is_overwritten(graph, overwritten[output], bias) &&
           !is_overwritten(graph, overwritten[output], &product->matmul.a.at) &&
           !is_overwritten(graph, overwritten[output], &product->matmul.b.at);
}

static size_t longest_group(const struct graph *graph, size_t first, const uint64_t *overwritten) {
    if (is_biased_product(graph, first, overwritten))
        return 2;
    const struct step *const *steps = (const struct step *const *)graph->steps + first;
    size_t count = 0;
    while (count < MIN(graph->step_count - first, GROUP_MAX_STEPS) &&
           group_takes_kind(steps[count]->kind))
        count++;
    struct row_group group;
    while (count && !(group_describe(steps, count, &group) &&
                      rows_are_independent(graph, &group, overwritten)))
        count--;
    return count;
}

void mark_groups(struct graph *graph, const uint64_t *overwritten) {
    for (size_t first = 0; first < graph->step_count;) {
        size_t rest = longest_group(graph, first, overwritten);
        do
            graph->steps[first++]->group_rest = (uint8_t)rest;
        while (rest-- > 1);
    }
}
