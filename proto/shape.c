/* Checking and printing shapes. */
#include "proto/shape.h"

#include "proto/limits.h"
#include "proto/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static __attribute__((cold)) void refuse_length(gpuops_dtype dtype, size_t rank, const int64_t *shape,
                                                int64_t length, struct error *error) {
    if (length < 0)
        error_format(error, GPUOPS_INVALID, "shape %s has a negative length",
                     shape_text(rank, shape).text);
    else
        error_format(error, GPUOPS_LIMIT, "shape %s of %s is too large: the limit is %s",
                     shape_text(rank, shape).text, dtype_name(dtype),
                     size_text(MAX_ARRAY_BYTES).text);
}

INLINE bool array_type_measure(struct array_type *type, int64_t dtype, size_t rank,
                               const int64_t *shape, uint64_t *size, struct error *error) {
    if (!dtype_is_valid(dtype))
        return fail(error, GPUOPS_INVALID, "unknown dtype number %" PRId64, dtype);
    if (rank > GPUOPS_MAX_RANK)
        return fail(error, GPUOPS_LIMIT, "an array has at most %d axes, not %zu", GPUOPS_MAX_RANK,
                    rank);
    ZERO(&type->shape);
    type->dtype = (gpuops_dtype)dtype;
    type->rank = (uint32_t)rank;
    /* Empty axes count as 1 here, so that no stride of an empty array can overflow either. */
    uint64_t bytes = dtype_size(type->dtype);
    bool is_empty = false;
    for (size_t axis = 0; axis < rank; axis++) {
        int64_t length = shape[axis];
        if (!length) {
            is_empty = true;
        } else if (__builtin_mul_overflow(bytes, (uint64_t)length, &bytes) ||
                   bytes > MAX_ARRAY_BYTES) { /* as for any negative length */
            refuse_length(type->dtype, rank, shape, length, error);
            return false;
        }
        type->shape[axis] = length;
    }
    *size = is_empty ? 0 : bytes;
    return true;
}

bool array_type_init(struct array_type *type, int64_t dtype, size_t rank, const int64_t *shape,
                     struct error *error) {
    uint64_t size;
    return array_type_measure(type, dtype, rank, shape, &size, error);
}

struct shape_text shape_text(size_t rank, const int64_t *shape) {
    struct shape_text result = {"("};
    size_t used = 1;
    for (size_t axis = 0; axis < rank && axis < GPUOPS_MAX_RANK; axis++)
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64,
                                 axis ? ", " : "", shape[axis]);
    snprintf(result.text + used, sizeof result.text - used, rank == 1 ? ",)" : ")");
    return result;
}
