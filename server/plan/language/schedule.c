/* Orders the nodes of one formula, and gives them registers. */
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
