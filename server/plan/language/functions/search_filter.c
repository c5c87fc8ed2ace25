/* Turns a search's `where` into tests that the search makes itself, so that it needs no step and
 * no memory. A truth table says which outcomes of the tests let a row pass. */
#include "server/plan/language/functions/families.h"

static struct operand device_operand(struct graph *graph, struct operand operand) {
    operand.buffer = storage_on_device(graph, operand.buffer);
    operand.on_host = false;
    return operand;
}

static bool is_column(const struct search_step *search, const struct node *node) {
    return node->opcode == OP_INPUT && (search->row_count == 1 || load_strides(node, 1)[0] == 1);
}

/* The isin whose whole result this loads, or null. */
static const struct set_step *find_isin(struct graph *graph, const struct search_step *search,
                                        const struct node *load) {
    charge_work(graph, graph->step_count);
    for (size_t i = 0; i < graph->step_count; i++) {
        const struct step *step = graph->steps[i];
        if (step->kind == STEP_ISIN && step->set.output.buffer == load->source &&
            step->set.length == search->row_count && !load_strides(load, 2)[0])
            return &step->set;
    }
    return NULL;
}

static enum opcode mirrored(enum opcode comparison) {
    return comparison == OP_LESS            ? OP_GREATER
           : comparison == OP_GREATER       ? OP_LESS
           : comparison == OP_LESS_EQUAL    ? OP_GREATER_EQUAL
           : comparison == OP_GREATER_EQUAL ? OP_LESS_EQUAL
                                            : comparison;
}

/* Gives the test's truth table, or -1 if there is no room for it. With no constant it is 0. */
static int add_test(struct graph *graph, struct search_step *search, enum opcode comparison,
                    const struct node *column, const struct node *constant) {
    static const uint16_t tables[SEARCH_MAX_TESTS] = {0xaaaa, 0xcccc, 0xf0f0, 0xff00};
    if (search->test_count == SEARCH_MAX_TESTS || !is_column(search, column))
        return -1;
    struct row_test test = {.column = operand_of(graph, column),
                            .query_stride = load_strides(column, 2)[0],
                            .comparison = comparison};
    const struct set_step *isin = constant ? NULL : find_isin(graph, search, column);
    if (isin) {
        test.column = isin->input;
        test.set = isin->set;
    } else if (constant && constant->source & FREE_CONSTANT) {
        test.constant_buffer = (uint16_t)constant->datum;
    } else if (constant) {
        test.constant = (uint64_t)constant->datum;
    }
    test.column = device_operand(graph, test.column);
    search->tests[search->test_count] = test;
    return tables[search->test_count++];
}

/* Gives the truth table of a bool node, or -1 if it is not made of a few tests. */
static int add_tests(struct graph *graph, struct search_step *search, const struct node *node) {
    const struct node *a = node->operands[0], *b = node->operands[1];
    switch (node->opcode) {
    case OP_INPUT:
        return add_test(graph, search, OP_NOT_EQUAL, node, NULL);
    case OP_CONSTANT:
        return node->source & FREE_CONSTANT ? -1 : node->datum ? UINT16_MAX : 0;
    case OP_INVERT:
    case OP_LOGICAL_NOT: {
        int table = a->dtype == GPUOPS_BOOL ? add_tests(graph, search, a) : -1;
        return table < 0 ? -1 : table ^ UINT16_MAX;
    }
    case OP_BITWISE_AND:
    case OP_BITWISE_OR:
    case OP_BITWISE_XOR: {
        int left = add_tests(graph, search, a), right = left < 0 ? -1 : add_tests(graph, search, b);
        return right < 0                        ? -1
               : node->opcode == OP_BITWISE_AND ? left & right
               : node->opcode == OP_BITWISE_OR  ? left | right
                                                : left ^ right;
    }
    case OP_EQUAL:
    case OP_NOT_EQUAL:
    case OP_LESS:
    case OP_LESS_EQUAL:
    case OP_GREATER:
    case OP_GREATER_EQUAL:
        return b->opcode == OP_CONSTANT   ? add_test(graph, search, node->opcode, a, b)
               : a->opcode == OP_CONSTANT ? add_test(graph, search, mirrored(node->opcode), b, a)
                                          : -1;
    default:
        return -1;
    }
}

void search_bind_filter(struct graph *graph, struct search_step *search, const struct lazy *mask) {
    int table = mask ? add_tests(graph, search, mask->node) : UINT16_MAX;
    if (table < 0) {
        memset(search->tests, 0, sizeof search->tests);
        search->test_count = 0;
        table = add_test(graph, search, OP_NOT_EQUAL, lazy_store(graph, mask, DEVICE_MEMORY)->node,
                         NULL);
    }
    search->truth_table = (uint16_t)table;
}
