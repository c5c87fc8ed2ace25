/* search: checks its arguments, and binds them to the step. */
#include "server/plan/language/functions/families.h"

#include <math.h>

#define METRICS "\"dot\", \"cosine\", \"l2\" or \"hamming\""

static gpuops_metric to_metric(struct graph *graph, struct value value) {
    static const char *const names[] = {[GPUOPS_DOT] = "dot",
                                        [GPUOPS_COSINE] = "cosine",
                                        [GPUOPS_L2] = "l2",
                                        [GPUOPS_HAMMING] = "hamming"};
    if (value.kind != VALUE_TEXT)
        refuse(graph, "metric must be " METRICS ", not %s", describe(value).text);
    struct spelling spelling = spelling_start(value.text, strlen(value.text));
    for (size_t metric = 0; metric < COUNT_OF(names); metric++) {
        if (!strcmp(value.text, names[metric]))
            return (gpuops_metric)metric;
        spelling_offer(&spelling, names[metric]);
    }
    refuse(graph, "metric must be " METRICS ", not \"%.64s\"%s", value.text,
           spelling_hint(&spelling).text);
}

/* Null for none. */
static const struct lazy *to_mask(struct graph *graph, struct value where,
                                  const struct search_step *search, bool has_many_queries) {
    if (where.kind == VALUE_NONE)
        return NULL;
    const struct lazy *mask = to_array(graph, where);
    const struct array_type *type = &mask->type;
    if (type->dtype != GPUOPS_BOOL || type->rank > 1U + has_many_queries ||
        (type->rank && type->shape[type->rank - 1] != search->row_count) ||
        (type->rank == 2 && type->shape[0] != search->query_count))
        refuse(graph, "where must be bool with shape (%" PRId64 ",), one for each row, %snot %s",
               search->row_count, has_many_queries ? "or have such a row for each query, " : "",
               describe(array_value(mask)).text);
    return type->rank ? mask : lazy_broadcast(graph, mask, 1, &search->row_count);
}

/* Null for none. */
static const struct lazy *to_column(struct graph *graph, struct value value, const char *what,
                                    int64_t row_count) {
    if (value.kind == VALUE_NONE)
        return NULL;
    const struct lazy *column = to_array(graph, value);
    if (column->type.rank != 1 || column->type.shape[0] != row_count)
        refuse(graph, "%s must have shape (%" PRId64 ",), one for each row, not %s", what,
               row_count, SHAPE_OF(column));
    return column;
}

static void check_rows(struct graph *graph, const struct lazy *rows, const struct lazy *queries,
                       gpuops_metric metric) {
    gpuops_dtype dtype = rows->type.dtype;
    bool has_bytes = dtype == GPUOPS_I8 || dtype == GPUOPS_U8;
    if (rows->type.rank != 2 || !rows->type.shape[1] ||
        !(has_bytes || dtype_class(dtype) == GPUOPS_F32))
        refuse(graph, "rows must be a matrix of f32, f16, bf16, i8 or u8 with some columns, not %s",
               describe(array_value(rows)).text);
    int64_t width = rows->type.shape[1];
    int limit = has_bytes ? MAX_SEARCH_BYTE_WIDTH : MAX_SEARCH_WIDTH;
    if (width > limit)
        refuse_past_limit(graph, "a search takes rows of at most %d columns%s, not %" PRId64, limit,
                          has_bytes ? " of i8 or u8" : "", width);
    uint32_t rank = queries->type.rank;
    if (rank < 1 || rank > 2 || queries->type.shape[rank - 1] != width)
        refuse(graph, "queries of shape %s do not match rows of shape %s", SHAPE_OF(queries),
               SHAPE_OF(rows));
    if (metric == GPUOPS_HAMMING && (dtype != GPUOPS_U8 || queries->type.dtype != GPUOPS_U8))
        refuse(graph, "hamming takes rows and queries of u8, as packed bits, not %s",
               describe(array_value(dtype != GPUOPS_U8 ? rows : queries)).text);
}

/* Rows that lie apart on the device, as those of a slice of columns do, are read where they are. */
static void bind_rows(struct graph *graph, struct step *step, const struct lazy *rows) {
    struct search_step *search = &step->search;
    const int64_t *strides = load_strides(rows->node, 2);
    if (is_device_load(graph, rows) && (search->width == 1 || strides[1] == 1) &&
        strides[0] >= search->width) {
        search->rows = operand_of(graph, rows->node);
        search->row_stride = strides[0];
    } else {
        step_bind_input(graph, step, &search->rows, rows);
        search->row_stride = search->width;
    }
}

/* The bit of the free variable that has just the search's rows and holds this operand, or 0. */
static uint64_t free_variable_of(const struct graph *graph, const struct search_step *search,
                                 const struct operand *operand) {
    if (operand->buffer >= graph->variable_count)
        return 0;
    const struct array_type *type = &graph->request->arguments[operand->buffer].type;
    if (type->rank != (operand == &search->rows ? 2U : 1U) || type->shape[0] != search->row_count)
        return 0;
    return graph->request->free_variables & 1ULL << operand->buffer;
}

/* So that an append leaves the plan valid. That needs all that the search reads for each row to
 * come straight from free variables. */
static void free_row_count(struct graph *graph, struct search_step *search) {
    const struct operand *operands[3 + SEARCH_MAX_TESTS] = {&search->rows, &search->bias,
                                                            &search->ids};
    for (uint32_t i = 0; i < search->test_count; i++)
        operands[3 + i] = &search->tests[i].column;
    uint64_t variables = 0;
    for (uint32_t i = 0; i < 3 + search->test_count; i++) {
        uint64_t variable = operands[i]->dtype ? free_variable_of(graph, search, operands[i]) : 0;
        if (operands[i]->dtype && !variable) {
            graph->numbers.specialised |= free_arrays(graph->request);
            return;
        }
        variables |= variable;
    }
    int place = numbers_add_row_count(&graph->numbers, variables);
    search->row_count_buffer = place < 0 ? 0 : number_buffer(graph->variable_count, (size_t)place);
}

static struct value build_search(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *rows = to_array(graph, args[0]), *queries = to_array(graph, args[1]);
    struct step step = {STEP_SEARCH, .search = {.metric = to_metric(graph, args[3])}};
    struct search_step *search = &step.search;
    check_rows(graph, rows, queries, search->metric);
    uint32_t rank = queries->type.rank;
    search->row_count = rows->type.shape[0];
    search->width = rows->type.shape[1];
    search->query_count = lazy_span(queries, 0, rank - 1);
    search->k = to_integer(graph, args[2], "k");
    if (search->k < 1 || search->k > MAX_SEARCH_K)
        workspace_fail(&graph->space, search->k < 1 ? GPUOPS_INVALID : GPUOPS_LIMIT,
                       "k must be from 1 to %d, not %" PRId64, MAX_SEARCH_K, search->k);
    const struct lazy *mask = to_mask(graph, args[4], search, rank == 2);
    const struct lazy *bias = to_column(graph, args[5], "bias", search->row_count);
    const struct lazy *ids = to_column(graph, args[6], "ids", search->row_count);
    if (ids && !dtype_is_integer(ids->type.dtype))
        refuse(graph, "ids must be integers, not %s", describe(array_value(ids)).text);

    struct array_type score_type = queries->type;
    score_type.shape[rank - 1] = search->k;
    struct array_type found_type = score_type;
    score_type.dtype = GPUOPS_F32;
    found_type.dtype = GPUOPS_I64;
    gpuops_dtype id_dtype = ids ? ids->type.dtype : GPUOPS_I64;
    if (!search->row_count || !search->query_count) {
        struct value worst = real_value(SEARCH_IS_DISTANCE(search->metric) ? INFINITY : -INFINITY);
        const struct lazy *padding =
            lazy_cast(graph, lazy_filled(graph, found_type, integer_value(-1)), id_dtype);
        if (search->query_count)
            padding = lazy_store(graph, padding, ANY_MEMORY);
        lazy_mark_from_search(graph, padding);
        graph->numbers.specialised |= free_arrays(graph->request);
        return pair_value(graph, lazy_filled(graph, score_type, worst), padding);
    }
    if (!dtype_is_float(queries->type.dtype) && queries->type.dtype != GPUOPS_I8 &&
        queries->type.dtype != GPUOPS_U8)
        queries = lazy_cast(graph, queries, dtype_promote(queries->type.dtype, GPUOPS_F32));
    bind_rows(graph, &step, rows);
    step_bind_input(graph, &step, &search->queries, queries);
    search_bind_filter(graph, search, mask);
    if (bias)
        step_bind_input(graph, &step, &search->bias, lazy_cast(graph, bias, GPUOPS_F32));
    if (ids)
        step_bind_input(graph, &step, &search->ids, ids);
    free_row_count(graph, search);
    found_type.dtype = id_dtype;
    const struct lazy *scores = step_bind_output(graph, &search->scores, score_type);
    const struct lazy *found = step_bind_output(graph, &search->found, found_type);
    lazy_mark_from_search(graph, found);
    step_emit(graph, &step);
    return pair_value(graph, scores, found);
}

const struct function search_functions[] = {
    FUNCTION("search", "rows, queries, k, metric=\"dot\", where=None, bias=None, ids=None",
             "(scores, rows) of the best k rows for each query, by dot, cosine, l2 or hamming",
             .build = build_search, .width = 2,
             .searched_parameters = PARAMETER(0) | PARAMETER(4) | PARAMETER(5) | PARAMETER(6)),
    {0},
};
