/* Collections in a plan. */
#include "server/plan/language/records.h"

#include "server/plan/language/functions/families.h"

enum search_parameter {
    SEARCH_ROWS = 0,
    SEARCH_WHERE = 4,
    SEARCH_BIAS,
    SEARCH_IDS,
};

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
    value.is_stored = argument->part == PART_STORED_COLUMN;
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
    if (args[SEARCH_ROWS].column && lazy_count(args[SEARCH_ROWS].array))
        search_in_place(graph, args);
    struct value ids = args[SEARCH_IDS];
    if (!ids.is_text)
        return build(graph, term, args);
    if (args[SEARCH_ROWS].kind == VALUE_ARRAY &&
        ids.array->type.shape[0] != args[SEARCH_ROWS].array->type.shape[0])
        refuse(graph, "ids must have one text for each row, not shape %s", SHAPE_OF(ids.array));
    args[SEARCH_IDS] = NONE;
    struct value found = build(graph, term, args), *rows = &found.sequence->items[1];
    *rows = take(graph, ids, *rows, 0, integer_value(0));
    return found;
}

/* Filters */

#define COMBINES_RECORDS "a filter sees one record at a time, and this could combine several"

static bool is_in(const struct function *family, const struct function *function) {
    while (family->name && family != function)
        family++;
    return family->name;
}

static bool is_called(const struct term *term, const char *name) {
    return term->function && !strcmp(term->function->name, name);
}

static bool is_whole_slice(struct value index) {
    bool is_whole = index.kind == VALUE_SLICE;
    for (size_t i = 0; is_whole && i < index.sequence->count; i++)
        is_whole = index.sequence->items[i].kind == VALUE_NONE;
    return is_whole;
}

static bool is_elementwise(const struct term *term) {
    return term->kind == TERM_OPERATOR || term->kind == TERM_PRECEDENCE ||
           is_in(elementwise_functions, term->function);
}

/* A text counts as one element. */
static int rank_of(struct value array) {
    return (int)array.array->type.rank - array.is_text;
}

static int64_t last_length(struct value value) {
    if (value.kind == VALUE_ARRAY)
        return rank_of(value) > 0 ? value.array->type.shape[rank_of(value) - 1] : 1;
    if (!value_is_sequence(value))
        return 1;
    const struct sequence *list = value.sequence;
    return list->count && value_is_sequence(list->items[0]) ? last_length(list->items[0])
                                                            : (int64_t)list->count;
}

/* Stored rows have no order that a caller could know, even with a list of the right length. */
static void check_no_match_by_position(struct graph *graph, const struct term *term,
                                       const struct value *args) {
    bool has_records = false, has_list = false;
    for (uint32_t i = 0; i < term->child_count; i++) {
        has_records |= args[i].is_stored && rank_of(args[i]) == 1;
        has_list |= !args[i].is_stored && last_length(args[i]) != 1;
    }
    if (has_records && has_list)
        refuse(graph, "a filter cannot match a list with the records: use isin(column, list), or "
                      "list[:, None] for one value for each query");
}

/* Whether what the term gives for one record follows from that record alone. */
static bool keeps_records_apart(const struct term *term, const struct value *args,
                                struct value result) {
    if (is_elementwise(term))
        return true;
    if (is_called(term, "take") || term->kind == TERM_INDEX)
        if (!args[0].is_stored)
            return true; /* a look-up in a table of the caller's */
    for (uint32_t i = 1; i < term->child_count; i++)
        if (args[i].is_stored)
            return false;
    if (is_called(term, "isin"))
        return true;
    if (term->kind == TERM_INDEX) {
        struct value index = args[1];
        if (index.kind == VALUE_TUPLE && index.sequence->count)
            index = index.sequence->items[0];
        return is_whole_slice(index);
    }
    const struct array_type *type = &args[0].array->type;
    if (result.kind != VALUE_ARRAY || type->rank < 2 || !result.array->type.rank ||
        result.array->type.shape[0] != type->shape[0])
        return false;
    if (is_in(reduction_functions, term->function))
        return args[1].kind == VALUE_INTEGER && args[1].integer % type->rank != 0 &&
               !is_called(term, "cumsum");
    return is_called(term, "matmul") || is_called(term, "dot");
}

struct value build_with_records(struct graph *graph, const struct term *term, struct value *args,
                                term_builder *build) {
    if (is_called(term, "search"))
        return build_search(graph, term, args, build);
    bool has_text = false, has_stored = false;
    for (uint32_t i = 0; i < term->child_count; i++) {
        has_text |= args[i].is_text;
        has_stored |= args[i].is_stored;
    }
    if (has_stored && is_elementwise(term))
        check_no_match_by_position(graph, term, args);
    if (has_text && is_called(term, "isin"))
        replace_text_with_fingerprints(graph, args);
    struct value result = has_text && term->kind == TERM_OPERATOR
                              ? compare_text(graph, term->number, args)
                              : build(graph, term, args);
    result.is_text = result.is_stored = false;
    result.column = 0;
    if (!has_stored || (is_called(term, "take") && args[1].kind == VALUE_ARRAY &&
                        lazy_is_from_search(graph, args[1].array)))
        return result;
    if (!keeps_records_apart(term, args, result))
        refuse(graph, COMBINES_RECORDS);
    result.is_stored = result.kind == VALUE_ARRAY;
    return result;
}

struct value check_sequence_of_records(struct graph *graph, struct value sequence) {
    for (size_t i = 0; i < sequence.sequence->count; i++)
        if (sequence.sequence->items[i].is_stored)
            refuse(graph, COMBINES_RECORDS);
    return sequence;
}
