/* What each dtype is called, how large it is, and what kind of number it holds: see dtypes.def. */
#pragma once

#include "proto/dtypes.def"

#include <gpuops.h>

enum {
#define ROW(with, code, ...) DTYPE_ROW_##code,
    DTYPE_ROW_NONE,
    FOR_EACH_DTYPE(ROW, ) DTYPE_END
#undef ROW
};

struct dtype_traits {
    uint8_t size;
    char kind;
    uint8_t fraction_bits;
};

static inline bool dtype_is_valid(int64_t number) {
    return number > 0 && number < DTYPE_END;
}

/* All zero for 0, which stands for no dtype. */
static inline struct dtype_traits dtype_traits_of(gpuops_dtype dtype) {
#define ROW(with, code, number, class, type, decode, encode, kind, fraction_bits, ...) \
    {sizeof(type), kind, fraction_bits},
    static const struct dtype_traits traits[] = {{0, 0, 0}, FOR_EACH_DTYPE(ROW, )};
#undef ROW
    return traits[dtype];
}

static inline bool dtype_is_signed(gpuops_dtype dtype) {
    return dtype_is_valid(dtype) && dtype_traits_of(dtype).kind == 'i';
}

static inline bool dtype_is_unsigned(gpuops_dtype dtype) {
    return dtype_is_valid(dtype) && dtype_traits_of(dtype).kind == 'u';
}

static inline bool dtype_is_integer(gpuops_dtype dtype) {
    return dtype_is_signed(dtype) || dtype_is_unsigned(dtype);
}

static inline bool dtype_is_float(gpuops_dtype dtype) {
    return dtype_is_valid(dtype) && dtype_traits_of(dtype).kind == 'f';
}

static inline size_t dtype_size(gpuops_dtype dtype) {
    return dtype_traits_of(dtype).size;
}

/* Of a float dtype. Any greater magnitude is a NaN. */
static inline uint64_t dtype_infinity_bits(gpuops_dtype dtype) {
    struct dtype_traits traits = dtype_traits_of(dtype);
    uint64_t magnitude = UINT64_MAX >> (65 - 8 * traits.size) % 64;
    return magnitude >> traits.fraction_bits << traits.fraction_bits;
}

const char *dtype_name(gpuops_dtype dtype);
/* Takes "f32" and NumPy's "float32". Returns 0 for any other text. */
gpuops_dtype dtype_parse(const char *text, size_t length);
