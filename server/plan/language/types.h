/* NumPy 2's rules for dtypes: promotion, weak scalars, and what each operation computes in. */
#pragma once

#include "kernels/operations.h"
#include "server/plan/language/value.h"
#include "server/plan/language/workspace.h"

/* Also takes Python's and C's names, such as float and double. 0 for any other text. */
gpuops_dtype dtype_named(const char *name, size_t length);
gpuops_dtype dtype_required(struct workspace *space, const char *name, size_t length);
/* Likewise for a string, where 'i8' and 'u8' are refused: NumPy's count bytes, not bits. */
gpuops_dtype dtype_quoted(struct workspace *space, const char *text);

/* Either may be 0, for none. */
gpuops_dtype dtype_promote(gpuops_dtype a, gpuops_dtype b);
/* Of the dtypes whose bits are set, floats first: f16 holds i8 and u8, but not their i16. */
gpuops_dtype dtype_promote_set(uint32_t dtypes);
/* A weak scalar takes the other's dtype, unless it is of a higher kind (bool, integer, float). */
gpuops_dtype dtype_promote_weak(gpuops_dtype dtype, enum value_kind weak);
/* A float dtype itself, and f64 for any other. */
gpuops_dtype dtype_as_float(gpuops_dtype dtype);
gpuops_dtype dtype_smallest_float(gpuops_dtype dtype);
/* The dtype of its registers, which is also what sums accumulate in. */
gpuops_dtype dtype_class(gpuops_dtype dtype);
/* What a float function of several operations computes in. f16 and bf16 get a dtype that holds
 * their sums and squares; f32 and f64 are their own, as in NumPy. */
gpuops_dtype dtype_intermediate(gpuops_dtype real);
wide_int dtype_lowest(gpuops_dtype integer);
wide_int dtype_highest(gpuops_dtype integer);

/* A constant's bits. A float is truncated to an integer dtype. False if it is out of range. */
bool weak_to_bits(const struct value *weak, gpuops_dtype dtype, uint64_t *bits);
/* An operator on weak scalars, with Python's result or Python's refusal. */
struct value weak_operate(struct workspace *space, enum opcode opcode, struct value a,
                          struct value b);
