/* What both backends need to know of STEP_LINALG. */
#pragma once

#include "kernels/step.h"

/* Its operands, in the order of steps.def. */
enum linalg_operand {
    LINALG_A,
    LINALG_B,
    LINALG_LEFT,
    LINALG_RIGHT,
    LINALG_VALUES,
    LINALG_PIVOTS,
    LINALG_OPERAND_COUNT,
};

static inline size_t linalg_element_bytes(const struct linalg_step *step) {
    return dtype_size(step->a.dtype) << step->is_complex;
}

/* Of one matrix, or of its values or pivots. */
static inline size_t linalg_bytes(const struct linalg_step *step, enum linalg_operand operand) {
    size_t element = linalg_element_bytes(step), m = (size_t)step->m, n = (size_t)step->n;
    switch (operand) {
    case LINALG_A:
        return m * n * element;
    case LINALG_RIGHT:
        return (step->routine == LINALG_QR ? m : n) * n * element;
    case LINALG_VALUES:
        return n * dtype_size(step->a.dtype);
    case LINALG_PIVOTS:
        return n * sizeof(int64_t);
    default:
        return m * (size_t)step->k * element;
    }
}

/* From where the operands start, to where those of one matrix do. Absent ones stay null. */
static inline void linalg_locate(const struct linalg_step *step, void *const *starts,
                                 int64_t matrix, void **at) {
    for (int i = 0; i < LINALG_OPERAND_COUNT; i++)
        at[i] = starts[i] ? (char *)starts[i] +
                                (size_t)matrix * linalg_bytes(step, (enum linalg_operand)i)
                          : NULL;
}

/* What a positive `info` of the routine means, or 0 if it is no failure. */
static inline int linalg_failure(const struct linalg_step *step) {
    return step->routine == LINALG_SOLVE      ? FAILURE_SINGULAR
           : step->routine == LINALG_CHOLESKY ? FAILURE_NOT_POSITIVE
           : step->routine == LINALG_LU       ? 0
                                              : FAILURE_NO_CONVERGENCE;
}

/* For one matrix, in floating-point operations of a matrix product that would take as long. */
static inline double linalg_work(const struct linalg_step *step) {
    double m = (double)step->m, n = (double)step->n, k = step->left.dtype ? (double)step->k : 0;
    double factors = step->is_complex ? 4 : 1, shorter = m < n ? m : n;
    switch (step->routine) {
    case LINALG_SOLVE:
        return factors * n * n * (n + 2 * k);
    case LINALG_LU:
        return factors * n * n * n;
    case LINALG_CHOLESKY:
        return factors * n * n * n / 2;
    case LINALG_QR:
        return factors * m * (shorter + 32) * (3 * n + 3 * k);
    case LINALG_EIGH:
        return factors * n * n * (4 * n + 6 * k);
    default:
        return factors * (n + 32) * (m * (4 * n + 6 * k) + n * n * (k ? 14 : 8));
    }
}
