/* Loops over a block of values. A block is a plain array of its dtype's class (see formula.h):
 * int64_t, uint64_t, float or double. Blocks that one call is given do not overlap. */
#pragma once

#include "kernels/scalar.h"
#include "proto/dtype.h"

enum {
    BLOCK_LENGTH = 512
};

static inline size_t block_value_size(gpuops_dtype dtype) {
    return class_of(dtype) == CLASS_F32 ? 4 : 8;
}

/* `stride` counts elements. */
void block_load(gpuops_dtype dtype, void *block, const void *array, int64_t stride, int64_t count);
void block_store(gpuops_dtype dtype, void *array, int64_t stride, const void *block, int64_t count);
void block_fill(gpuops_dtype dtype, void *block, union scalar value, int64_t count);
void block_cast(gpuops_dtype dtype, void *block, gpuops_dtype from_dtype, const void *from,
                int64_t count);
void block_select(gpuops_dtype dtype, void *block, const int64_t *condition, const void *if_true,
                  const void *if_false, int64_t count);
/* A row of the operation table, as `apply` does it. */
void block_apply(int opcode, gpuops_dtype dtype, void *block, const void *a, const void *b,
                 int64_t count);

/* Between contiguous elements of a float dtype and doubles, for any count. */
void doubles_load(gpuops_dtype dtype, double *doubles, const void *array, int64_t count);
void doubles_store(gpuops_dtype dtype, void *array, const double *doubles, int64_t count);
