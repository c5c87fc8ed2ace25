/* What each dtype is called, how large it is, and what sort of number it holds. */
#pragma once

#include <gpuops.h>

enum {
    DTYPE_END = GPUOPS_F64 + 1
};

static inline bool dtype_is_valid(int64_t number) {
    return number >= GPUOPS_BOOL && number < DTYPE_END;
}

static inline bool dtype_is_signed(gpuops_dtype dtype) {
    return dtype >= GPUOPS_I8 && dtype <= GPUOPS_I64;
}

static inline bool dtype_is_unsigned(gpuops_dtype dtype) {
    return dtype >= GPUOPS_U8 && dtype <= GPUOPS_U64;
}

static inline bool dtype_is_integer(gpuops_dtype dtype) {
    return dtype_is_signed(dtype) || dtype_is_unsigned(dtype);
}

static inline bool dtype_is_float(gpuops_dtype dtype) {
    return dtype >= GPUOPS_F16;
}

static inline size_t dtype_size(gpuops_dtype dtype) {
    static const uint8_t sizes[DTYPE_END] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

const char *dtype_name(gpuops_dtype dtype);
/* Takes "f32" and NumPy's "float32". Returns 0 for any other text. */
gpuops_dtype dtype_parse(const char *text, size_t length);
