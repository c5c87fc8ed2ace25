/* The names of the dtypes. */
#include "proto/dtype.h"

#include <string.h>

static const char *const spellings[DTYPE_END][2] = {
    [GPUOPS_BOOL] = {"bool", "bool_"},    [GPUOPS_I8] = {"i8", "int8"},
    [GPUOPS_I16] = {"i16", "int16"},      [GPUOPS_I32] = {"i32", "int32"},
    [GPUOPS_I64] = {"i64", "int64"},      [GPUOPS_U8] = {"u8", "uint8"},
    [GPUOPS_U16] = {"u16", "uint16"},     [GPUOPS_U32] = {"u32", "uint32"},
    [GPUOPS_U64] = {"u64", "uint64"},     [GPUOPS_F16] = {"f16", "float16"},
    [GPUOPS_BF16] = {"bf16", "bfloat16"}, [GPUOPS_F32] = {"f32", "float32"},
    [GPUOPS_F64] = {"f64", "float64"},
};

const char *dtype_name(gpuops_dtype dtype) {
    return dtype_is_valid(dtype) ? spellings[dtype][0] : "unknown";
}

gpuops_dtype dtype_parse(const char *text, size_t length) {
    for (int dtype = GPUOPS_BOOL; dtype < DTYPE_END; dtype++)
        for (size_t i = 0; i < 2; i++)
            if (strlen(spellings[dtype][i]) == length && !memcmp(spellings[dtype][i], text, length))
                return (gpuops_dtype)dtype;
    return 0;
}
