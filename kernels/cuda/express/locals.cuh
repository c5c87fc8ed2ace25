/* How stages reach their operands, which may be in shared, device or host memory. */
#pragma once

#include "kernels/cuda/express/packet.h"
#include "kernels/cuda/formula/interpreter.cuh"

struct Locals {
    uint64_t base;

    DEVICE uint64_t resolve(uint64_t address) const {
        return address < LOCAL_LIMIT ? base + address : address;
    }
};

/* The interpreter's registers. The first is a stage's to use between formulas. */
DEVICE uint4 *shared_memory() {
    extern __shared__ uint4 registers[];
    return registers;
}

/* The type that a dtype is computed in. Integers wrap. */
template <int DTYPE>
using Wide = std::conditional_t<widened(DTYPE) == GPUOPS_F32, float,
                                std::conditional_t<DTYPE == GPUOPS_F64, double, uint64_t>>;

DEVICE scalar to_scalar(float value) {
    return scalar_f32(value);
}

DEVICE scalar to_scalar(double value) {
    return scalar_f64(value);
}

DEVICE scalar to_scalar(uint64_t value) {
    return scalar_u64(value);
}

template <int DTYPE> DEVICE Wide<DTYPE> from_scalar(scalar value) {
    if constexpr (widened(DTYPE) == GPUOPS_F32)
        return value.f;
    else if constexpr (DTYPE == GPUOPS_F64)
        return value.d;
    else
        return value.u;
}

/* COUNT elements from `index` on, or zeroes unless they exist. */
template <int DTYPE, int COUNT = 1>
DEVICE Pack load_elements(uint64_t address, int64_t index, bool exist = true) {
    Pack pack = {};
    if (exist)
        load_bytes<COUNT * size_of(DTYPE), true>(pack, 0, address + index * size_of(DTYPE));
    return pack;
}

template <int DTYPE> DEVICE Wide<DTYPE> element_of(const Pack &pack, int element = 0) {
    return from_scalar<DTYPE>(pack.get<DTYPE>(element));
}

template <int DTYPE> DEVICE void store_element(uint64_t address, int64_t index, Wide<DTYPE> value) {
    scalar_store(DTYPE, global<void>(address), index, to_scalar(value));
}
