/* Decides where one formula ends and the next begins. Only the structure of the graph counts, never
 * a size or a value, so that changing those needs no new kernel. */
#include "server/plan/language/graph.h"

static bool visit(struct graph *graph, struct node *node, struct schedule *schedule) {
    if (node->visit == graph->visit)
        return true;
    node->visit = graph->visit;
    /* The operand that needs the most registers goes first, while the fewest are held. */
    struct node *order[3];
    unsigned count = 0;
    for (; count < 3 && node->operands[count]; count++) {
        unsigned at = count;
        for (; at && order[at - 1]->pressure < node->operands[count]->pressure; at--)
            order[at] = order[at - 1];
        order[at] = node->operands[count];
    }
    for (unsigned i = 0; i < count; i++)
        if (!visit(graph, order[i], schedule))
            return false;
    if (schedule->count == FORMULA_MAX_LENGTH)
        return false;
    node->place = (uint8_t)schedule->count++;
    struct scheduled *entry = &schedule->entries[node->place];
    *entry = (struct scheduled){.node = node};
    for (unsigned i = 0; i < count; i++)
        entry->operands[i] = node->operands[i]->place;
    return true;
}

/* A target is never one of the instruction's own operands, so backends need not care for that. */
static bool assign_registers(struct schedule *schedule) {
    uint8_t last_use[FORMULA_MAX_LENGTH] = {0};
    for (unsigned place = 0; place < schedule->count; place++)
        for (unsigned i = 0; i < 3 && schedule->entries[place].node->operands[i]; i++)
            last_use[schedule->entries[place].operands[i]] = (uint8_t)place;
    unsigned unused = (1U << FORMULA_MAX_REGISTERS) - 1;
    for (unsigned place = 0; place < schedule->count; place++) {
        struct scheduled *entry = &schedule->entries[place];
        if (!unused)
            return false;
        entry->target = (uint8_t)__builtin_ctz(unused);
        unused &= unused - 1;
        for (unsigned i = 0; i < 3 && entry->node->operands[i]; i++)
            if (last_use[entry->operands[i]] == place)
                unused |= 1U << schedule->entries[entry->operands[i]].target;
    }
    return true;
}

bool schedule_nodes(struct graph *graph, struct node *root, struct schedule *schedule) {
    graph->visit++;
    schedule->count = 0;
    bool is_short = visit(graph, root, schedule);
    charge_work(graph, schedule->count);
    unsigned inputs = 0, constants = 0;
    for (unsigned place = 0; place < schedule->count; place++) {
        inputs += schedule->entries[place].node->opcode == OP_INPUT;
        constants += schedule->entries[place].node->opcode == OP_CONSTANT;
    }
    return is_short && inputs <= FORMULA_MAX_INPUTS && constants <= FORMULA_MAX_CONSTANTS &&
           assign_registers(schedule);
}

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
    if (!node->memos || !node->operands[0])
        return node;
    struct lazy part = distinct_part(node, type);
    const struct lazy *stored = recall(&part, DERIVED_STORE, 0);
    return stored ? stored->node : node;
}

struct node *node_fuse(struct graph *graph, const struct array_type *type, struct node *operation) {
    struct node **operands = operation->operands;
    unsigned count = 0, varies = 0;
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
