/* Checking and printing shapes. */
#include "proto/shape.h"

#include "proto/measure.h"

#include <inttypes.h>
#include <stdio.h>

void array_type_refuse(int64_t dtype, size_t rank, const int64_t *shape, size_t axis,
                       struct error *error) {
    if (!dtype_is_valid(dtype))
        error_format(error, GPUOPS_INVALID, "unknown dtype number %" PRId64, dtype);
    else if (rank > GPUOPS_MAX_RANK)
        error_format(error, GPUOPS_LIMIT, "an array has at most %d axes, not %zu", GPUOPS_MAX_RANK,
                     rank);
    else if (shape[axis] < 0)
        error_format(error, GPUOPS_INVALID, "shape %s has a negative length",
                     shape_text(rank, shape).text);
    else
        error_format(error, GPUOPS_LIMIT, "shape %s of %s is too large: the limit is %s",
                     shape_text(rank, shape).text, dtype_name((gpuops_dtype)dtype),
                     size_text(MAX_ARRAY_BYTES).text);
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
