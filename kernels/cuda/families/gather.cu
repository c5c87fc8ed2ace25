/* Gather: picks rows of a table by index. */
#include "kernels/cuda/families/rows.cuh"
#include "kernels/cuda/formula/formulas.h"
#include "kernels/cuda/formula/packs.cuh"

/* Each is read exactly once, since the client may change it between the check and the use. */
static __device__ __forceinline__ void read_indices(int64_t (&places)[MOVE_WORDS_EACH],
                                                    const void *indices, gpuops_dtype dtype) {
    auto read_as = [&](auto zero) {
#pragma unroll
        for (int64_t &place : places)
            place = ((const volatile decltype(zero) *)indices)[place];
    };
    switch (dtype) {
    case GPUOPS_I8:
        return read_as(int8_t{});
    case GPUOPS_U8:
        return read_as(uint8_t{});
    case GPUOPS_I16:
        return read_as(int16_t{});
    case GPUOPS_U16:
        return read_as(uint16_t{});
    case GPUOPS_I32:
        return read_as(int32_t{});
    case GPUOPS_U32:
        return read_as(uint32_t{});
    default:
        return read_as(int64_t{});
    }
}

/* IS_FLAT is for a table of single words along its only axis, which needs no division. */
template <typename Word, bool IS_FLAT>
static __global__ void __launch_bounds__(MOVE_THREADS)
    gather_words(uint64_t first_block, const Word *table, const void *indices,
                 gpuops_dtype index_dtype, Word *output, int64_t lowest, int64_t length,
                 divisor count, divisor words_in_row, uint64_t total_words,
                 volatile step_report *report) {
    uint64_t first = (first_block + blockIdx.x) * MOVE_TILE + threadIdx.x;
    uint64_t row_words = IS_FLAT ? 1 : words_in_row.value;
    Word words[MOVE_WORDS_EACH] = {};
    int64_t index[MOVE_WORDS_EACH], start[MOVE_WORDS_EACH];
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++) {
        uint64_t place = min(first + i * MOVE_THREADS, total_words - 1);
        uint64_t row = IS_FLAT ? place : quotient(place, words_in_row);
        uint64_t outer = IS_FLAT ? 0 : quotient(row, count);
        index[i] = row - outer * count.value;
        start[i] = outer * length * row_words + (place - row * row_words);
    }
    read_indices(index, indices, index_dtype);
    int64_t wrong = 0; /* 0 is always in range */
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++) {
        if (index[i] < lowest || index[i] >= length)
            wrong = wrong ? wrong : index[i];
        else
            words[i] = table[start[i] + (index[i] < 0 ? index[i] + length : index[i]) * row_words];
    }
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++)
        if (first + i * MOVE_THREADS < total_words)
            output[first + i * MOVE_THREADS] = words[i];

    /* The report is across the bus, so only one thread of a block goes there. */
    __shared__ unsigned reporter;
    if (threadIdx.x == 0)
        reporter = MOVE_THREADS;
    if (!__syncthreads_or(wrong != 0))
        return;
    if (wrong)
        atomicMin(&reporter, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == reporter && !report->length) {
        report->index = wrong;
        report->length = length;
    }
}

static void gather(const step &whole, Phases &phases) {
    const gather_step &step = whole.gather;
    uint64_t row_bytes = step.inner * dtype_size(step.table.dtype), rows = step.outer * step.count;
    uint64_t ns = random_rows_ns(phases, step.table, rows, row_bytes) +
                  phases.elements_ns(step.indices, rows) +
                  phases.elements_ns(step.output, rows * step.inner);
    int64_t lowest = step.refuses_negative ? 0 : -step.length;
    with_row_word(step.table, step.output, row_bytes, [&](auto zero) {
        using Word = decltype(zero);
        uint64_t row_words = row_bytes / sizeof(Word);
        bool is_flat = row_words == 1 && step.outer == 1;
        phases.kernel(is_flat ? gather_words<Word, true> : gather_words<Word, false>,
                      divide_up(rows * row_words, MOVE_TILE), MOVE_THREADS, ns,
                      phases.pointer<Word>(step.table), phases.pointer<char>(step.indices),
                      step.indices.dtype, phases.pointer<Word>(step.output), lowest, step.length,
                      make_divisor(step.count), make_divisor(row_words), rows * row_words,
                      phases.report());
    });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)gather_words<uint8_t, true>, failure);
}

const family gather_family = phased_family<gather>(warm_up);
