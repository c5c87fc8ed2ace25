/* The second pass of a reduction that was cut into parts. Both tiers use it. */
#include "kernels/cuda/formula/reduce.cuh"

#include "kernels/cuda/formula/formulas.h"
#include "kernels/cuda/runtime/overlap.cuh"

namespace {

constexpr int THREADS = 1024, IN_FLIGHT = 8;

/* A block is rows of `row` threads: a column for each result, and a row for each few parts. */
template <int DTYPE, bool HAS_POSITIONS>
__global__ void __launch_bounds__(THREADS) join(fold fold, results parts, uint64_t part_count,
                                                uint64_t kept, results output, uint32_t row) {
    __builtin_assume(HAS_POSITIONS == (fold >= FOLD_ARGMIN));
    const Folder folder = {fold, DTYPE};
    const uint32_t rows = THREADS / row, y = threadIdx.x / row;
    const uint64_t result = (uint64_t)blockIdx.x * row + threadIdx.x % row;
    const Partial identity = folder.identity();
    Partial total = identity;
    wait_for_last_kernel();
    for (uint64_t first = y; result < kept && first < part_count; first += IN_FLIGHT * rows) {
        Partial loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            uint64_t part = first + i * rows, index = part * kept + result;
            loaded[i] = identity;
            if (part < part_count)
                loaded[i] = {scalar_load(DTYPE, global<void>(parts.values), index),
                             HAS_POSITIONS ? global<int64_t>(parts.positions)[index] : 0};
        }
#pragma unroll
        for (Partial partial : loaded)
            total = folder.join(total, partial);
    }
    total = folder.join_threads<THREADS>(total, row, THREADS);
    if (y == 0 && result < kept)
        folder.write(output, result, total);
}

template <bool HAS_POSITIONS> auto join_for(int dtype) {
    return dtype == GPUOPS_I64   ? join<GPUOPS_I64, HAS_POSITIONS>
           : dtype == GPUOPS_U64 ? join<GPUOPS_U64, HAS_POSITIONS>
           : dtype == GPUOPS_F32 ? join<GPUOPS_F32, HAS_POSITIONS>
                                 : join<GPUOPS_F64, HAS_POSITIONS>;
}

} // namespace

bool parts_warm_up(cuda_backend *, error *error) {
    return load_kernels_beside((const void *)join<GPUOPS_F32, false>, error);
}

bool join_parts(const cuda_backend *cuda, fold fold, results parts, uint64_t part_count,
                uint64_t kept, results output, cudaStream_t stream, error *error) {
    uint32_t row = THREADS;
    while (row > 1 && THREADS / row * IN_FLIGHT < part_count)
        row /= 2;
    auto kernel = fold >= FOLD_ARGMIN ? join_for<true>(parts.dtype) : join_for<false>(parts.dtype);
    void *parameters[] = {&fold, &parts, &part_count, &kept, &output, &row};
    return launch_overlapping(cuda, {(unsigned)divide_up(kept, row), THREADS, 0, stream},
                              (const void *)kernel, parameters, error);
}
