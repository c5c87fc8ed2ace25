/* The score of one row in f64, which alone decides an answer. */
#pragma once

#include "kernels/cuda/search/search.cuh"

/* The adjacent lanes that score a row: a power of two, and a warp unless the row is narrow. */
__device__ inline uint32_t lanes_for_a_row(const rows_layout &rows) {
    return rows.width >= 32 ? 32 : 1U << (32 - __clz((int)rows.width - 1));
}

/* A whole warp calls this. Each lane sums its own columns, whatever the row's alignment. */
__device__ inline float exact_merit(const rows_layout &rows, uint32_t number, const double *query,
                                    int metric, double query_square) {
    constexpr int IN_FLIGHT = 12;
    const char *row = rows.at(number);
    uint32_t lanes = lanes_for_a_row(rows);
    double sum = 0, square = 0;
#pragma unroll 1
    for (int64_t first = threadIdx.x & (lanes - 1); first < rows.width; first += IN_FLIGHT * 32) {
        int left = min(rows.width - first, (int64_t)IN_FLIGHT * 32);
        auto each = [](auto action) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                action(i);
        };
        uint32_t bits[IN_FLIGHT];
        double wanted[IN_FLIGHT], elements[IN_FLIGHT];
        each([&](int i) { wanted[i] = i * 32 < left ? __ldca(query + first + i * 32) : 0; });
        auto load = [&](auto *words) {
            each([&](int i) { bits[i] = i * 32 < left ? __ldg(words + first + i * 32) : 0; });
        };
        if (rows.has_bytes()) {
            load((const uint8_t *)row);
            each([&](int i) {
                elements[i] = rows.format == GPUOPS_I8 ? (int)(int8_t)bits[i] : (int)bits[i];
            });
        } else {
            rows.format == GPUOPS_F32 ? load((const uint32_t *)row) : load((const uint16_t *)row);
            each([&](int i) {
                elements[i] =
                    rows.format == GPUOPS_F16
                        ? f16_to_float(bits[i])
                        : __uint_as_float(bits[i] << (rows.format == GPUOPS_BF16 ? 16 : 0));
            });
        }
        if (metric == GPUOPS_HAMMING)
            each([&](int i) { sum += __popc(bits[i] ^ (uint32_t)wanted[i]); });
        else if (metric == GPUOPS_L2)
            each([&](int i) { sum = fma(elements[i] - wanted[i], elements[i] - wanted[i], sum); });
        else
            each([&](int i) { sum = fma(elements[i], wanted[i], sum); });
        if (metric == GPUOPS_COSINE)
            each([&](int i) { square = fma(elements[i], elements[i], square); });
    }
    for (uint32_t distance = lanes / 2; distance; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        square += __shfl_xor_sync(ALL_LANES, square, distance);
    }
    return search_merit(metric, sum, square, query_square);
}
