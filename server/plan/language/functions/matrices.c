/* Arithmetic on batches of real or complex matrices, and the step that factors them. */
#include "server/plan/language/functions/matrices.h"

#include <math.h>

struct matrices to_matrices(struct graph *graph, struct value value, bool is_complex,
                            uint32_t least_rank) {
    const struct lazy *x = to_array(graph, value);
    x = lazy_cast(graph, x, dtype_class(dtype_as_float(x->type.dtype)));
    struct matrices result = {is_complex ? complex_part(graph, x, 0) : x,
                              is_complex ? complex_part(graph, x, 1) : NULL};
    if (result.real->type.rank < least_rank)
        refuse(graph, "needs %s, not shape %s",
               least_rank > 1 ? "matrices" : "a vector or matrices", SHAPE_OF(result.real));
    return result;
}

struct value matrices_value(struct graph *graph, struct matrices x) {
    return array_value(x.imaginary ? complex_from_parts(graph, x.real, x.imaginary) : x.real);
}

struct matrices matrices_transposed(struct graph *graph, struct matrices x) {
    CHANGE_PARTS(x, lazy_move_axis(graph, part, part->type.rank - 2, part->type.rank - 1));
    return x;
}

struct matrices matrices_adjoint(struct graph *graph, struct matrices x) {
    if (x.imaginary)
        x.imaginary = lazy_apply(graph, OP_NEGATIVE, x.imaginary, NULL);
    return matrices_transposed(graph, x);
}

struct matrices matrices_product(struct graph *graph, struct matrices a, struct matrices b) {
    struct matrices product = b;
    CHANGE_PARTS(product, lazy_matmul(graph, a.real, part));
    if (!a.imaginary)
        return product;
    CHANGE_PARTS(b, lazy_matmul(graph, a.imaginary, part));
    product.real = lazy_apply(graph, OP_SUBTRACT, product.real, b.imaginary);
    product.imaginary = lazy_apply(graph, OP_ADD, product.imaginary, b.real);
    return product;
}

static const struct lazy *compare_places(struct graph *graph, enum opcode comparison, int64_t rows,
                                         int64_t columns) {
    const struct lazy *row = lazy_insert_axis(graph, lazy_iota(graph, rows), 1);
    return lazy_apply(graph, comparison, row, lazy_iota(graph, columns));
}

struct matrices matrices_triangle(struct graph *graph, struct matrices x, enum opcode comparison) {
    const struct lazy *is_kept = compare_places(graph, comparison, row_count(x), column_count(x));
    const struct lazy *zero = lazy_constant(graph, x.real->type.dtype, integer_value(0));
    CHANGE_PARTS(x, lazy_where(graph, is_kept, part, zero));
    return x;
}

static struct array_type type_like(struct matrices like, int64_t rows, int64_t columns) {
    struct array_type type = like.real->type;
    type.shape[type.rank - 2] = rows;
    type.shape[type.rank - 1] = columns;
    return type;
}

struct matrices matrices_identity(struct graph *graph, struct matrices like, int64_t rows,
                                  int64_t columns) {
    struct array_type type = type_like(like, rows, columns);
    const struct lazy *ones =
        lazy_cast(graph, compare_places(graph, OP_EQUAL, rows, columns), type.dtype);
    return (struct matrices){lazy_broadcast(graph, ones, type.rank, type.shape),
                             like.imaginary ? lazy_filled(graph, type, integer_value(0)) : NULL};
}

static void check_size(struct graph *graph, int64_t rows, int64_t columns) {
    if (rows > LINALG_MAX_ELEMENTS / columns)
        refuse_past_limit(graph,
                          "a matrix has at most %d elements here, not %" PRId64 " by %" PRId64,
                          LINALG_MAX_ELEMENTS, rows, columns);
}

static void bind_input(struct graph *graph, struct step *step, struct operand *input,
                       struct matrices x) {
    check_size(graph, row_count(x), column_count(x));
    step_bind_input(graph, step, input, matrices_value(graph, matrices_transposed(graph, x)).array);
}

static struct matrices bind_output(struct graph *graph, struct operand *output,
                                   struct matrices like, int64_t rows, int64_t columns) {
    check_size(graph, rows, columns);
    struct array_type type = type_like(like, columns, rows);
    if (like.imaginary) /* the input had room for this axis */
        type.shape[type.rank++] = 2;
    const struct lazy *stored = step_bind_output(graph, output, type);
    return matrices_transposed(graph, to_matrices(graph, array_value(stored), like.imaginary, 2));
}

/* Whether each matrix is finite, with both its axes kept. */
static const struct lazy *find_finite(struct graph *graph, struct matrices x) {
    CHANGE_PARTS(x, lazy_apply(graph, OP_ISFINITE, part, NULL));
    const struct lazy *is_finite =
        x.imaginary ? lazy_apply(graph, OP_BITWISE_AND, x.real, x.imaginary) : x.real;
    return lazy_reduce(graph, is_finite, REDUCE_MIN, 3U << (is_finite->type.rank - 2), GPUOPS_BOOL);
}

/* Those of an empty matrix are empty too, or else an identity will do. */
static struct factors empty_factors(struct graph *graph, enum linalg_routine routine,
                                    struct matrices a, int64_t k) {
    int64_t m = row_count(a), n = column_count(a);
    const struct lazy *row = lazy_filled(graph, type_like(a, 1, n), integer_value(0));
    return (struct factors){matrices_identity(graph, a, m, MAX(k, 0)),
                            matrices_identity(graph, a, routine == LINALG_QR ? m : n, n), row,
                            lazy_cast(graph, row, GPUOPS_I64)};
}

struct factors matrices_factor(struct graph *graph, enum linalg_routine routine, struct matrices a,
                               struct matrices b, int64_t k) {
    if (!lazy_count(a.real) || !k)
        return empty_factors(graph, routine, a, k);
    int64_t m = row_count(a), n = column_count(a);
    /* The libraries may not end on NaN or infinity, so they get an identity in its place. */
    const struct lazy *is_finite = find_finite(graph, a);
    struct matrices safe = matrices_identity(graph, a, m, n);
    safe.real = lazy_where(graph, is_finite, a.real, safe.real);
    if (a.imaginary)
        safe.imaginary = lazy_where(graph, is_finite, a.imaginary, safe.imaginary);

    struct step step = {STEP_LINALG, .linalg = {.routine = routine,
                                                .is_complex = a.imaginary,
                                                .batch = lazy_count(is_finite),
                                                .m = m,
                                                .n = n,
                                                .k = MAX(k, 0)}};
    struct linalg_step *linalg = &step.linalg;
    bind_input(graph, &step, &linalg->a, safe);
    if (routine == LINALG_SOLVE)
        bind_input(graph, &step, &linalg->b, b);
    struct factors factors = {0};
    struct array_type row = type_like(a, 1, n);
    if (k > 0)
        factors.left = bind_output(graph, &linalg->left, a, m, k);
    if (k > 0 && (routine == LINALG_QR || routine == LINALG_SVD))
        factors.right = bind_output(graph, &linalg->right, a, routine == LINALG_QR ? m : n, n);
    if (routine == LINALG_EIGH || routine == LINALG_SVD)
        factors.values = step_bind_output(graph, &linalg->values, row);
    const struct lazy *nan = lazy_constant(graph, row.dtype, real_value(NAN));
    row.dtype = GPUOPS_I64;
    if (routine == LINALG_LU)
        factors.pivots = step_bind_output(graph, &linalg->pivots, row);
    step_emit(graph, &step);

    if (factors.left.real)
        CHANGE_PARTS(factors.left, lazy_where(graph, is_finite, part, nan));
    if (factors.right.real)
        CHANGE_PARTS(factors.right, lazy_where(graph, is_finite, part, nan));
    if (factors.values)
        factors.values = lazy_where(graph, is_finite, factors.values, nan);
    return factors;
}
