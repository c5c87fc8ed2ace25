/* A bundle's bytes: a safetensors file, in which each tensor has been moved up to a boundary.
 * docs/formats.md gives the format. */
#pragma once

#include "proto/util.h"

enum {
    /* cuBLASLt's fastest kernels need it. */
    BUNDLE_ALIGNMENT = 256,
    MAX_BUNDLE_HEADER_BYTES = 4 << 20,
    MAX_BUNDLE_ARRAYS = 16384,
    MAX_BUNDLE_KEY_BYTES = 1024,
    MAX_FUNCTION_PARAMETERS = 63, /* the function itself is an argument too */
};

#define FUNCTION_FORMAT "1"
#define FUNCTION_FORMAT_KEY "gpuops.format"
#define FUNCTION_EXPRESSION_KEY "gpuops.expression"
#define FUNCTION_PARAMETERS_KEY "gpuops.parameters"
#define FUNCTION_RESULTS_KEY "gpuops.results"

/* The offset of the next tensor in the file's order. *end starts as the size of the header. */
static inline uint64_t bundle_place(uint64_t *end, uint64_t bytes) {
    if (!bytes)
        return 0;
    *end = round_up(*end, BUNDLE_ALIGNMENT) + bytes;
    return *end - bytes;
}
