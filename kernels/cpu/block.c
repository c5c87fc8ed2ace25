/* Loops over a block of values: scalar.h's functions with their switches hoisted out. */
#include "kernels/cpu/block.h"

#include "kernels/cpu/cpu.h"

#define EACH(statement)                 \
    for (int64_t i = 0; i < count; i++) \
    statement

/* Runs the statement with DTYPE a constant. */
#define DTYPE_CASE(constant, ...) \
    case constant: {              \
        enum {                    \
            DTYPE = constant      \
        };                        \
        __VA_ARGS__;              \
    } break;
#define ROW_CASE(statement, code, ...) DTYPE_CASE(GPUOPS_##code, statement)
#define WITH_DTYPE(dtype, statement) \
    switch (dtype) { FOR_EACH_DTYPE(ROW_CASE, statement) }

/* A block is an array of this dtype. */
SCALAR_INLINE int widest(int dtype) {
    return DTYPE_WIDENED(dtype);
}

SCALAR_INLINE union scalar get(int dtype, const void *block, int64_t index) {
    return scalar_load(widest(dtype), block, index);
}

SCALAR_INLINE void put(int dtype, void *block, int64_t index, union scalar value) {
    scalar_store(widest(dtype), block, index, value);
}

VECTORISED void block_fill(gpuops_dtype dtype, void *block, union scalar value, int64_t count) {
    if (class_of(dtype) == CLASS_F32)
        EACH(put(GPUOPS_F32, block, i, value));
    else if (class_of(dtype) == CLASS_F64)
        EACH(put(GPUOPS_F64, block, i, value));
    else
        EACH(put(GPUOPS_U64, block, i, value));
}

VECTORISED void block_load(gpuops_dtype dtype, void *restrict block, const void *restrict array,
                           int64_t stride, int64_t count) {
    if (stride == 0)
        block_fill(dtype, block, scalar_load(dtype, array, 0), count);
    else if (stride == 1)
        WITH_DTYPE(dtype, EACH(put(DTYPE, block, i, scalar_load(DTYPE, array, i))))
    else
        WITH_DTYPE(dtype, EACH(put(DTYPE, block, i, scalar_load(DTYPE, array, i * stride))))
}

VECTORISED void block_store(gpuops_dtype dtype, void *restrict array, int64_t stride,
                            const void *restrict block, int64_t count) {
    if (stride == 1)
        WITH_DTYPE(dtype, EACH(scalar_store(DTYPE, array, i, get(DTYPE, block, i))))
    else
        WITH_DTYPE(dtype, EACH(scalar_store(DTYPE, array, i * stride, get(DTYPE, block, i))))
}

VECTORISED void block_cast(gpuops_dtype dtype, void *restrict block, gpuops_dtype from_dtype,
                           const void *restrict from, int64_t count) {
#define CAST_FROM(source)                                                                        \
    case source:                                                                                 \
        WITH_DTYPE(dtype,                                                                        \
                   EACH(put(DTYPE, block, i, scalar_cast(DTYPE, source, get(source, from, i))))) \
        break;
    switch (widest(from_dtype)) {
        CAST_FROM(GPUOPS_I64)
        CAST_FROM(GPUOPS_U64)
        CAST_FROM(GPUOPS_F32)
        CAST_FROM(GPUOPS_F64)
    }
}

VECTORISED void block_select(gpuops_dtype dtype, void *restrict block, const int64_t *condition,
                             const void *if_true, const void *if_false, int64_t count) {
#define SELECT(type)                                                             \
    for (int64_t i = 0; i < count; i++) {                                        \
        type yes = ((const type *)if_true)[i], no = ((const type *)if_false)[i]; \
        ((type *)block)[i] = condition[i] ? yes : no;                            \
    }
    if (class_of(dtype) == CLASS_F32)
        SELECT(float)
    else if (class_of(dtype) == CLASS_F64)
        SELECT(double)
    else
        SELECT(uint64_t)
}

SCALAR_INLINE void apply_each(int opcode, int dtype, void *restrict block, const void *a,
                              const void *b, int64_t count) {
    EACH(put(is_predicate(opcode) ? GPUOPS_BOOL : dtype, block, i,
             apply(opcode, dtype, get(dtype, a, i), get(dtype, b, i))));
}

#define APPLY_CASE(opcode, dtype)                      \
    case (opcode)*DTYPE_END + (dtype):                 \
        apply_each(opcode, dtype, block, a, b, count); \
        break;

VECTORISED static void apply_widest(int opcode, int dtype, void *restrict block, const void *a,
                                    const void *b, int64_t count) {
    switch (opcode * DTYPE_END + dtype) {
#define OPERATION(code, ...)          \
    APPLY_CASE(OP_##code, GPUOPS_I64) \
    APPLY_CASE(OP_##code, GPUOPS_U64) \
    APPLY_CASE(OP_##code, GPUOPS_F32) \
    APPLY_CASE(OP_##code, GPUOPS_F64)
#include "kernels/operations.def"
#undef OPERATION
    }
}

VECTORISED static void round_each(gpuops_dtype dtype, void *block, int64_t count) {
    WITH_DTYPE(dtype, EACH(put(DTYPE, block, i, scalar_round(DTYPE, get(DTYPE, block, i)))))
}

void block_apply(int opcode, gpuops_dtype dtype, void *block, const void *a, const void *b,
                 int64_t count) {
    apply_widest(opcode, widest(dtype), block, a, b, count);
    if ((int)dtype != widest(dtype) && !is_predicate(opcode))
        round_each(dtype, block, count);
}

#define WITH_FLOAT_DTYPE(dtype, ...)         \
    switch ((int)(dtype)) {                  \
        DTYPE_CASE(GPUOPS_F16, __VA_ARGS__)  \
        DTYPE_CASE(GPUOPS_BF16, __VA_ARGS__) \
        DTYPE_CASE(GPUOPS_F32, __VA_ARGS__)  \
        DTYPE_CASE(GPUOPS_F64, __VA_ARGS__)  \
    }

VECTORISED void doubles_load(gpuops_dtype dtype, double *restrict doubles, const void *array,
                             int64_t count) {
    WITH_FLOAT_DTYPE(
        dtype, EACH(doubles[i] = scalar_to_double(class_of(DTYPE), scalar_load(DTYPE, array, i))));
}

VECTORISED void doubles_store(gpuops_dtype dtype, void *restrict array, const double *doubles,
                              int64_t count) {
    WITH_FLOAT_DTYPE(dtype,
                     EACH(scalar_store(DTYPE, array, i,
                                       scalar_cast(DTYPE, GPUOPS_F64, scalar_f64(doubles[i])))));
}
