/* The stage for a small matrix product. Reading b is all of its time, so each thread keeps
 * PRODUCT_UNROLL loads in flight, each of WIDTH elements. */
#pragma once

#include "kernels/cuda/express/locals.cuh"

template <class T> DEVICE T multiply_add(T a, T b, T sum) {
    if constexpr (std::is_integral_v<T>)
        return a * b + sum;
    else
        return fma(a, b, sum);
}

/* Where an item's row of a and its first column of b start. */
template <int DTYPE> struct Item {
    uint64_t a, b;
    uint32_t row, column;

    DEVICE Item(const product_stage &stage, Locals locals, uint32_t number, uint32_t columns) {
        row = number / stage.items_in_row;
        column = (number - row * stage.items_in_row) * columns;
        const int64_t batch = row / stage.m, line = row - batch * stage.m;
        a = locals.resolve(stage.a.address) +
            (batch * stage.a.batch_stride + line * stage.a.line_stride) * size_of(DTYPE);
        b = locals.resolve(stage.b.address) +
            (batch * stage.b.batch_stride + (int64_t)column * stage.b.line_stride) * size_of(DTYPE);
    }
};

/* Neighbouring threads read neighbouring columns, and groups of them share out k. */
template <int DTYPE, int WIDTH>
DEVICE void multiply_across(const product_stage &stage, Locals locals) {
    constexpr int SIZE = size_of(DTYPE);
    static_assert(WIDTH * sizeof(Wide<DTYPE>) <= REGISTER_BYTES, "the sums fit one register");
    Wide<DTYPE> *shares = (Wide<DTYPE> *)shared_memory();
    const uint32_t lanes = stage.lanes, shift = __ffs(lanes) - 1, groups = EXPRESS_THREADS >> shift;
    const uint32_t group = threadIdx.x >> shift;
    const int64_t a_step = (int64_t)stage.a.k_stride * groups * SIZE;
    const int64_t b_step = (int64_t)stage.b.k_stride * groups * SIZE;
#pragma unroll 1
    for (uint32_t first = 0; first < stage.items; first += lanes) {
        const uint32_t number = first + (threadIdx.x & (lanes - 1));
        const Item<DTYPE> item(stage, locals, number, WIDTH);
        const uint32_t end = number < stage.items ? stage.k : 0;
        uint64_t a = item.a + (int64_t)group * stage.a.k_stride * SIZE;
        uint64_t b = item.b + (int64_t)group * stage.b.k_stride * SIZE;
        Wide<DTYPE> sums[WIDTH] = {};
#pragma unroll 1
        for (uint32_t k = group; k < end; k += PRODUCT_UNROLL * groups) {
            Pack of_a[PRODUCT_UNROLL], of_b[PRODUCT_UNROLL];
#pragma unroll
            for (int i = 0; i < PRODUCT_UNROLL; i++, b += b_step)
                of_b[i] = load_elements<DTYPE, WIDTH>(b, 0, k + i * groups < end);
#pragma unroll
            for (int i = 0; i < PRODUCT_UNROLL; i++, a += a_step)
                of_a[i] = load_elements<DTYPE>(a, 0, k + i * groups < end);
#pragma unroll
            for (int i = 0; i < PRODUCT_UNROLL; i++)
#pragma unroll
                for (int j = 0; j < WIDTH; j++)
                    sums[j] = multiply_add(element_of<DTYPE>(of_a[i]),
                                           element_of<DTYPE>(of_b[i], j), sums[j]);
        }
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            shares[threadIdx.x * WIDTH + j] = sums[j];
        __syncthreads();
#pragma unroll 1
        for (uint32_t at = threadIdx.x; at < min(lanes, stage.items - first) * WIDTH;
             at += EXPRESS_THREADS) {
            Wide<DTYPE> total = 0;
#pragma unroll 4
            for (uint32_t i = 0; i < groups; i++)
                total += shares[i * lanes * WIDTH + at];
            store_element<DTYPE>(locals.resolve(stage.head.output), first * WIDTH + at, total);
        }
        __syncthreads();
    }
}

/* Neighbouring threads read along k, in PRODUCT_UNROLL columns at once. */
template <int DTYPE, int WIDTH>
DEVICE void multiply_along(const product_stage &stage, Locals locals) {
    const uint32_t lanes = stage.lanes, lane = threadIdx.x & (lanes - 1), shift = __ffs(lanes) - 1;
    const int64_t b_step = (int64_t)stage.b.line_stride * size_of(DTYPE);
#pragma unroll 1
    for (uint32_t first = 0; first < stage.items; first += EXPRESS_THREADS >> shift) {
        const uint32_t number = first + (threadIdx.x >> shift);
        const Item<DTYPE> item(stage, locals, number, PRODUCT_UNROLL);
        const int columns = number < stage.items ? stage.n - item.column : 0;
        Wide<DTYPE> sums[PRODUCT_UNROLL] = {};
#pragma unroll 1
        for (uint32_t k = lane * WIDTH; columns && k < stage.k; k += lanes * WIDTH) {
            Pack of_a[WIDTH], of_b[PRODUCT_UNROLL];
            uint64_t b = item.b + k * size_of(DTYPE);
#pragma unroll
            for (int i = 0; i < PRODUCT_UNROLL; i++, b += b_step)
                of_b[i] = load_elements<DTYPE, WIDTH>(b, 0, i < columns);
#pragma unroll
            for (int j = 0; j < WIDTH; j++)
                of_a[j] = load_elements<DTYPE>(item.a, (int64_t)(k + j) * stage.a.k_stride);
#pragma unroll
            for (int i = 0; i < PRODUCT_UNROLL; i++)
#pragma unroll
                for (int j = 0; j < WIDTH; j++)
                    sums[i] = multiply_add(element_of<DTYPE>(of_a[j]),
                                           element_of<DTYPE>(of_b[i], j), sums[i]);
        }
#pragma unroll 1
        for (uint32_t distance = lanes / 2; distance; distance /= 2)
#pragma unroll
            for (Wide<DTYPE> &sum : sums)
                sum += __shfl_xor_sync(~0U, sum, distance);
#pragma unroll
        for (int i = 0; i < PRODUCT_UNROLL; i++)
            if (i < columns && (i & (lanes - 1)) == lane)
                store_element<DTYPE>(locals.resolve(stage.head.output),
                                     item.row * stage.n + item.column + i, sums[i]);
    }
}

template <int DTYPE, int WIDTH>
static __device__ __noinline__ void multiply(const product_stage *stage, Locals locals) {
    __builtin_assume(__isShared(stage));
    if (stage->along_k)
        multiply_along<DTYPE, WIDTH>(*stage, locals);
    else
        multiply_across<DTYPE, WIDTH>(*stage, locals);
}

DEVICE void run_product(const product_stage *stage, Locals locals) {
    with_constant<GPUOPS_F32, GPUOPS_F16, GPUOPS_BF16, GPUOPS_F64, GPUOPS_I64>(
        stage->head.dtype, [&](auto dtype) {
            if (stage->has_vectors)
                multiply<dtype.value, VECTOR_BYTES / size_of(dtype.value)>(stage, locals);
            else
                multiply<dtype.value, 1>(stage, locals);
        });
}
