/* One element in a register: loading, storing, casting, and every operation of the table.
 *
 * All three tiers compile this: as C11, with nvcc for the device, and with NVRTC, which needs only
 * the tables and formula.h. Every switch folds away for constant arguments. */
#pragma once

#include "kernels/formula.h"
#include "proto/dtypes.def"

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
#define ENUMERATOR(with, code, number, ...) GPUOPS_##code = (number),
enum {
    FOR_EACH_DTYPE(ENUMERATOR, )
};
#define SCALAR_INLINE static __device__ __forceinline__
#else
#include <gpuops.h>
#include <math.h>
#ifdef __CUDACC__
#define SCALAR_INLINE static __host__ __device__ __forceinline__
#elif defined(__OPTIMIZE__)
#define SCALAR_INLINE static inline __attribute__((always_inline))
#else
#define SCALAR_INLINE static inline
#endif
#endif

#ifdef __CUDA_ARCH__
SCALAR_INLINE float f16_to_float(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

SCALAR_INLINE uint16_t f16_from_float(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

SCALAR_INLINE float bf16_to_float(uint16_t half) {
    return __uint_as_float((uint32_t)half << 16);
}

SCALAR_INLINE uint16_t bf16_from_float(float value) {
#if __CUDA_ARCH__ >= 800
    uint16_t half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
#else
    uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

SCALAR_INLINE float float_rounded_to_odd(double value) {
    float truncated = __double2float_rz(value);
    return __uint_as_float(__float_as_uint(truncated) | ((double)truncated != value));
}
#else
#include "proto/half.h"
#endif

/* Registers */

enum scalar_class {
    CLASS_I64,
    CLASS_U64,
    CLASS_F32,
    CLASS_F64,
};

/* `u` is also the register's bits, of which an f32 leaves the high half zero. */
union scalar {
    uint64_t u;
    int64_t i;
    float f;
    double d;
};

/* As DTYPE_WIDENED. */
SCALAR_INLINE enum scalar_class class_of(int dtype) {
    return dtype <= GPUOPS_I64   ? CLASS_I64
           : dtype <= GPUOPS_U64 ? CLASS_U64
           : dtype <= GPUOPS_F32 ? CLASS_F32
                                 : CLASS_F64;
}

#define DEFINE_CONSTRUCTOR(name, type, member)    \
    SCALAR_INLINE union scalar name(type value) { \
        union scalar result = {0};                \
        result.member = value;                    \
        return result;                            \
    }
DEFINE_CONSTRUCTOR(scalar_i64, int64_t, i)
DEFINE_CONSTRUCTOR(scalar_u64, uint64_t, u)
DEFINE_CONSTRUCTOR(scalar_f32, float, f)
DEFINE_CONSTRUCTOR(scalar_f64, double, d)
#undef DEFINE_CONSTRUCTOR

/* For each class of dtypes.def, its constructor and its member. */
#define SCALAR_I64 scalar_i64
#define SCALAR_U64 scalar_u64
#define SCALAR_F32 scalar_f32
#define SCALAR_F64 scalar_f64
#define MEMBER_I64 i
#define MEMBER_U64 u
#define MEMBER_F32 f
#define MEMBER_F64 d

/* Rounds or wraps a value of the dtype's class to the dtype. */
SCALAR_INLINE union scalar scalar_round(int dtype, union scalar value) {
#define ROUND(with, code, number, class, type, decode, encode, ...) \
    case number:                                                    \
        if (GPUOPS_##code == GPUOPS_##class)                        \
            break;                                                  \
        return SCALAR_##class(decode((type)encode(value.MEMBER_##class)));
    switch (dtype) { FOR_EACH_DTYPE(ROUND, ) }
#undef ROUND
    return value;
}

/* Element number `index` of `array`. */
SCALAR_INLINE union scalar scalar_load(int dtype, const void *array, int64_t index) {
#define LOAD(with, code, number, class, type, decode, ...) \
    case number:                                           \
        return SCALAR_##class(decode(((const type *)array)[index]));
    switch (dtype) { FOR_EACH_DTYPE(LOAD, ) }
#undef LOAD
    return scalar_u64(0);
}

/* `value` is of the dtype's class, and need not be rounded yet. */
SCALAR_INLINE void scalar_store(int dtype, void *array, int64_t index, union scalar value) {
#define STORE(with, code, number, class, type, decode, encode, ...)  \
    case number:                                                     \
        ((type *)array)[index] = (type)encode(value.MEMBER_##class); \
        break;
    switch (dtype) { FOR_EACH_DTYPE(STORE, ) }
#undef STORE
}

/* Casts */

/* Towards zero. NaN gives 0, and what 64 bits cannot hold gives the nearest value that they can. */
SCALAR_INLINE uint64_t integer_from_real(double value, bool is_unsigned) {
    const uint64_t top_bit = (uint64_t)1 << 63;
    const double limit = (double)top_bit;
    if (value >= limit)
        return !is_unsigned ? top_bit - 1 : value < 2 * limit ? (uint64_t)value : ~(uint64_t)0;
    return value > -limit ? (uint64_t)(int64_t)value : value < 0 ? top_bit : 0;
}

/* Exact, or with a sticky bit for what a double cannot hold: see float_rounded_to_odd. */
SCALAR_INLINE double double_rounded_to_odd(uint64_t magnitude) {
    const uint64_t low = 0x7ff;
    return (double)(magnitude >> 53 ? (magnitude | ((magnitude & low) + low)) & ~low : magnitude);
}

SCALAR_INLINE double scalar_to_double(enum scalar_class from, union scalar value) {
    return from == CLASS_I64   ? (double)value.i
           : from == CLASS_U64 ? (double)value.u
           : from == CLASS_F32 ? (double)value.f
                               : value.d;
}

/* For an f32 the nearest float; for f16 and bf16 one that still rounds to the nearest of those. */
SCALAR_INLINE float scalar_to_float(int dtype, enum scalar_class from, union scalar value) {
    if (from == CLASS_F32)
        return value.f;
    if (dtype == GPUOPS_F32)
        return from == CLASS_I64   ? (float)value.i
               : from == CLASS_U64 ? (float)value.u
                                   : (float)value.d;
    return float_rounded_to_odd(from == CLASS_F64 ? value.d
                                : from == CLASS_I64 && value.i < 0
                                    ? -double_rounded_to_odd(0 - value.u)
                                    : double_rounded_to_odd(value.u));
}

/* Rounds once. An integer that does not fit wraps, also one that came from a float. */
SCALAR_INLINE union scalar scalar_cast(int dtype, int from_dtype, union scalar value) {
    enum scalar_class from = class_of(from_dtype), to = class_of(dtype);
    if (to == CLASS_F64)
        return scalar_f64(scalar_to_double(from, value));
    if (to == CLASS_F32)
        return scalar_round(dtype, scalar_f32(scalar_to_float(dtype, from, value)));
    if (from == CLASS_I64 || from == CLASS_U64)
        return scalar_round(dtype, value);
    double real = scalar_to_double(from, value);
    if (dtype == GPUOPS_BOOL)
        return scalar_i64(real != 0);
    return scalar_round(dtype, scalar_u64(integer_from_real(real, to == CLASS_U64)));
}

/* Helpers that the table names. As in NumPy, an integer divided by zero gives zero. */

#define WRAP(a, operator, b) ((int64_t)((uint64_t)(a) operator(uint64_t)(b)))

SCALAR_INLINE int64_t signed_floor_divide(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return WRAP(a, *, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

SCALAR_INLINE int64_t signed_modulo(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

SCALAR_INLINE uint64_t unsigned_power(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1)
            result *= base;
    return result;
}

/* A negative exponent gives the true power, truncated. */
SCALAR_INLINE int64_t signed_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    return (int64_t)unsigned_power((uint64_t)base, (uint64_t)exponent);
}

/* Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
 * The low half of each number is its first word. */
SCALAR_INLINE uint64_t threefry(uint64_t key, uint64_t counter) {
    uint32_t first = (uint32_t)key, second = (uint32_t)(key >> 32);
    uint32_t third = first ^ second ^ 0x1bd11bda;
    uint32_t x = (uint32_t)counter + first, y = (uint32_t)(counter >> 32) + second;
#define MIX(bits) (x += y, y = (y << (bits) | y >> (32 - (bits))) ^ x)
    for (uint32_t group = 1; group <= 5; group++) {
        if (group % 2)
            MIX(13), MIX(15), MIX(26), MIX(6);
        else
            MIX(17), MIX(29), MIX(16), MIX(24);
        uint32_t used = first;
        first = second, second = third, third = used;
        x += first;
        y += second + group;
    }
#undef MIX
    return x | (uint64_t)y << 32;
}

/* exact_rest is fmod. The libraries' takes a turn for each bit between the two exponents, so data
 * could make a step a thousand times slower than its estimate. Here a turn takes nearly as many
 * bits as the type has, and is exact, since `rest` is a multiple of the divisor's last bit and
 * below 1.
 *
 * hypotenuse is hypot, of which CUDA's may round the largest number up to infinity.
 *
 * A modulo has the divisor's sign, and the quotient is the whole number that goes with it. */
#define DEFINE_REAL_HELPERS(type)                                                      \
    SCALAR_INLINE type REAL(exact_rest)(type a, type b) {                              \
        if (!isfinite(a) || b != b || b == 0)                                          \
            return (a * b) / (a * b);                                                  \
        if (REAL(fabs)(a) < REAL(fabs)(b))                                             \
            return a;                                                                  \
        const int most_bits = sizeof(type) == sizeof(float) ? 19 : 48;                 \
        int high, low;                                                                 \
        type rest = REAL(frexp)(REAL(fabs)(a), &high);                                 \
        type divisor = REAL(frexp)(REAL(fabs)(b), &low), inverse = 1 / divisor;        \
        do {                                                                           \
            int bits = high - low < most_bits ? high - low : most_bits;                \
            rest *= (type)((int64_t)1 << bits);                                        \
            rest = REAL(fma)(-REAL(rint)(rest * inverse), divisor, rest);              \
            high -= bits;                                                              \
        } while (high > low);                                                          \
        return REAL(copysign)(REAL(ldexp)(rest < 0 ? rest + divisor : rest, low), a);  \
    }                                                                                  \
    SCALAR_INLINE type REAL(hypotenuse)(type a, type b) {                              \
        const type negligible = (type)1 / (1 << 27);                                   \
        a = REAL(fabs)(a), b = REAL(fabs)(b);                                          \
        return b <= a * negligible ? a : a <= b * negligible ? b : REAL(hypot)(a, b);  \
    }                                                                                  \
    SCALAR_INLINE type REAL(modulo)(type a, type b) {                                  \
        type rest = REAL(exact_rest)(a, b);                                            \
        if (rest == 0)                                                                 \
            return REAL(copysign)((type)0, b);                                         \
        return (rest < 0) != (b < 0) ? rest + b : rest;                                \
    }                                                                                  \
    SCALAR_INLINE type REAL(floor_divide)(type a, type b) {                            \
        if (b == 0)                                                                    \
            return a / b;                                                              \
        type rest = REAL(exact_rest)(a, b);                                            \
        type quotient = (a - rest) / b - (type)(rest != 0 && (rest < 0) != (b < 0));   \
        if (quotient == 0)                                                             \
            return REAL(copysign)((type)0, a / b);                                     \
        type whole = REAL(floor)(quotient);                                            \
        return quotient - whole > (type)0.5 ? whole + 1 : whole;                       \
    }                                                                                  \
    SCALAR_INLINE type REAL(log_add_exp)(type a, type b) {                             \
        if (a != a || b != b) /* below, the NaN's sign would be up to the compiler */  \
            return a + b;                                                              \
        type distance = a == b ? 0 : REAL(fabs)(a - b); /* also of equal infinities */ \
        return (a > b ? a : b) + REAL(log1p)(REAL(exp)(-distance));                    \
    }

/* Operations in one class, not yet rounded. A predicate gives 0 or 1 of that class. */

#define NONE 0

/* CUDA compilers inline a whole switch, with all of its math functions, before they fold it, and
 * take many minutes over a kernel that does so often. So for them the opcode is a template's. */
#ifdef __CUDACC__
extern "C++" {
#define FOR_OPCODE template <int opcode> SCALAR_INLINE
#define OPCODE_PARAMETER
#define WITH_OPCODE(function, ...) function<opcode>(__VA_ARGS__)
#define ROW(code, result)              \
    if constexpr (opcode == OP_##code) \
        return result;                 \
    else
#else
#define FOR_OPCODE SCALAR_INLINE
#define OPCODE_PARAMETER int opcode,
#define WITH_OPCODE(function, ...) function(opcode, __VA_ARGS__)
#define ROW(code, result)    \
    if (opcode == OP_##code) \
        return result;
#endif

// clang-format off
FOR_OPCODE int64_t apply_i64(OPCODE_PARAMETER int64_t a, int64_t b) {
#define OPERATION(code, name, arity, typing, for_i64, for_u64, for_real) ROW(code, for_i64)
#include "kernels/operations.def"
#undef OPERATION
    return 0;
}

FOR_OPCODE uint64_t apply_u64(OPCODE_PARAMETER uint64_t a, uint64_t b) {
#define OPERATION(code, name, arity, typing, for_i64, for_u64, for_real) ROW(code, for_u64)
#include "kernels/operations.def"
#undef OPERATION
    return 0;
}

#define OPERATION(code, name, arity, typing, for_i64, for_u64, for_real) ROW(code, for_real)

#define REAL(function) function##f
DEFINE_REAL_HELPERS(float)
FOR_OPCODE float apply_f32(OPCODE_PARAMETER float a, float b) {
#include "kernels/operations.def"
    return 0;
}
#undef REAL

#ifndef __CUDACC__
/* glibc's is up to 2 ULP off, where CUDA's bound is 1. */
#define tanh(a) ((double)tanhl(a))
#endif
#define REAL(function) function
DEFINE_REAL_HELPERS(double)
FOR_OPCODE double apply_f64(OPCODE_PARAMETER double a, double b) {
#include "kernels/operations.def"
    return 0;
}
#undef REAL
#undef tanh
#undef OPERATION

// clang-format on

SCALAR_INLINE bool is_predicate(int opcode) {
#define OPERATION(code, name, arity, typing, ...) \
    || (TYPING_##typing == TYPING_PREDICATE && opcode == OP_##code)
    return false
#include "kernels/operations.def"
        ;
#undef OPERATION
}

/* One row of the table, rounded to `dtype`, or a bool from a predicate. A unary one ignores `b`. */
FOR_OPCODE union scalar apply(OPCODE_PARAMETER int dtype, union scalar a, union scalar b) {
    switch (class_of(dtype)) {
    case CLASS_I64:
        return scalar_round(dtype, scalar_i64(WITH_OPCODE(apply_i64, a.i, b.i)));
    case CLASS_U64:
        return scalar_round(dtype, scalar_u64(WITH_OPCODE(apply_u64, a.u, b.u)));
    case CLASS_F32: {
        float result = WITH_OPCODE(apply_f32, a.f, b.f);
        return is_predicate(opcode) ? scalar_i64(result != 0)
                                    : scalar_round(dtype, scalar_f32(result));
    }
    default: {
        double result = WITH_OPCODE(apply_f64, a.d, b.d);
        return is_predicate(opcode) ? scalar_i64(result != 0) : scalar_f64(result);
    }
    }
}

#ifdef __CUDACC__
}
#endif

#undef DEFINE_REAL_HELPERS
#undef FOR_OPCODE
#undef NONE
#undef OPCODE_PARAMETER
#undef ROW
#undef WITH_OPCODE
#undef WRAP
