/* Restores the -1 that pads a search's row numbers, where elementwise work has changed it. */
#include "server/plan/language/graph.h"

static const struct lazy *node_as_array(struct graph *graph, struct node *node,
                                        struct array_type type) {
    type.dtype = node->dtype;
    return lazy_new(graph, type, node);
}

/* Where a node's value comes from padding, given that for its operands. Null is nowhere. */
static const struct lazy *padded_elements(struct graph *graph, struct node *node,
                                          struct array_type type, const struct lazy **operands) {
    /* A bool is no row number, and `maximum` is how a caller replaces the padding. */
    if (node->dtype == GPUOPS_BOOL || node->opcode == OP_MAXIMUM || node->opcode == OP_RELU)
        return NULL;
    if (node->opcode == OP_INPUT && graph->storages[node->source].is_from_search) {
        const struct lazy *rows = node_as_array(graph, node, type);
        return dtype_is_unsigned(node->dtype)
                   ? lazy_apply_number(graph, OP_EQUAL, rows,
                                       integer_value(dtype_highest(node->dtype)))
                   : lazy_apply_number(graph, OP_LESS, rows, integer_value(0));
    }
    if (node->opcode == OP_WHERE && (operands[1] || operands[2])) {
        const struct lazy *nowhere = lazy_constant(graph, GPUOPS_BOOL, truth_value(false));
        return lazy_where(graph, node_as_array(graph, node->operands[0], type),
                          operands[1] ? operands[1] : nowhere, operands[2] ? operands[2] : nowhere);
    }
    if (operands[0] && operands[1])
        return lazy_apply(graph, OP_BITWISE_OR, operands[0], operands[1]);
    return operands[0] ? operands[0] : operands[1];
}

const struct lazy *lazy_restore_padding(struct graph *graph, const struct lazy *indices) {
    if (!lazy_is_from_search(graph, indices) ||
        (indices->node->opcode == OP_INPUT && dtype_is_signed(indices->type.dtype)))
        return indices;
    struct schedule schedule;
    const struct lazy *padded[FORMULA_MAX_LENGTH], *is_padded = NULL;
    schedule_nodes(graph, indices->node, &schedule);
    for (unsigned place = 0; place < schedule.count; place++) {
        const struct scheduled *entry = &schedule.entries[place];
        const struct lazy *operands[3] = {0};
        for (unsigned i = 0; i < 3 && entry->node->operands[i]; i++)
            operands[i] = padded[entry->operands[i]];
        padded[place] = is_padded = padded_elements(graph, entry->node, indices->type, operands);
    }
    if (!is_padded)
        return indices;
    return lazy_where(graph, is_padded, lazy_constant(graph, GPUOPS_I64, integer_value(-1)),
                      lazy_cast(graph, indices, GPUOPS_I64));
}
