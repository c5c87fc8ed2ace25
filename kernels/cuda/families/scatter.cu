/* Scatter: overwrites rows of a table by index. */
#include "kernels/cuda/families/rows.cuh"

template <typename Word>
static __global__ void __launch_bounds__(MOVE_THREADS)
    scatter_words(uint64_t first_block, const Word *source, const volatile uint64_t *indices,
                  Word *table, uint64_t length, uint64_t row_words, uint64_t total_words) {
    uint64_t first = (first_block + blockIdx.x) * MOVE_TILE + threadIdx.x;
    Word words[MOVE_WORDS_EACH];
    uint64_t index[MOVE_WORDS_EACH], column[MOVE_WORDS_EACH];
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++) {
        uint64_t place = min(first + i * MOVE_THREADS, total_words - 1);
        words[i] = source[place];
        index[i] = indices[place / row_words];
        column[i] = place % row_words;
    }
#pragma unroll
    for (int i = 0; i < MOVE_WORDS_EACH; i++)
        if (first + i * MOVE_THREADS < total_words && index[i] < length)
            table[index[i] * row_words + column[i]] = words[i];
}

static void scatter(const step &whole, Phases &phases) {
    const scatter_step &step = whole.scatter;
    uint64_t bytes = step.count * step.row_bytes;
    uint64_t ns = random_rows_ns(phases, step.table, step.count, step.row_bytes) +
                  phases.elements_ns(step.indices, step.count) +
                  operand_ns(&phases.cuda, &step.source, bytes);
    with_row_word(step.source, step.table, step.row_bytes, [&](auto zero) {
        using Word = decltype(zero);
        uint64_t words = bytes / sizeof(Word);
        phases.kernel(scatter_words<Word>, divide_up(words, MOVE_TILE), MOVE_THREADS, ns,
                      phases.pointer<Word>(step.source), phases.pointer<uint64_t>(step.indices),
                      phases.pointer<Word>(step.table), step.length, step.row_bytes / sizeof(Word),
                      words);
    });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)scatter_words<uint8_t>, failure);
}

const family scatter_family = phased_family<scatter>(warm_up);
