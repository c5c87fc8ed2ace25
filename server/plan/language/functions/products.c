/* Matrix products, and search. */
#include "server/plan/language/functions/families.h"

#include <math.h>

/* Describes a load of (batch..., rows, columns) as matrices. False if its strides are not theirs.
 */
static bool describe_matrices(const struct graph *graph, const struct lazy *x,
                              struct matrix *matrix) {
    if (x->node->opcode != OP_INPUT)
        return false;
    uint32_t batch_rank = x->type.rank - 2;
    const int64_t *strides = load_strides(x->node, x->type.rank), *shape = x->type.shape;
    *matrix = (struct matrix){.at = operand_of(graph, x->node)};
    int64_t batch = 1;
    for (uint32_t axis = batch_rank; axis--; batch *= shape[axis]) {
        if (batch == 1)
            matrix->batch_stride = strides[axis];
        else if (shape[axis] > 1 && strides[axis] != matrix->batch_stride * batch)
            return false;
    }
    for (uint32_t transposed = 0; transposed < 2; transposed++) {
        uint32_t along = batch_rank + !transposed, across = batch_rank + transposed;
        matrix->transposed = transposed;
        matrix->lead = shape[across] == 1 ? shape[along] : strides[across];
        if ((shape[along] == 1 || strides[along] == 1) && matrix->lead >= shape[along])
            return matrix->batch_stride >= 0;
    }
    return false;
}

static struct matrix matrix_operand(struct graph *graph, const struct lazy *x,
                                    const struct array_type *product) {
    struct array_type type = *product;
    for (uint32_t back = 1; back <= 2; back++)
        type.shape[type.rank - back] = x->type.shape[x->type.rank - back];
    struct matrix matrix;
    const struct lazy *spread = lazy_broadcast(graph, x, type.rank, type.shape);
    if (describe_matrices(graph, spread, &matrix) &&
        (!matrix.at.on_host ||
         graph->storages[matrix.at.buffer].bytes == array_type_bytes(&x->type))) {
        matrix.at.buffer = storage_on_device(graph, matrix.at.buffer);
        matrix.at.on_host = false;
        return matrix;
    }
    spread = lazy_broadcast(graph, lazy_store(graph, x, DEVICE_MEMORY), type.rank, type.shape);
    if (!describe_matrices(graph, spread, &matrix))
        describe_matrices(graph, lazy_store(graph, spread, DEVICE_MEMORY), &matrix);
    return matrix;
}

/* (..., m, k) @ (..., k, n), none of them empty. `type` has the operands' dtype. */
static const struct lazy *multiply_matrices(struct graph *graph, const struct lazy *a,
                                            const struct lazy *b, struct array_type type) {
    struct matmul_step step = {.m = type.shape[type.rank - 2],
                               .n = type.shape[type.rank - 1],
                               .k = a->type.shape[a->type.rank - 1]};
    step.a = matrix_operand(graph, a, &type);
    step.b = matrix_operand(graph, b, &type);
    const struct lazy *product = step_bind_output(graph, &step.output, type);
    step.batch = lazy_span(product, 0, type.rank - 2);
    /* A batch that shares `b` is one taller matrix, which is faster. */
    if (!step.b.batch_stride && !step.a.transposed && step.a.batch_stride == step.m * step.a.lead) {
        step.m *= step.batch;
        step.batch = 1;
        step.a.batch_stride = 0;
    }
    step_add(graph, STEP_MATMUL)->matmul = step;
    return product;
}

/* A row times a column is a reduction, which fuses and uses the whole device. */
static const struct lazy *inner_products(struct graph *graph, const struct lazy *a,
                                         const struct lazy *b) {
    gpuops_dtype dtype = a->type.dtype, wide = dtype_class(dtype);
    b = lazy_cast(graph, lazy_move_axis(graph, b, b->type.rank - 2, b->type.rank - 1), wide);
    const struct lazy *terms = lazy_apply(graph, OP_MULTIPLY, lazy_cast(graph, a, wide), b);
    return lazy_reduce(graph, terms, REDUCE_SUM, 1U << (terms->type.rank - 1), dtype);
}

static struct value build_matmul(struct graph *graph, const struct value *args, int is_dot) {
    const struct lazy *left = to_array(graph, args[0]), *right = to_array(graph, args[1]);
    if (is_dot && (!left->type.rank || !right->type.rank))
        return apply_operator(graph, OP_MULTIPLY,
                              (struct value[]){array_value(left), array_value(right)});
    if (!left->type.rank || !right->type.rank)
        refuse(graph, "needs vectors or matrices, not shapes %s and %s; * multiplies by a scalar",
               SHAPE_OF(left), SHAPE_OF(right));
    if (is_dot && right->type.rank > 2)
        refuse(graph, "takes a vector or a matrix on the right, not shape %s; @ takes batches",
               SHAPE_OF(right));
    const struct lazy *a = left->type.rank == 1 ? lazy_insert_axis(graph, left, 0) : left;
    const struct lazy *b = right->type.rank == 1 ? lazy_insert_axis(graph, right, 1) : right;
    struct array_type rows = a->type, columns = b->type;
    int64_t k = rows.shape[rows.rank - 1];
    if (k != columns.shape[columns.rank - 2])
        refuse(graph, "shapes %s and %s do not match: %" PRId64 " columns, but %" PRId64 " rows",
               SHAPE_OF(left), SHAPE_OF(right), k, columns.shape[columns.rank - 2]);
    rows.shape[rows.rank - 1] = columns.shape[columns.rank - 2] = 1;
    for (uint32_t back = 3; back <= MIN(rows.rank, columns.rank); back++) {
        int64_t x = rows.shape[rows.rank - back], y = columns.shape[columns.rank - back];
        if (x != y && x != 1 && y != 1)
            refuse(graph, "the batches of shapes %s and %s do not broadcast", SHAPE_OF(left),
                   SHAPE_OF(right));
    }
    struct array_type type = broadcast_type(graph, &rows, &columns);
    int64_t m = type.shape[type.rank - 2], n = type.shape[type.rank - 1];

    /* Integers wrap the same way in i64 as in any narrower dtype. */
    gpuops_dtype dtype = dtype_promote(a->type.dtype, b->type.dtype);
    type.dtype = dtype_is_float(dtype) ? dtype : GPUOPS_I64;
    a = lazy_cast(graph, a, type.dtype);
    b = lazy_cast(graph, b, type.dtype);
    const struct lazy *product = !k || !array_type_count(&type)
                                     ? lazy_filled(graph, type, integer_value(0))
                                 : m == 1 && n == 1 ? inner_products(graph, a, b)
                                                    : multiply_matrices(graph, a, b, type);
    uint32_t rank = type.rank - 2;
    if (left->type.rank > 1)
        type.shape[rank++] = m;
    if (right->type.rank > 1)
        type.shape[rank++] = n;
    return array_value(lazy_cast(graph, lazy_reshape(graph, product, rank, type.shape), dtype));
}

static gpuops_metric to_metric(struct graph *graph, struct value value) {
    static const char *const names[] = {
        [GPUOPS_DOT] = "dot", [GPUOPS_COSINE] = "cosine", [GPUOPS_L2] = "l2"};
    if (value.kind != VALUE_TEXT)
        refuse(graph, "metric must be \"dot\", \"cosine\" or \"l2\", not %s", describe(value).text);
    struct nearest nearest = nearest_start(value.text, strlen(value.text));
    for (size_t metric = 0; metric < COUNT_OF(names); metric++) {
        if (!strcmp(value.text, names[metric]))
            return (gpuops_metric)metric;
        nearest_offer(&nearest, names[metric]);
    }
    refuse(graph, "metric must be \"dot\", \"cosine\" or \"l2\", not \"%.64s\"%s", value.text,
           nearest_hint(&nearest).text);
}

/* Null for none. */
static const struct lazy *to_row_mask(struct graph *graph, struct value where, int64_t rows) {
    if (where.kind == VALUE_NONE)
        return NULL;
    const struct lazy *mask = to_array(graph, where);
    if (mask->type.dtype != GPUOPS_BOOL || mask->type.rank > 1 ||
        (mask->type.rank && mask->type.shape[0] != rows))
        refuse(graph, "where must be bool with shape (%" PRId64 ",), one for each row, not %s",
               rows, describe(array_value(mask)).text);
    return lazy_broadcast(graph, mask, 1, &rows);
}

/* So that an append leaves the plan valid. Gives 0 if the count is fixed, as a mask's length is. */
static uint32_t row_count_buffer(struct graph *graph, const struct lazy *rows, bool has_mask) {
    uint64_t variable = rows->node->source;
    if (rows->node->opcode != OP_INPUT || variable >= graph->variable_count ||
        !(graph->request->free_variables >> variable & 1))
        return 0;
    if (has_mask)
        graph->numbers.looked_at |= 1ULL << variable;
    int place = numbers_add_row_count(&graph->numbers, (uint32_t)variable);
    return place < 0 ? 0 : number_buffer(graph->variable_count, (size_t)place);
}

static struct value build_search(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *rows = to_array(graph, args[0]), *queries = to_array(graph, args[1]);
    if (rows->type.rank != 2 || !rows->type.shape[1] || dtype_class(rows->type.dtype) != GPUOPS_F32)
        refuse(graph, "rows must be a matrix of f32, f16 or bf16 with some columns, not %s",
               describe(array_value(rows)).text);
    struct search_step search = {.row_count = rows->type.shape[0], .width = rows->type.shape[1]};
    if (search.width > MAX_SEARCH_WIDTH)
        workspace_fail(&graph->space, GPUOPS_LIMIT,
                       "a search takes rows of at most %d columns, not %" PRId64, MAX_SEARCH_WIDTH,
                       search.width);
    uint32_t rank = queries->type.rank;
    if (rank < 1 || rank > 2 || queries->type.shape[rank - 1] != search.width)
        refuse(graph, "queries of shape %s do not match rows of shape %s", SHAPE_OF(queries),
               SHAPE_OF(rows));
    search.query_count = lazy_span(queries, 0, rank - 1);
    search.k = to_integer(graph, args[2], "k");
    if (search.k < 1 || search.k > MAX_SEARCH_K)
        workspace_fail(&graph->space, search.k < 1 ? GPUOPS_INVALID : GPUOPS_LIMIT,
                       "k must be from 1 to %d, not %" PRId64, MAX_SEARCH_K, search.k);
    search.metric = to_metric(graph, args[3]);
    const struct lazy *mask = to_row_mask(graph, args[4], search.row_count);

    struct array_type score_type = queries->type;
    score_type.shape[rank - 1] = search.k;
    struct array_type found_type = score_type;
    score_type.dtype = GPUOPS_F32;
    found_type.dtype = GPUOPS_I64;
    search.row_count_buffer = row_count_buffer(graph, rows, mask != NULL);
    if (!search.row_count || !search.query_count) {
        struct value worst = real_value(search.metric == GPUOPS_L2 ? INFINITY : -INFINITY);
        const struct lazy *padding = lazy_filled(graph, found_type, integer_value(-1));
        if (search.query_count)
            padding = lazy_store(graph, padding, ANY_MEMORY);
        lazy_mark_from_search(graph, padding);
        return pair_value(graph, lazy_filled(graph, score_type, worst), padding);
    }
    if (!dtype_is_float(queries->type.dtype))
        queries = lazy_cast(graph, queries, dtype_promote(queries->type.dtype, GPUOPS_F32));
    struct step step = {STEP_SEARCH, .search = search};
    step_bind_input(graph, &step, &step.search.rows, rows);
    step_bind_input(graph, &step, &step.search.queries, queries);
    if (mask)
        step_bind_input(graph, &step, &step.search.mask, mask);
    const struct lazy *scores = step_bind_output(graph, &step.search.scores, score_type);
    const struct lazy *found = step_bind_output(graph, &step.search.found, found_type);
    lazy_mark_from_search(graph, found);
    step_emit(graph, &step);
    return pair_value(graph, scores, found);
}

const struct function product_functions[] = {
    FUNCTION("matmul", "a, b", "a @ b, for vectors, matrices and batches", .build = build_matmul),
    FUNCTION("dot", "a, b", "the product of scalars, vectors or matrices", .build = build_matmul,
             .variant = true),
    FUNCTION("search", "rows, queries, k, metric=\"dot\", where=None",
             "(scores, rows) of the best k rows for each query, by dot, cosine or l2",
             .build = build_search, .width = 2, .searches = true),
    {0},
};
