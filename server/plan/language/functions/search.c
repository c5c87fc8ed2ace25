/* search, and isin. */
#include "server/plan/language/functions/families.h"

#include <math.h>
#include <sys/random.h>

/* isin */

/* Secret, so that nobody can choose values that collide. No result depends on it. */
static uint64_t set_seed = 0x9e3779b97f4a7c15;

__attribute__((constructor)) static void choose_set_seed(void) {
    if (getrandom(&set_seed, sizeof set_seed, 0) == sizeof set_seed)
        set_seed |= 1;
}

static struct value build_isin(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *values = to_array(graph, args[1]);
    struct array_type type = x->type;
    type.dtype = GPUOPS_BOOL;
    const struct lazy *found = lazy_filled(graph, type, truth_value(false));
    if (lazy_count(x) && lazy_count(values)) {
        gpuops_dtype ours = x->type.dtype, theirs = values->type.dtype;
        if (dtype_is_float(ours) && !dtype_is_float(theirs))
            values = lazy_cast(graph, values, dtype_promote(ours, theirs));
        else if (dtype_is_float(theirs) && !dtype_is_float(ours))
            x = lazy_cast(graph, x, dtype_promote(ours, theirs));
        struct step make = {STEP_MAKE_SET, .set = {.length = lazy_count(values)}};
        struct set_operand *set = &make.set.set;
        *set = (struct set_operand){.seed = set_seed, .bits = 4};
        set->mixes_signs = (x->type.dtype == GPUOPS_U64) != (values->type.dtype == GPUOPS_U64);
        while (1LL << (set->bits - 1) < make.set.length)
            set->bits++;
        step_bind_input(graph, &make, &make.set.input, values);
        step_bind_output(
            graph, &set->table,
            (struct array_type){.dtype = GPUOPS_U64, .rank = 1, .shape = {set_table_words(set)}});
        step_emit(graph, &make);

        struct step step = {STEP_ISIN, .set = {.set = *set, .length = lazy_count(x)}};
        step_bind_input(graph, &step, &step.set.input, x);
        found = step_bind_output(graph, &step.set.output, type);
        step_emit(graph, &step);
    }
    return array_value(
        to_flag(graph, args[2], "invert") ? lazy_apply(graph, OP_LOGICAL_NOT, found, NULL) : found);
}

/* A filter, as tests that the search makes itself. Then it needs no step and no memory. */

static struct operand device_operand(struct graph *graph, struct operand operand) {
    operand.buffer = storage_on_device(graph, operand.buffer);
    operand.on_host = false;
    return operand;
}

static bool is_column(const struct search_step *search, const struct node *node) {
    return node->opcode == OP_INPUT && (search->row_count == 1 || load_strides(node, 1)[0] == 1);
}

/* The isin whose whole result this loads, or null. */
static const struct set_step *isin_behind(struct graph *graph, const struct search_step *search,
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
    const struct set_step *isin = constant ? NULL : isin_behind(graph, search, column);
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

static void bind_filter(struct graph *graph, struct search_step *search, const struct lazy *mask) {
    int table = mask ? add_tests(graph, search, mask->node) : UINT16_MAX;
    if (table < 0) {
        memset(search->tests, 0, sizeof search->tests);
        search->test_count = 0;
        table = add_test(graph, search, OP_NOT_EQUAL, lazy_store(graph, mask, DEVICE_MEMORY)->node,
                         NULL);
    }
    search->truth_table = (uint16_t)table;
}

/* search */

#define METRICS "\"dot\", \"cosine\", \"l2\" or \"hamming\""

static gpuops_metric to_metric(struct graph *graph, struct value value) {
    static const char *const names[] = {[GPUOPS_DOT] = "dot",
                                        [GPUOPS_COSINE] = "cosine",
                                        [GPUOPS_L2] = "l2",
                                        [GPUOPS_HAMMING] = "hamming"};
    if (value.kind != VALUE_TEXT)
        refuse(graph, "metric must be " METRICS ", not %s", describe(value).text);
    struct nearest nearest = nearest_start(value.text, strlen(value.text));
    for (size_t metric = 0; metric < COUNT_OF(names); metric++) {
        if (!strcmp(value.text, names[metric]))
            return (gpuops_metric)metric;
        nearest_offer(&nearest, names[metric]);
    }
    refuse(graph, "metric must be " METRICS ", not \"%.64s\"%s", value.text,
           nearest_hint(&nearest).text);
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
        workspace_fail(&graph->space, GPUOPS_LIMIT,
                       "a search takes rows of at most %d columns%s, not %" PRId64, limit,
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
    if (rows->node->opcode == OP_INPUT && !graph->storages[rows->node->source].on_host &&
        (search->width == 1 || strides[1] == 1) && strides[0] >= search->width) {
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
            graph->numbers.looked_at |= free_arrays(graph->request);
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
        graph->numbers.looked_at |= free_arrays(graph->request);
        return pair_value(graph, lazy_filled(graph, score_type, worst), padding);
    }
    if (!dtype_is_float(queries->type.dtype) && queries->type.dtype != GPUOPS_I8 &&
        queries->type.dtype != GPUOPS_U8)
        queries = lazy_cast(graph, queries, dtype_promote(queries->type.dtype, GPUOPS_F32));
    bind_rows(graph, &step, rows);
    step_bind_input(graph, &step, &search->queries, queries);
    bind_filter(graph, search, mask);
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
             .build = build_search, .width = 2, .searched_parameters = 0161),
    FUNCTION("isin", "x, values, *, invert=False", "whether each element of x is among the values",
             .build = build_isin, .elementwise_parameters = 01),
    {0},
};
