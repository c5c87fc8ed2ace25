/* Applies elementwise operations, and decides where one formula ends and the next begins. Only the
 * structure of the graph counts, never a size or a value, so that changing those needs no new
 * kernel. */
#include "kernels/group.h"
#include "kernels/scalar.h"
#include "server/plan/language/graph.h"

/* The node over the axes of `type` along which it varies. */
static struct lazy distinct_part(struct node *node, const struct array_type *type) {
    struct lazy part = {.type = {.dtype = node->dtype}, .node = node};
    for (uint32_t axis = 0; axis < type->rank; axis++) {
        bool varies = node->varies >> (GPUOPS_MAX_RANK - type->rank + axis) & 1;
        if (varies || part.type.rank)
            part.type.shape[part.type.rank++] = varies ? type->shape[axis] : 1;
    }
    return part;
}

static struct node *spill(struct graph *graph, struct node *node, const struct array_type *type) {
    struct lazy part = distinct_part(node, type);
    return lazy_store(graph, &part, ANY_MEMORY)->node;
}

struct node *node_prefer_stored(struct node *node, const struct array_type *type) {
    if (!node->derived || !node->operands[0])
        return node;
    struct lazy part = distinct_part(node, type);
    const struct lazy *stored = derived_find(&part, DERIVED_STORE, 0);
    if (!stored)
        stored = derived_find(&part, DERIVED_PERMUTED_STORE, 0);
    return stored ? stored->node : node;
}

void note_permuted_store(struct graph *graph, const struct lazy *x, const struct lazy *stored) {
    struct lazy part = distinct_part(x->node, &x->type);
    if (x->node->operands[0] && lazy_count(&part) == lazy_count(x))
        derived_add(graph, &part, DERIVED_PERMUTED_STORE, 0, stored);
}

struct node *node_fuse(struct graph *graph, const struct array_type *type, struct node *operation) {
    struct node **operands = operation->operands;
    unsigned count = 1, varies = operands[0]->varies;
    for (; count < 3 && operands[count]; count++)
        varies |= operands[count]->varies;
    for (unsigned i = 0; i < count; i++)
        operands[i] = operands[i]->is_costly && operands[i]->varies != varies
                          ? spill(graph, operands[i], type)
                          : node_prefer_stored(operands[i], type);
    for (;;) {
        struct node *node = node_intern(graph, operation);
        struct schedule schedule;
        if (node->size <= FORMULA_MAX_INPUTS || schedule_nodes(graph, node, &schedule))
            return node;
        unsigned largest = 0;
        for (unsigned i = 1; i < count; i++)
            if (operands[i]->size > operands[largest]->size)
                largest = i;
        operands[largest] = spill(graph, operands[largest], type);
    }
}

struct node *node_for_step(struct graph *graph, const struct lazy *x) {
    struct lazy part = distinct_part(x->node, &x->type);
    return x->node->is_costly && lazy_count(&part) < lazy_count(x)
               ? spill(graph, x->node, &x->type)
               : node_prefer_stored(x->node, &x->type);
}

static const struct lazy *combine(struct graph *graph, enum opcode opcode, gpuops_dtype dtype,
                                  const struct lazy *a, const struct lazy *b,
                                  const struct lazy *c) {
    struct array_type type = a->type;
    type.dtype = dtype;
    if (b)
        type = broadcast_type(graph, &type, &b->type);
    if (c)
        type = broadcast_type(graph, &type, &c->type);
    struct node operation = {.opcode = opcode,
                             .dtype = dtype,
                             .operands = {a->node, b ? b->node : NULL, c ? c->node : NULL}};
    return lazy_new(graph, type,
                    array_type_count(&type) ? node_fuse(graph, &type, &operation) : NULL);
}

static bool is_device_vector(const struct graph *graph, const struct lazy *x) {
    return is_device_load(graph, x) && x->node->varies == 1U << (GPUOPS_MAX_RANK - 1);
}

/* If `sum` adds a bias to the product that the last step made, stores it in the very next step, as
 * DERIVED_BIASED. A store or a view of the sum uses that. Arithmetic does not, since it can add the
 * bias itself for nothing, and the step is then dropped. */
static void offer_biased_product(struct graph *graph, const struct lazy *a, const struct lazy *b,
                                 const struct lazy *sum) {
    const struct step *last = graph->step_count ? graph->steps[graph->step_count - 1] : NULL;
    if (!last || last->kind != STEP_MATMUL || !dtype_is_float(sum->type.dtype) ||
        lazy_count(sum) != last->matmul.m * last->matmul.n)
        return;
    bool is_first = a->node->opcode == OP_INPUT && a->node->source == last->matmul.output.buffer;
    const struct lazy *product = is_first ? a : b;
    if (product->node->opcode != OP_INPUT || product->node->source != last->matmul.output.buffer ||
        !is_device_vector(graph, is_first ? b : a))
        return;
    const struct lazy *stored = lazy_output(graph, sum->type);
    lazy_write(graph, sum, stored);
    if (product_bias(last, graph->steps[graph->step_count - 1]))
        derived_add(graph, sum, DERIVED_BIASED, 0, stored);
}

const struct lazy *lazy_cast(struct graph *graph, const struct lazy *x, gpuops_dtype dtype) {
    return x->type.dtype == dtype ? x : combine(graph, OP_CAST, dtype, x, NULL, NULL);
}

const struct lazy *lazy_apply(struct graph *graph, enum opcode opcode, const struct lazy *a,
                              const struct lazy *b) {
    const struct lazy *result =
        combine(graph, opcode, is_predicate(opcode) ? GPUOPS_BOOL : a->type.dtype, a, b, NULL);
    if (opcode == OP_ADD)
        offer_biased_product(graph, a, b, result);
    return result;
}

const struct lazy *lazy_apply_number(struct graph *graph, enum opcode opcode, const struct lazy *a,
                                     struct value weak) {
    return lazy_apply(graph, opcode, a, lazy_constant(graph, a->type.dtype, weak));
}

const struct lazy *lazy_where(struct graph *graph, const struct lazy *condition,
                              const struct lazy *a, const struct lazy *b) {
    return combine(graph, OP_WHERE, a->type.dtype, condition, a, b);
}
