/* Matrix products. */
#include "server/plan/language/functions/families.h"

/* Describes a load of (batch..., rows, columns) as matrices. False if its strides forbid that. */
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

const struct lazy *lazy_matmul(struct graph *graph, const struct lazy *a, const struct lazy *b) {
    return build_matmul(graph, (struct value[]){array_value(a), array_value(b)}, false).array;
}

const struct function product_functions[] = {
    FUNCTION("matmul", "a, b", "a @ b, for vectors, matrices and batches", .build = build_matmul),
    FUNCTION("dot", "a, b", "the product of scalars, vectors or matrices", .build = build_matmul,
             .variant = true),
    {0},
};
