/* What a sample of the rows says: whether they lie far from the origin, and whether one row recurs.
 * Every query of a pass looks at the same sample, and so comes to the same answers. */
#pragma once

#include "kernels/cuda/search/search.cuh"

constexpr int JOIN_THREADS = 256;

template <typename T, typename Combine> __device__ T over_block(T value, Combine combine) {
    __shared__ T of_warp[JOIN_THREADS / 32];
    for (int distance = 16; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    __syncthreads();
    of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < JOIN_THREADS / 32; warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

template <typename T> __device__ T sum_over_block(T value) {
    return over_block(value, [](T a, T b) { return a + b; });
}

/* Few rows are soon scored anyway, very wide ones take long to sample, and bits have exact bounds.
 */
__device__ inline bool is_worth_sampling(const rows_layout &rows) {
    return rows.common >= 1 << 15 && rows.width <= 1 << 13 && rows.format != PACKED_BITS;
}

/* One from each of `count` equal parts, and not in step with any period in the data. */
__device__ inline uint32_t sampled_row(const rows_layout &rows, uint32_t i, uint32_t count) {
    uint32_t part = rows.common / count;
    return i * part + __umulhi((i + 1) * 0x9e3779b9U, part);
}

struct moments {
    float mean, variance;
};

/* Of float rows. */
__device__ inline moments sample_column(const rows_layout &rows, int64_t column) {
    constexpr int COUNT = 16;
    float values[COUNT], mean = 0, variance = 0;
    auto load = [&](int dtype) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = scalar_load(dtype, rows.at(sampled_row(rows, i, COUNT)), column).f;
    };
    rows.format == GPUOPS_F16    ? load(GPUOPS_F16)
    : rows.format == GPUOPS_BF16 ? load(GPUOPS_BF16)
                                 : load(GPUOPS_F32);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        mean += values[i] / COUNT;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        variance += (values[i] - mean) * (values[i] - mean) / COUNT;
    return {mean, variance};
}

/* Whether float rows' mean is more than twice their spread, and well within the range of f32. */
__device__ inline bool are_far_from_origin(const rows_layout &rows) {
    float square = 0, variance = 0;
#pragma unroll 1
    for (int64_t column = threadIdx.x; column < rows.width; column += JOIN_THREADS) {
        moments sample = sample_column(rows, column);
        square += sample.mean * sample.mean;
        variance += sample.variance;
    }
    square = sum_over_block(square);
    return square > 4 * sum_over_block(variance) && square > 0x1p-40F && square < 0x1p80F;
}

/* Of some bytes at the row's start and middle. Never 0. */
__device__ inline uint32_t fingerprint(const rows_layout &rows, uint32_t number) {
    const char *row = rows.at(number);
    uint32_t hash = 0;
    auto add = [&](uint32_t word) { hash = (hash ^ hash >> 15 ^ word) * 0x9e3779b9U; };
    if (rows.alignment() % 16 == 0) {
        uint4 a = *(const uint4 *)row, b = ((const uint4 *)row)[rows.row_bytes / 32];
        add(a.x), add(a.y), add(a.z), add(a.w), add(b.x), add(b.y), add(b.z), add(b.w);
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++)
            add((uint8_t)row[rows.row_bytes * i / 8]);
    }
    return hash | 1;
}

/* The row that seems to recur most in the sample, or NO_ROW. Only the speed depends on it. */
__device__ inline uint32_t find_repeated_row(const rows_layout &rows) {
    constexpr uint32_t EACH = 4, COUNT = EACH * JOIN_THREADS, SLOTS = 2 * COUNT, LEAST_REPEATS = 4;
    __shared__ uint32_t prints[SLOTS], repeats[SLOTS];
    uint32_t own[EACH], slots[EACH], best = 0;
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        own[i] = fingerprint(rows, sampled_row(rows, i * JOIN_THREADS + threadIdx.x, COUNT));
    for (uint32_t slot = threadIdx.x; slot < SLOTS; slot += JOIN_THREADS)
        prints[slot] = repeats[slot] = 0;
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++) {
        slots[i] = __umulhi(own[i], SLOTS);
        for (uint32_t held; (held = atomicCAS(&prints[slots[i]], 0, own[i])) && held != own[i];)
            slots[i] = (slots[i] + 1) % SLOTS;
        atomicAdd(&repeats[slots[i]], 1);
    }
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        best = max(best, repeats[slots[i]] * COUNT + i * JOIN_THREADS + threadIdx.x);
    best = over_block(best, [](uint32_t a, uint32_t b) { return max(a, b); });
    return best / COUNT < LEAST_REPEATS ? NO_ROW : sampled_row(rows, best % COUNT, COUNT);
}
