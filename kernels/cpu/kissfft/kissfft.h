/* The module gpuops-kissfft.so: KISS FFT's forward transform of complex doubles. Distributions
 * build its C library for floats alone, so the module is made from its C++ template. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A plan serves one thread at a time, and holds 16 bytes for each of its length. A transform takes
 * time in proportion to the sum of the length's prime factors, times the length. */
struct kissfft_ops {
    /* Null or false means that memory ran out. */
    void *(*make_plan)(size_t length);
    bool (*transform)(const void *plan, const void *input, void *output);
    void (*free_plan)(void *plan);
};
