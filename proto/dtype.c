/* The names of the dtypes. */
#include "proto/dtype.h"

#include <string.h>

#define CHECK(with, code, number, class, ...)                                                    \
    _Static_assert(GPUOPS_##code == (number) && DTYPE_ROW_##code == (number), "as in gpuops.h"); \
    _Static_assert(DTYPE_WIDENED(number) == GPUOPS_##class, "DTYPE_WIDENED must know it");
FOR_EACH_DTYPE(CHECK, )

#define NAMES(with, code, number, class, type, decode, encode, kind, fraction_bits, ...) \
    [number] = {__VA_ARGS__},
static const char *const spellings[DTYPE_END][2] = {FOR_EACH_DTYPE(NAMES, )};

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
