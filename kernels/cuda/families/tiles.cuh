/* What kernels that work a tile at a time share: wide accesses, and sums across a block. */
#pragma once

#include <stdint.h>

constexpr unsigned WARP_LANES = 32, ALL_LANES = ~0u;

/* Neighbouring elements that move in one access. */
template <typename T, int N = 16 / sizeof(T)> struct alignas(N * sizeof(T)) Pack {
    static constexpr int SIZE = N;
    T at[N];

    /* Of any alignment. Only the first `available` exist, which may be none or less. */
    __device__ static Pack load(const T *from, int available, T padding) {
        if (available >= N && (uintptr_t)from % sizeof(Pack) == 0)
            return *(const Pack *)from;
        Pack pack;
#pragma unroll
        for (int i = 0; i < N; i++)
            pack.at[i] = i < available ? from[i] : padding;
        return pack;
    }

    __device__ void store(T *to, int available) const {
        if (available >= N && (uintptr_t)to % sizeof(Pack) == 0) {
            /* As an intrinsic, or the compiler merges it with the narrow stores below. */
            __stwb((uint4 *)to, *(const uint4 *)this);
            return;
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            if (i < available)
                to[i] = at[i];
    }
};

/* Packs that are `stride` elements apart, a multiple of their size. The usual case has no branch
 * between the loads, so that all are in flight together. */
template <typename T, int N, int COUNT>
__device__ void load_packs(Pack<T, N> (&packs)[COUNT], const T *from, int stride, int available,
                           T padding) {
    if (available >= (COUNT - 1) * stride + N && (uintptr_t)from % sizeof packs[0] == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            packs[i] = *(const Pack<T, N> *)(from + i * stride);
        return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        packs[i] = Pack<T, N>::load(from + i * stride, available - i * stride, padding);
}

/* How many of `total` elements lie in the tile of `size` that starts at `first`. */
__device__ inline int tile_fill(uint64_t total, uint64_t first, int size) {
    return first < total ? (int)min(total - first, (uint64_t)size) : 0;
}

__device__ inline uint64_t thread_number(uint64_t first_block) {
    return (first_block + blockIdx.x) * blockDim.x + threadIdx.x;
}

/* The sum up to and including this lane, in groups of `width` lanes. */
template <typename T> __device__ T warp_running_sum(T value, unsigned width = WARP_LANES) {
#pragma unroll
    for (unsigned distance = 1; distance < width; distance *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, distance, width);
        if ((threadIdx.x & (width - 1)) >= distance)
            value += below;
    }
    return value;
}

/* The sum of the integers of all lower threads. `warp_sums` is shared, with one for each warp. */
template <typename T> __device__ T block_sum_below(T value, T *warp_sums) {
    unsigned warp = threadIdx.x / WARP_LANES, lane = threadIdx.x % WARP_LANES;
    T sum = warp_running_sum(value);
    if (lane == WARP_LANES - 1)
        warp_sums[warp] = sum;
    __syncthreads();
    T earlier = warp_running_sum(lane < warp ? warp_sums[lane] : T(0));
    return __shfl_sync(ALL_LANES, earlier, WARP_LANES - 1) + sum - value;
}

/* Numbers the blocks as they start, so that one that waits for a lower number cannot wait for
 * ever. `counter` starts at zero, and `shared` is the block's. */
__device__ inline uint64_t take_ticket(unsigned long long *counter, uint64_t *shared) {
    if (threadIdx.x == 0)
        *shared = atomicAdd(counter, 1ULL);
    __syncthreads();
    return *shared;
}
