/* The type of an array: its dtype and shape. */
#pragma once

#include "proto/dtype.h"
#include "proto/error.h"

struct array_type {
    gpuops_dtype dtype;
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK]; /* zero past the rank, so that types compare as bytes */
};

/* Checks what a caller claims: the dtype, the rank, each length, and their product. */
bool array_type_init(struct array_type *type, int64_t dtype, size_t rank, const int64_t *shape,
                     struct error *error);

static inline bool array_type_equal(const struct array_type *a, const struct array_type *b) {
    bool is_equal = a->dtype == b->dtype && a->rank == b->rank;
    for (uint32_t axis = 0; is_equal && axis < a->rank; axis++)
        is_equal = a->shape[axis] == b->shape[axis];
    return is_equal;
}

static inline uint64_t array_type_count(const struct array_type *type) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < type->rank; axis++)
        count *= (uint64_t)type->shape[axis];
    return count;
}

static inline uint64_t array_type_bytes(const struct array_type *type) {
    return array_type_count(type) * dtype_size(type->dtype);
}

/* As NumPy prints it: "(2, 3)", "(5,)". Returned by value: shape_text(...).text */
struct shape_text {
    char text[GPUOPS_MAX_RANK * 22 + 4];
};
struct shape_text shape_text(size_t rank, const int64_t *shape);
