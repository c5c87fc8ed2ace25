/* The rules for terms over stored columns. */
#include "server/plan/language/filters.h"

#include "server/plan/language/functions/families.h"

static _Noreturn void refuse_to_combine(struct graph *graph) {
    refuse(graph, "a filter sees one record at a time, and this could combine several");
}

void filter_refuse_if_stored(struct graph *graph, struct value value) {
    if (value.record_axis)
        refuse_to_combine(graph);
}

bool term_calls(const struct term *term, const char *name) {
    return term->function && !strcmp(term->function->name, name);
}

static bool is_in(const struct function *family, const struct function *function) {
    while (family->name && family != function)
        family++;
    return family->name;
}

static const struct lazy *live_mask(struct graph *graph) {
    const struct argument *arguments = graph->request->arguments;
    for (uint32_t i = 0; i < graph->variable_count; i++)
        if (arguments[i].part == PART_LIVE_MASK)
            return lazy_load(graph, arguments[i].type, i);
    refuse(graph, "stored columns need their collection's " LIVE_COLUMN " as a variable");
}

/* Zero is a valid index and a valid exponent. */
static void zero_dead_rows(struct graph *graph, struct value *value) {
    const struct lazy *live = live_mask(graph);
    int64_t shape[GPUOPS_MAX_RANK] = {lazy_count(live)};
    for (int axis = 1; axis < value->record_axis; axis++)
        shape[axis] = 1;
    value->array =
        lazy_where(graph, lazy_reshape(graph, live, value->record_axis, shape), value->array,
                   lazy_constant(graph, value->array->type.dtype, integer_value(0)));
}

/* Where 1 is the last axis. It is 1 too for an axis that broadcasting would add. */
static int64_t length_from_end(struct value value, int axis) {
    if (value.kind == VALUE_ARRAY)
        return value_rank(value) < axis ? 1 : value.array->type.shape[value_rank(value) - axis];
    int depth = 0;
    struct value inner = value;
    for (; value_is_sequence(inner) && inner.sequence->count; depth++)
        inner = inner.sequence->items[0];
    int inner_rank = inner.kind == VALUE_ARRAY ? value_rank(inner) : value_is_sequence(inner);
    if (axis <= inner_rank)
        return inner.kind == VALUE_ARRAY ? length_from_end(inner, axis) : 0;
    for (int level = depth + inner_rank; level > axis; level--)
        value = value.sequence->items[0];
    return depth + inner_rank < axis ? 1 : (int64_t)value.sequence->count;
}

/* Outside a comparison, text is its bytes. */
static void take_text_as_bytes(struct value *value) {
    value->record_axis += value->is_text && value->record_axis;
    value->is_text = false;
}

static int admit_elementwise(struct graph *graph, const struct term *term, struct value *args) {
    int axis = 0;
    for (uint32_t i = 0; i < term->child_count; i++) {
        if (term->function)
            take_text_as_bytes(&args[i]);
        if (axis && args[i].record_axis && args[i].record_axis != axis)
            refuse_to_combine(graph);
        axis = MAX(axis, args[i].record_axis);
    }
    /* Stored rows have no order that a caller could know, even with a list of the right length. */
    for (uint32_t i = 0; i < term->child_count; i++)
        if (!args[i].record_axis && length_from_end(args[i], axis) != 1)
            refuse(graph, "a filter cannot match a list with the records: use isin(column, list), "
                          "or list[:, None] for one value for each query");
    bool is_power = term->function ? term_calls(term, "power")
                                   : term->kind == TERM_OPERATOR && term->number == OP_POWER;
    if (is_power && args[1].record_axis && !args[1].is_text)
        zero_dead_rows(graph, &args[1]);
    return axis;
}

/* table[column] or take(table, column), with a table of the caller's. */
static int admit_look_up(struct graph *graph, const struct term *term, struct value *args) {
    for (uint32_t i = 2; i < term->child_count; i++)
        filter_refuse_if_stored(graph, args[i]);
    take_text_as_bytes(&args[1]);
    if (args[1].array->type.dtype == GPUOPS_BOOL)
        refuse_to_combine(graph);
    const struct lazy *table = to_array(graph, args[0]);
    uint32_t axis = term->function ? to_axis_or_flatten(graph, args[2], &table) : 0;
    zero_dead_rows(graph, &args[1]);
    return args[1].record_axis + (int)(table->type.rank - axis) - 1;
}

static bool is_whole_slice(struct value index) {
    bool is_whole = index.kind == VALUE_SLICE;
    for (size_t i = 0; is_whole && i < index.sequence->count; i++)
        is_whole = index.sequence->items[i].kind == VALUE_NONE;
    return is_whole;
}

/* An array of indices that is apart from another, or from an integer, would get the first axis. */
static bool keeps_first_axis(struct value index) {
    if (index.kind != VALUE_TUPLE || !index.sequence->count)
        return is_whole_slice(index);
    size_t integers = 0, arrays = 0;
    for (size_t i = 0; i < index.sequence->count; i++) {
        enum value_kind kind = index.sequence->items[i].kind;
        integers += kind == VALUE_INTEGER;
        arrays += kind != VALUE_INTEGER && kind != VALUE_SLICE && kind != VALUE_NONE &&
                  kind != VALUE_ELLIPSIS;
    }
    return is_whole_slice(index.sequence->items[0]) && (!arrays || arrays + integers == 1);
}

/* Whether it works within each record of its first argument, whose first axis they are. */
static bool stays_within_records(struct graph *graph, const struct term *term,
                                 const struct value *args) {
    if (term->kind == TERM_INDEX)
        return keeps_first_axis(args[1]);
    int rank = (int)args[0].array->type.rank;
    if (is_in(reduction_functions, term->function))
        return args[1].kind == VALUE_INTEGER && args[1].integer % rank != 0;
    return (term_calls(term, "matmul") || term_calls(term, "dot")) && rank > 1 &&
           to_array(graph, args[1])->type.rank <= 2;
}

int filter_admit(struct graph *graph, const struct term *term, struct value *args) {
    if (term->kind == TERM_OPERATOR || term->kind == TERM_PRECEDENCE ||
        is_in(elementwise_functions, term->function))
        return admit_elementwise(graph, term, args);
    bool is_take = term_calls(term, "take");
    if ((is_take || term->kind == TERM_INDEX) && !args[0].record_axis)
        return admit_look_up(graph, term, args);
    for (uint32_t i = 1; i < term->child_count; i++)
        filter_refuse_if_stored(graph, args[i]);
    if (term_calls(term, "isin"))
        return args[0].record_axis;
    if (args[0].record_axis != value_rank(args[0]))
        refuse_to_combine(graph);
    if (is_take && args[1].kind == VALUE_ARRAY && args[1].array == graph->found_records &&
        args[2].kind == VALUE_INTEGER && args[2].integer == 0)
        return 0;
    if (!stays_within_records(graph, term, args))
        refuse_to_combine(graph);
    return RECORDS_FIRST;
}

static bool implies(const struct node *mask, const struct node *live) {
    return mask == live || (mask->opcode == OP_BITWISE_AND &&
                            (mask->operands[0] == live || mask->operands[1] == live));
}

bool filter_admit_search(struct graph *graph, struct value *args) {
    bool reads_stored = false;
    for (int i = SEARCH_ROWS; i <= SEARCH_IDS; i++) {
        int allowed_axis = i == SEARCH_ROWS ? 2 : i >= SEARCH_WHERE;
        /* Rows that are no matrix get the search's own message. */
        if (args[i].record_axis != allowed_axis &&
            (i != SEARCH_ROWS || args[i].kind != VALUE_ARRAY || value_rank(args[i]) == 2))
            filter_refuse_if_stored(graph, args[i]);
        reads_stored |= args[i].record_axis != 0;
    }
    if (!reads_stored)
        return false;
    const struct lazy *live = live_mask(graph), *mask = live;
    if (args[SEARCH_WHERE].kind != VALUE_NONE)
        mask = to_array(graph, args[SEARCH_WHERE]);
    if (mask->type.dtype == GPUOPS_BOOL && !implies(mask->node, live->node))
        mask = lazy_apply(graph, OP_BITWISE_AND, mask, live);
    args[SEARCH_WHERE] = array_value(mask);
    return true;
}
