/* array_type_init for a request's path: inlined, and it also gives the array's bytes. */
#pragma once

#include "proto/limits.h"
#include "proto/shape.h"
#include "proto/util.h"

/* Says what is wrong: the dtype, the rank, or else that axis. */
void array_type_refuse(int64_t dtype, size_t rank, const int64_t *shape, size_t axis,
                       struct error *error) __attribute__((cold));

static INLINE bool array_type_measure(struct array_type *type, int64_t dtype, size_t rank,
                                      const int64_t *shape, uint64_t *size, struct error *error) {
    if (!dtype_is_valid(dtype) || rank > GPUOPS_MAX_RANK) {
        array_type_refuse(dtype, rank, shape, 0, error);
        return false;
    }
    ZERO(&type->shape);
    type->dtype = (gpuops_dtype)dtype;
    type->rank = (uint32_t)rank;
    /* Empty axes count as 1 here, so that no stride of an empty array can overflow either. A
     * negative length counts as a huge one. */
    uint64_t bytes = dtype_size(type->dtype);
    bool is_empty = false;
    for (size_t axis = 0; axis < rank; axis++) {
        int64_t length = shape[axis];
        if (!length) {
            is_empty = true;
        } else if (__builtin_mul_overflow(bytes, (uint64_t)length, &bytes) ||
                   bytes > MAX_ARRAY_BYTES) {
            array_type_refuse(dtype, rank, shape, axis, error);
            return false;
        }
        type->shape[axis] = length;
    }
    *size = is_empty ? 0 : bytes;
    return true;
}
