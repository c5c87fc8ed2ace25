/* Collections in a plan. */
#include "server/plan/language/records.h"

#include "server/plan/language/filters.h"
#include "server/plan/language/functions/families.h"

static const struct value NONE = {.kind = VALUE_NONE};

static const struct lazy *stored(struct graph *graph, uint32_t variable) {
    return lazy_load(graph, graph->request->arguments[variable].type, variable);
}

static struct value call(struct graph *graph, const char *name, const struct value *args) {
    const struct function *function = function_find(word_of(name));
    return function->build(graph, args, function->variant);
}

static struct value take(struct graph *graph, struct value x, struct value indices, int axis,
                         struct value fill) {
    return call(graph, "take", (struct value[]){x, indices, integer_value(axis), fill});
}

static bool has_dead_rows(const struct argument *collection) {
    return collection->live_rows < collection->type.shape[0];
}

struct value record_variable(struct graph *graph, uint32_t index) {
    const struct argument *argument = &graph->request->arguments[index];
    if (argument->part == PART_COLLECTION)
        return (struct value){.kind = VALUE_COLLECTION};
    struct value value = array_value(stored(graph, index));
    const struct argument *collection = &graph->request->arguments[argument->collection];
    if (argument->part == PART_COLUMN && has_dead_rows(collection)) {
        const struct lazy *rows =
            lazy_true_positions(graph, stored(graph, argument->collection), collection->live_rows);
        value = take(graph, value, array_value(rows), 0, NONE);
        value.column = (uint8_t)(index + 1);
    }
    value.is_text = argument->is_text;
    if (argument->part == PART_STORED_COLUMN || argument->part == PART_LIVE_MASK)
        value.record_axis = (uint8_t)value_rank(value);
    return value;
}

/* Search */

/* The number that each stored row has among the live ones. A dead one has that of a neighbour. */
static struct value live_numbers(struct graph *graph, uint32_t collection) {
    struct value counts =
        call(graph, "cumsum", (struct value[]){array_value(stored(graph, collection)), NONE, NONE});
    const struct lazy *before =
        lazy_apply_number(graph, OP_SUBTRACT, counts.array, integer_value(1));
    return array_value(lazy_apply_number(graph, OP_MAXIMUM, before, integer_value(0)));
}

/* Has a search of c["vector"] read the stored column, and so share its pass and copy nothing. */
static void search_in_place(struct graph *graph, struct value *args) {
    const struct argument *arguments = graph->request->arguments;
    uint32_t collection = arguments[args[SEARCH_ROWS].column - 1].collection;
    for (int i = SEARCH_WHERE; i <= SEARCH_IDS; i++) {
        const struct array_type *type = args[i].kind == VALUE_ARRAY ? &args[i].array->type : NULL;
        if (args[i].kind != VALUE_NONE &&
            (!type || !type->rank || (i == SEARCH_WHERE && type->dtype != GPUOPS_BOOL) ||
             type->shape[args[i].is_text ? 0 : type->rank - 1] != arguments[collection].live_rows))
            return;
    }
    struct value numbers = live_numbers(graph, collection);
    args[SEARCH_ROWS].array = stored(graph, args[SEARCH_ROWS].column - 1U);
    for (int i = SEARCH_WHERE; i <= SEARCH_IDS; i++) {
        if (args[i].column && arguments[args[i].column - 1].collection == collection)
            args[i].array = stored(graph, args[i].column - 1U);
        else if (args[i].kind == VALUE_ARRAY)
            args[i].array = take(graph, args[i], numbers, args[i].is_text ? 0 : -1, NONE).array;
    }
    const struct lazy *live = stored(graph, collection);
    if (args[SEARCH_WHERE].kind == VALUE_ARRAY)
        live = lazy_apply(graph, OP_BITWISE_AND, args[SEARCH_WHERE].array, live);
    args[SEARCH_WHERE] = array_value(live);
    if (args[SEARCH_IDS].kind == VALUE_NONE)
        args[SEARCH_IDS] = numbers;
}

static struct value build_search(struct graph *graph, const struct term *term, struct value *args,
                                 term_builder *build) {
    if (args[SEARCH_ROWS].is_text)
        refuse(graph, "a text column cannot be searched");
    bool reads_stored = filter_admit_search(graph, args);
    if (!reads_stored && args[SEARCH_ROWS].column && lazy_count(args[SEARCH_ROWS].array))
        search_in_place(graph, args);
    struct value ids = args[SEARCH_IDS];
    if (!ids.is_text) {
        struct value found = build(graph, term, args);
        if (reads_stored && ids.kind == VALUE_NONE)
            graph->found_records = found.sequence->items[1].array;
        return found;
    }
    if (args[SEARCH_ROWS].kind == VALUE_ARRAY &&
        ids.array->type.shape[0] != args[SEARCH_ROWS].array->type.shape[0])
        refuse(graph, "ids must have one text for each row, not shape %s", SHAPE_OF(ids.array));
    args[SEARCH_IDS] = NONE;
    struct value found = build(graph, term, args), *rows = &found.sequence->items[1];
    *rows = take(graph, ids, *rows, 0, integer_value(0));
    return found;
}

struct value build_with_records(struct graph *graph, const struct term *term, struct value *args,
                                term_builder *build) {
    if (term_calls(term, "search"))
        return build_search(graph, term, args, build);
    bool has_text = false, has_stored = false;
    for (uint32_t i = 0; i < term->child_count; i++) {
        has_text |= args[i].is_text;
        has_stored |= args[i].record_axis != 0;
    }
    int axis = has_stored ? filter_admit(graph, term, args) : 0;
    if (has_text && term_calls(term, "isin"))
        replace_text_with_fingerprints(graph, args);
    struct value result = has_text && term->kind == TERM_OPERATOR
                              ? compare_text(graph, term->number, args)
                              : build(graph, term, args);
    result.is_text = false;
    result.column = 0;
    result.record_axis = result.kind != VALUE_ARRAY ? 0
                         : axis == RECORDS_FIRST    ? (uint8_t)result.array->type.rank
                                                    : (uint8_t)axis;
    return result;
}
