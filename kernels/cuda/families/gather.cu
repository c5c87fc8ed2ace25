/* Gather: picks rows of a table by index. */
#include "kernels/cuda/families/rows.cuh"

template <typename Word>
static __global__ void __launch_bounds__(MOVE_THREADS)
    gather_words(uint64_t first_block, const Word *table, const volatile int64_t *indices,
                 Word *output, int64_t lowest, int64_t length, uint64_t count, uint64_t row_words,
                 uint64_t total_words, volatile step_report *report) {
    uint64_t first = (first_block + blockIdx.x) * MOVE_TILE + threadIdx.x;
    Word words[MOVE_WORDS_EACH] = {};
    int64_t index[MOVE_WORDS_EACH], start[MOVE_WORDS_EACH];
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++) {
        uint64_t place = min(first + i * MOVE_THREADS, total_words - 1);
        uint64_t row = place / row_words, outer = row / count;
        index[i] = indices[row - outer * count];
        start[i] = outer * length * row_words + (place - row * row_words);
    }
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
        phases.kernel(gather_words<Word>, divide_up(rows * row_words, MOVE_TILE), MOVE_THREADS, ns,
                      phases.pointer<Word>(step.table), phases.pointer<int64_t>(step.indices),
                      phases.pointer<Word>(step.output), lowest, step.length, step.count, row_words,
                      rows * row_words, phases.report());
    });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)gather_words<uint8_t>, failure);
}

const family gather_family = phased_family<gather>(warm_up);
