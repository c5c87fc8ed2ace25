/* The C++ types of the float dtypes, and the types that they are computed in. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "kernels/cuda/runtime/device.h"

template <typename T> using Widened = std::conditional_t<sizeof(T) == 2, float, T>;

/* Calls `use` with a zero of the dtype's type. */
template <typename Use> void with_float(gpuops_dtype dtype, Use use) {
    switch (dtype) {
    case GPUOPS_F16:
        return use(__half{});
    case GPUOPS_BF16:
        return use(__nv_bfloat16{});
    case GPUOPS_F32:
        return use(float{});
    default:
        return use(double{});
    }
}
