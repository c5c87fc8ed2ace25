/* Linear algebra: solving, determinants, decompositions and least squares. */
#include "server/plan/language/functions/matrices.h"

#include <float.h>
#include <math.h>

#define NO_MATRICES ((struct matrices){0})
#define ONLY_VALUES (-1)

static struct matrices to_square(struct graph *graph, struct value value, struct value complex) {
    struct matrices a = to_matrices(graph, value, to_flag(graph, complex, "complex"), 2);
    if (row_count(a) != column_count(a))
        refuse(graph, "needs square matrices, not shape %s", SHAPE_OF(a.real));
    return a;
}

enum {
    ROWS = 1,
    COLUMNS = 2,
};

/* Drops the axis of ROWS, that of COLUMNS, or both. */
static const struct lazy *without(struct graph *graph, const struct lazy *x, uint32_t which) {
    return drop_axes(graph, x, which << (x->type.rank - 2));
}

/* The right-hand sides of a system, as matrices. They and `a` get one dtype. */
static struct matrices to_right_sides(struct graph *graph, struct value value, struct matrices *a,
                                      bool *is_vector) {
    struct matrices b = to_matrices(graph, value, a->imaginary, 1);
    const struct lazy *given = b.real;
    if ((*is_vector = given->type.rank == 1))
        CHANGE_PARTS(b, lazy_insert_axis(graph, part, 1));
    if (row_count(b) != row_count(*a))
        refuse(graph, "a of shape %s and b of shape %s differ in their rows", SHAPE_OF(a->real),
               SHAPE_OF(given));
    gpuops_dtype dtype = dtype_promote(a->real->type.dtype, given->type.dtype);
    CHANGE_PARTS(*a, lazy_cast(graph, part, dtype));
    CHANGE_PARTS(b, lazy_cast(graph, part, dtype));
    return b;
}

static struct matrices with_batch_of(struct graph *graph, struct matrices x,
                                     struct matrices other) {
    struct array_type batch = other.real->type;
    batch.shape[batch.rank - 2] = batch.shape[batch.rank - 1] = 1;
    batch = broadcast_type(graph, &x.real->type, &batch);
    CHANGE_PARTS(x, lazy_broadcast(graph, part, batch.rank, batch.shape));
    return x;
}

static struct value build_solve(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    bool is_vector;
    struct matrices a = to_square(graph, args[0], args[2]);
    struct matrices b = to_right_sides(graph, args[1], &a, &is_vector);
    a = with_batch_of(graph, a, b);
    struct matrices x =
        matrices_factor(graph, LINALG_SOLVE, a, with_batch_of(graph, b, a), column_count(b)).left;
    if (is_vector)
        CHANGE_PARTS(x, without(graph, part, COLUMNS));
    return matrices_value(graph, x);
}

static struct value build_inverse(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct matrices a = to_square(graph, args[0], args[1]);
    int64_t n = row_count(a);
    return matrices_value(
        graph, matrices_factor(graph, LINALG_SOLVE, a, matrices_identity(graph, a, n, n), n).left);
}

static const struct lazy *last_axis_sum(struct graph *graph, const struct lazy *x) {
    uint32_t last = 1U << (x->type.rank - 1);
    return drop_axes(graph, lazy_sum(graph, x, last), last);
}

/* From the logarithms of the diagonal of U, in f64, as a product could overflow on the way. */
static struct value build_determinant(struct graph *graph, const struct value *args,
                                      int gives_log) {
    struct matrices a = to_square(graph, args[0], args[1]);
    struct factors lu = matrices_factor(graph, LINALG_LU, a, NO_MATRICES, row_count(a));
    struct matrices diagonal = lu.left, sign = {0};
    CHANGE_PARTS(diagonal, lazy_cast(graph, lazy_diagonal(graph, part, 0), GPUOPS_F64));
    const struct lazy *sizes =
        lazy_apply(graph, a.imaginary ? OP_HYPOT : OP_ABS, diagonal.real, diagonal.imaginary);
    const struct lazy *logarithm = last_axis_sum(graph, lazy_apply(graph, OP_LOG, sizes, NULL));

    const struct lazy *unswapped =
        lazy_apply_number(graph, OP_ADD, lazy_iota(graph, row_count(a)), integer_value(1));
    const struct lazy *flips =
        lazy_apply(graph, OP_NOT_EQUAL, without(graph, lu.pivots, ROWS), unswapped);
    if (!a.imaginary)
        flips = lazy_apply(graph, OP_NOT_EQUAL, flips,
                           lazy_apply_number(graph, OP_LESS, diagonal.real, integer_value(0)));
    const struct lazy *is_odd = lazy_cast(
        graph,
        lazy_apply_number(graph, OP_BITWISE_AND, last_axis_sum(graph, flips), integer_value(1)),
        GPUOPS_BOOL);
    const struct lazy *one = lazy_constant(graph, GPUOPS_F64, integer_value(1));
    sign.real = lazy_where(graph, is_odd, lazy_apply(graph, OP_NEGATIVE, one, NULL), one);
    if (a.imaginary) {
        const struct lazy *angle =
            last_axis_sum(graph, lazy_apply(graph, OP_ARCTAN2, diagonal.imaginary, diagonal.real));
        sign.imaginary =
            lazy_apply(graph, OP_MULTIPLY, sign.real, lazy_apply(graph, OP_SIN, angle, NULL));
        sign.real =
            lazy_apply(graph, OP_MULTIPLY, sign.real, lazy_apply(graph, OP_COS, angle, NULL));
    }
    /* Otherwise the size is 0 or NaN, and so is the sign. */
    const struct lazy *size = lazy_apply(graph, OP_EXP, logarithm, NULL);
    const struct lazy *is_regular =
        lazy_apply_number(graph, OP_GREATER, logarithm, real_value(-INFINITY));
    gpuops_dtype dtype = a.real->type.dtype;
    if (!gives_log)
        CHANGE_PARTS(sign, lazy_apply(graph, OP_MULTIPLY, part, size));
    CHANGE_PARTS(sign, lazy_cast(graph, lazy_where(graph, is_regular, part, size), dtype));
    struct value first = matrices_value(graph, sign);
    return gives_log ? pair_value(graph, first.array, lazy_cast(graph, logarithm, dtype)) : first;
}

static struct value build_cholesky(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct matrices a = to_square(graph, args[0], args[2]);
    bool is_upper = to_flag(graph, args[1], "upper");
    a = matrices_triangle(graph, is_upper ? matrices_transposed(graph, a) : a, OP_GREATER_EQUAL);
    struct matrices lower =
        matrices_factor(graph, LINALG_CHOLESKY, a, NO_MATRICES, row_count(a)).left;
    lower = matrices_triangle(graph, lower, OP_GREATER_EQUAL);
    return matrices_value(graph, is_upper ? matrices_transposed(graph, lower) : lower);
}

static struct value build_qr(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    static const char *const modes[] = {"reduced", "complete", NULL};
    struct matrices a = to_matrices(graph, args[0], to_flag(graph, args[2], "complex"), 2);
    int64_t k = to_choice(graph, args[1], "mode", modes) ? row_count(a)
                                                         : MIN(row_count(a), column_count(a));
    struct factors qr = matrices_factor(graph, LINALG_QR, a, NO_MATRICES, k);
    CHANGE_PARTS(qr.right, lazy_slice(graph, part, part->type.rank - 2, 0, k));
    const struct lazy *q = matrices_value(graph, qr.left).array;
    return pair_value(
        graph, q, matrices_value(graph, matrices_triangle(graph, qr.right, OP_LESS_EQUAL)).array);
}

static struct value build_eigh(struct graph *graph, const struct value *args, int has_vectors) {
    static const char *const triangles[] = {"L", "U", NULL};
    struct matrices a = to_square(graph, args[0], args[2]);
    if (to_choice(graph, args[1], "UPLO", triangles))
        a = matrices_adjoint(graph, a);
    a = matrices_triangle(graph, a, OP_GREATER_EQUAL);
    if (a.imaginary) /* LAPACK ignores it on the diagonal */
        a.imaginary = matrices_triangle(graph, a, OP_GREATER).imaginary;
    struct factors factors = matrices_factor(graph, LINALG_EIGH, a, NO_MATRICES,
                                             has_vectors ? row_count(a) : ONLY_VALUES);
    const struct lazy *values = without(graph, factors.values, ROWS);
    return has_vectors ? pair_value(graph, values, matrices_value(graph, factors.left).array)
                       : array_value(values);
}

/* `k` is the width of the factor along the longer side. A wide matrix is done as its transpose. */
static struct factors singular_factors(struct graph *graph, struct matrices a, int64_t k) {
    if (row_count(a) >= column_count(a))
        return matrices_factor(graph, LINALG_SVD, a, NO_MATRICES, k);
    struct factors tall =
        matrices_factor(graph, LINALG_SVD, matrices_transposed(graph, a), NO_MATRICES, k);
    if (k == ONLY_VALUES)
        return tall;
    struct factors wide = {.left = matrices_transposed(graph, tall.right), .values = tall.values};
    wide.right = matrices_transposed(graph, tall.left);
    return wide;
}

static struct value build_singular_values(struct graph *graph, const struct value *args,
                                          int variant) {
    (void)variant;
    struct matrices a = to_matrices(graph, args[0], to_flag(graph, args[1], "complex"), 2);
    return array_value(without(graph, singular_factors(graph, a, ONLY_VALUES).values, ROWS));
}

static struct value build_svd(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct matrices a = to_matrices(graph, args[0], to_flag(graph, args[2], "complex"), 2);
    int64_t m = row_count(a), n = column_count(a);
    struct factors svd = singular_factors(
        graph, a, to_flag(graph, args[1], "full_matrices") ? MAX(m, n) : MIN(m, n));
    struct value results[3] = {matrices_value(graph, svd.left)};
    results[1] = array_value(without(graph, svd.values, ROWS));
    results[2] = matrices_value(graph, svd.right);
    return tuple_value(graph, results, COUNT_OF(results));
}

/* The pseudo-inverse of a matrix is left @ right. */
struct pseudo_inverse {
    struct matrices left, right;
    const struct lazy *values, *is_kept; /* a row for each matrix */
};

/* Singular values up to `rcond` times the largest count as 0. */
static struct pseudo_inverse pseudo_invert(struct graph *graph, struct matrices a,
                                           struct value rcond) {
    int64_t count = MIN(row_count(a), column_count(a));
    struct factors svd = singular_factors(graph, a, count);
    const struct lazy *values = svd.values, *cutoff = to_array_of(graph, rcond, values->type.dtype);
    for (int added = 0; added < 2; added++)
        cutoff = lazy_insert_axis(graph, cutoff, cutoff->type.rank);
    cutoff = lazy_apply(graph, OP_MULTIPLY, cutoff,
                        lazy_slice(graph, values, values->type.rank - 1, 0, MIN(count, 1)));
    const struct lazy *is_kept = lazy_apply(graph, OP_GREATER, values, cutoff);
    const struct lazy *divisors = lazy_where(
        graph, is_kept, values, lazy_constant(graph, values->type.dtype, real_value(INFINITY)));
    struct pseudo_inverse inverse = {
        .left = matrices_adjoint(graph, svd.right), .values = values, .is_kept = is_kept};
    CHANGE_PARTS(inverse.left, lazy_apply(graph, OP_DIVIDE, part, divisors));
    inverse.right = matrices_adjoint(graph, svd.left);
    return inverse;
}

static double epsilon_of(struct matrices a) {
    return a.real->type.dtype == GPUOPS_F32 ? FLT_EPSILON : DBL_EPSILON;
}

/* Smaller singular values may be rounding errors. */
static struct value rounding_cutoff(struct matrices a) {
    return real_value(epsilon_of(a) * (double)MAX(row_count(a), column_count(a)));
}

static struct value build_pinv(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct matrices a = to_matrices(graph, args[0], to_flag(graph, args[2], "complex"), 2);
    struct value rcond = args[1].kind != VALUE_NONE         ? args[1]
                         : a.real->type.dtype == GPUOPS_F64 ? real_value(1e-15)
                                                            : rounding_cutoff(a);
    struct pseudo_inverse inverse = pseudo_invert(graph, a, rcond);
    return matrices_value(graph, matrices_product(graph, inverse.left, inverse.right));
}

static const struct lazy *squared_difference(struct graph *graph, const struct lazy *a,
                                             const struct lazy *b) {
    const struct lazy *difference = lazy_apply(graph, OP_SUBTRACT, a, b);
    return lazy_apply(graph, OP_MULTIPLY, difference, difference);
}

static struct value build_lstsq(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    bool is_vector;
    struct matrices a = to_matrices(graph, args[0], to_flag(graph, args[3], "complex"), 2);
    struct matrices b = to_right_sides(graph, args[1], &a, &is_vector);
    struct value rcond = args[2].kind == VALUE_NONE ? rounding_cutoff(a) : args[2];
    if (value_is_weak(rcond) && weak_real(rcond) < 0)
        rcond = real_value(epsilon_of(a));
    struct pseudo_inverse inverse = pseudo_invert(graph, a, rcond);
    struct matrices x =
        matrices_product(graph, inverse.left, matrices_product(graph, inverse.right, b));
    struct matrices fit = matrices_product(graph, a, x);
    const struct lazy *squares = squared_difference(graph, fit.real, b.real);
    if (a.imaginary)
        squares = lazy_apply(graph, OP_ADD, squares,
                             squared_difference(graph, fit.imaginary, b.imaginary));
    squares = lazy_sum(graph, squares, 1U << (squares->type.rank - 2));
    if (is_vector)
        CHANGE_PARTS(x, without(graph, part, COLUMNS));
    struct value results[4] = {matrices_value(graph, x)};
    results[1] = array_value(without(graph, squares, is_vector ? ROWS | COLUMNS : ROWS));
    results[2] = array_value(
        lazy_cast(graph, last_axis_sum(graph, without(graph, inverse.is_kept, ROWS)), GPUOPS_I32));
    results[3] = array_value(without(graph, inverse.values, ROWS));
    return tuple_value(graph, results, COUNT_OF(results));
}

#define COMPLEX ", *, complex=False"

const struct function linalg_functions[] = {
    FUNCTION("solve", "a, b" COMPLEX, "the x for which a @ x is b", .build = build_solve),
    FUNCTION("inv", "a" COMPLEX, "the inverse", .build = build_inverse),
    FUNCTION("det", "a" COMPLEX, "the determinant", .build = build_determinant),
    FUNCTION("slogdet", "a" COMPLEX, "(the determinant's sign, the logarithm of its size)",
             .build = build_determinant, .variant = true, .width = 2),
    FUNCTION("cholesky", "a, *, upper=False, complex=False",
             "the lower triangle l for which l @ l.T is a", .build = build_cholesky),
    FUNCTION("qr", "a, mode=\"reduced\"" COMPLEX,
             "(orthonormal columns, an upper triangle), whose product is a", .build = build_qr,
             .width = 2),
    FUNCTION("eigh", "a, UPLO=\"L\"" COMPLEX,
             "(ascending eigenvalues, eigenvectors) of a symmetric matrix", .build = build_eigh,
             .variant = true, .width = 2),
    FUNCTION("eigvalsh", "a, UPLO=\"L\"" COMPLEX, "the eigenvalues alone", .build = build_eigh),
    FUNCTION("svd", "a, full_matrices=True" COMPLEX, "(u, descending singular values, vh)",
             .build = build_svd, .width = 3),
    FUNCTION("svdvals", "a" COMPLEX, "the singular values alone", .build = build_singular_values),
    FUNCTION("pinv", "a, rcond=None" COMPLEX, "the pseudo-inverse", .build = build_pinv,
             .free_parameters = PARAMETER(1)),
    FUNCTION("lstsq", "a, b, rcond=None" COMPLEX,
             "least squares: (x, residuals, rank, singular values)", .build = build_lstsq,
             .width = 4),
    {0},
};
