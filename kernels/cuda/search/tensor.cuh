/* The instructions under the search's pass: copies to shared memory, and tensor core products. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "kernels/cuda/search/search.cuh"

/* The tensor cores take this many lines, by 32 bytes, at a time. */
constexpr int SIDE = 16, STEPS = CHUNK_BYTES / 32;

/* Shared memory holds lines of CHUNK_BYTES, shuffled so that a column of 8 hits all the banks. */
__device__ inline uint32_t swizzled(uint32_t line, uint32_t byte) {
    return line * CHUNK_BYTES + (byte ^ line % 8 * 16);
}

/* `to` is a shared address. Without `present`, `from` is not touched. */
template <typename Word> __device__ void copy_or_zero(uint32_t to, const char *from, bool present) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Word) == 16)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(present ? 16 : 0));
    else if constexpr (sizeof(Word) == 4)
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                     "r"(present ? 4 : 0));
    else
#endif
        *(Word *)__cvta_shared_to_generic(to) = present ? __ldg((const Word *)from) : Word{};
}

__device__ inline void close_batch_of_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

/* Waits for all but this thread's latest batches, of which at most 2 may be left. */
__device__ inline void wait_for_copies([[maybe_unused]] int left) {
#if __CUDA_ARCH__ >= 800
    if (left >= 2)
        asm volatile("cp.async.wait_group 2;" ::: "memory");
    else if (left == 1)
        asm volatile("cp.async.wait_group 1;" ::: "memory");
    else
        asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

/* 16 lines by 32 bytes, spread over a warp. A left operand has its first 8 lines in words 0 and 2,
 * and a right one in words 0 and 1. */
struct fragment {
    uint32_t word[4];
};

__device__ inline fragment load_fragment(uint32_t address) {
    fragment loaded;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                   "=r"(loaded.word[3])
                 : "r"(address)
                 : "memory");
    return loaded;
}

/* `lines` is the shared address of the first line. */
__device__ inline fragment load_left(uint32_t lines, int step) {
    uint32_t lane = threadIdx.x % 32;
    return load_fragment(lines + swizzled(lane % 16, step * 32 + lane / 16 * 16));
}

__device__ inline fragment load_right(uint32_t lines, int step) {
    uint32_t lane = threadIdx.x % 32;
    return load_fragment(lines + swizzled(lane / 16 * 8 + lane % 8, step * 32 + lane / 8 % 2 * 16));
}

__device__ inline fragment as_left(const fragment &right) {
    return {right.word[0], right.word[2], right.word[1], right.word[3]};
}

/* Bytes are multiplied as i8, and bits by counting the ones that both have. */
template <int FORMAT> using Sum = std::conditional_t<FORMAT <= GPUOPS_U8, int, float>;

/* A word of elements less one of the center's. The center of u8 rows is 128, which leaves i8. */
template <int FORMAT> __device__ uint32_t subtract(uint32_t word, uint32_t center) {
    auto in = [&](auto a) {
        auto b = a;
        memcpy((void *)&a, &word, sizeof word);
        memcpy((void *)&b, &center, sizeof center);
        a = a - b;
        memcpy(&word, &a, sizeof word);
        return word;
    };
    if constexpr (FORMAT == GPUOPS_F16)
        return in(__half2{});
    else if constexpr (FORMAT == GPUOPS_BF16)
        return in(__nv_bfloat162{});
    else if constexpr (FORMAT == GPUOPS_F32)
        return in(float{});
    else
        return word ^ center;
}

/* Adds the products of two words' elements, without the tensor cores. */
template <int FORMAT> __device__ Sum<FORMAT> add_products(Sum<FORMAT> sum, uint32_t x, uint32_t y) {
    auto widen = [](uint16_t half) {
        return FORMAT == GPUOPS_F16 ? f16_to_float(half) : bf16_to_float(half);
    };
    if constexpr (FORMAT == PACKED_BITS)
        return sum + __popc(x & y);
    else if constexpr (FORMAT <= GPUOPS_U8)
        return __dp4a((int)x, (int)y, sum);
    else if constexpr (FORMAT == GPUOPS_F32)
        return fmaf(__uint_as_float(x), __uint_as_float(y), sum);
    else
        return fmaf(widen(x >> 16), widen(y >> 16), fmaf(widen(x), widen(y), sum));
}

#if __CUDA_ARCH__ >= 800
#define MMA(shape, types, sum)                                                                   \
    asm("mma.sync.aligned." shape ".row.col." types                                              \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                                 \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[2 * half]), \
          "r"(b.word[2 * half + 1]))

/* Adds the products of a's 16 lines with the first or second 8 of b's. */
template <int FORMAT>
__device__ void multiply(Sum<FORMAT> (&sums)[4], const fragment &a, const fragment &b, int half) {
    if constexpr (FORMAT == GPUOPS_F16)
        MMA("m16n8k16", "f32.f16.f16.f32", "+f");
    else if constexpr (FORMAT == GPUOPS_BF16)
        MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
    else if constexpr (FORMAT == GPUOPS_F32)
        MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
    else if constexpr (FORMAT == PACKED_BITS)
        MMA("m16n8k256", "s32.b1.b1.s32.and.popc", "+r");
    else
        MMA("m16n8k32", "s32.s8.s8.s32", "+r");
}
#else
/* Turing's tensor cores take only f16 in this layout. For the others, the same from shuffles. */
template <int FORMAT, typename Four = std::conditional_t<FORMAT <= GPUOPS_U8, int4, float4>>
__device__ __noinline__ Four emulate(Sum<FORMAT> first, Sum<FORMAT> second, Sum<FORMAT> third,
                                     Sum<FORMAT> fourth, uint32_t upper, uint32_t lower,
                                     uint32_t b) {
    auto add = add_products<FORMAT>;
    Four sums = {first, second, third, fourth};
    for (int i = 0; i < 4; i++) {
        uint32_t high = __shfl_sync(ALL_LANES, upper, i, 4),
                 low = __shfl_sync(ALL_LANES, lower, i, 4);
        uint32_t left = __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + i);
        uint32_t right = __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + 4 + i);
        sums = {add(sums.x, high, left), add(sums.y, high, right), add(sums.z, low, left),
                add(sums.w, low, right)};
    }
    return sums;
}

template <int FORMAT>
__device__ void multiply(Sum<FORMAT> (&sums)[4], const fragment &a, const fragment &b, int half) {
#pragma unroll
    for (int i = 0; i < 4; i += 2)
        if constexpr (FORMAT == GPUOPS_F16) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(a.word[i]), "r"(a.word[i + 1]), "r"(b.word[2 * half + i / 2]));
        } else {
            auto next = emulate<FORMAT>(sums[0], sums[1], sums[2], sums[3], a.word[i],
                                        a.word[i + 1], b.word[2 * half + i / 2]);
            sums[0] = next.x, sums[1] = next.y, sums[2] = next.z, sums[3] = next.w;
        }
}
#endif
