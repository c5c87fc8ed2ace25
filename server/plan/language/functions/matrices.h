/* Batches of real or complex matrices, and the step that factors them: what linalg.c is made of. */
#pragma once

#include "server/plan/language/functions/families.h"

/* Both parts have one shape, and are f32 or f64. */
struct matrices {
    const struct lazy *real, *imaginary /* null for real ones */;
};

static inline int64_t row_count(struct matrices x) {
    return x.real->type.shape[x.real->type.rank - 2];
}

static inline int64_t column_count(struct matrices x) {
    return x.real->type.shape[x.real->type.rank - 1];
}

/* In the dtype that they are factored in, and with at least `least_rank` axes. */
struct matrices to_matrices(struct graph *graph, struct value value, bool is_complex,
                            uint32_t least_rank);
struct value matrices_value(struct graph *graph, struct matrices x);

/* Sets `x` to what an expression in `part` gives for each of its parts. */
#define CHANGE_PARTS(x, expression)         \
    do {                                    \
        const struct lazy *part = (x).real; \
        (x).real = (expression);            \
        if ((part = (x).imaginary))         \
            (x).imaginary = (expression);   \
    } while (0)

struct matrices matrices_transposed(struct graph *graph, struct matrices x);
/* Transposed and conjugated. */
struct matrices matrices_adjoint(struct graph *graph, struct matrices x);
struct matrices matrices_product(struct graph *graph, struct matrices a, struct matrices b);
/* Zero but where the row's number compares so with the column's. */
struct matrices matrices_triangle(struct graph *graph, struct matrices x, enum opcode comparison);
/* Ones on the diagonal, with the batch, the dtype and the parts of `like`. */
struct matrices matrices_identity(struct graph *graph, struct matrices like, int64_t rows,
                                  int64_t columns);

/* The outputs of a linalg_step, with rows and columns as usual. Values and pivots are one row. */
struct factors {
    struct matrices left, right;
    const struct lazy *values, *pivots;
};

/* `left` has k columns. With a negative k, there are only values. Only LINALG_SOLVE reads `b`,
 * which has the dtype and the batch of `a`. The factors of a matrix that is not finite are NaN. */
struct factors matrices_factor(struct graph *graph, enum linalg_routine routine, struct matrices a,
                               struct matrices b, int64_t k);
