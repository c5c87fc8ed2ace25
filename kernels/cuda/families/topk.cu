/* Topk in one pass over the input. A row is cut into chunks, and its best k elements must lie in
 * the k chunks whose own best are best. So only the chunks' best and those k chunks are sorted:
 * about sqrt(length * k) elements each, whatever the data. */
#include <cuda/std/bit>

#include "kernels/cuda/families/sort.cuh"
#include "kernels/cuda/families/tiles.cuh"

constexpr int THREADS = 256, PACKS = 4;
constexpr uint64_t MIN_CHUNK = 4, MAX_CHUNK = 1 << 14;
/* Up to here, more launches cost more than sorting everything. */
constexpr uint64_t SORTED_WHOLE = 1 << 13;

struct Chunks {
    uint64_t rows, length, k, per_row;
    unsigned size; /* a power of two */
};

/* `width` lanes read each chunk. */
template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    best_of_chunks(uint64_t first_block, const Word *input, Chunks chunks, unsigned width,
                   Ordering<Word> ordering, Word *bests) {
    constexpr int N = Pack<Word>::SIZE;
    uint64_t chunk = thread_number(first_block) >> (__ffs(width) - 1);
    uint64_t row = chunk / chunks.per_row, start = chunk % chunks.per_row * chunks.size;
    int fill = row < chunks.rows ? tile_fill(chunks.length, start, chunks.size) : 0;
    int mine = (threadIdx.x & (width - 1)) * N, stride = width * N;
    input += row * chunks.length + start;

    Word best = Ordering<Word>::ONES;
    for (int place = mine; place < fill; place += PACKS * stride) {
        Pack<Word> packs[PACKS];
        load_packs(packs, input + place, stride, fill - place, Word{});
#pragma unroll
        for (int i = 0; i < PACKS * N; i++) {
            Word key = ordering.key(packs[i / N].at[i % N]);
            if (i / N * stride + i % N < fill - place && key < best)
                best = key;
        }
    }
    for (unsigned distance = width / 2; distance; distance /= 2) {
        Word other = __shfl_xor_sync(ALL_LANES, best, distance);
        best = MIN(best, other);
    }
    if (mine == 0 && fill)
        bests[chunk] = best;
}

/* Which element of a row is at `place` among the row's chosen chunks. */
static __device__ uint64_t index_of(const Chunks &chunks, const int64_t *chosen, uint64_t row,
                                    uint64_t place) {
    return chosen[row * chunks.k + (place >> (__ffs(chunks.size) - 1))] * chunks.size +
           (place & (chunks.size - 1));
}

/* What pads a row's last chunk has the worst key and the last place, so it is never kept. */
template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    collect_candidates(uint64_t first_block, const Word *input, Chunks chunks,
                       const int64_t *chosen, Ordering<Word> ordering, Word *candidates) {
    uint64_t number = thread_number(first_block), per_row = chunks.k * chunks.size;
    uint64_t row = number / per_row;
    if (row >= chunks.rows)
        return;
    uint64_t index = index_of(chunks, chosen, row, number % per_row);
    candidates[number] = index < chunks.length ? ordering.key(input[row * chunks.length + index])
                                               : Ordering<Word>::ONES;
}

template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    write_winners(uint64_t first_block, const Word *input, Chunks chunks, const int64_t *chosen,
                  const int64_t *places, Ordering<Word> ordering, Word *values, int64_t *indices) {
    uint64_t number = thread_number(first_block), row = number / chunks.k;
    if (row >= chunks.rows)
        return;
    uint64_t index = index_of(chunks, chosen, row, places[number]);
    if (values)
        values[number] = ordering.stored(input[row * chunks.length + index]);
    if (indices)
        indices[number] = index;
}

template <typename Word> static void select(Phases &phases, const Sorting &asked, unsigned size) {
    uint64_t rows = asked.rows, k = asked.k;
    Chunks chunks = {rows, asked.length, k, divide_up(asked.length, size), size};
    Ordering<Word> ordering(asked.dtype, asked.descending);
    const Word *input = (const Word *)asked.input;
    Word *keys = phases.scratch<Word>(rows * MAX(chunks.per_row, k * size));
    int64_t *places = phases.scratch<int64_t>(rows * k),
            *chosen = phases.scratch<int64_t>(rows * k);
    auto find_best_keys = [&](uint64_t length) {
        auto dtype = gpuops_dtype(GPUOPS_U8 + cuda::std::countr_zero(sizeof(Word)));
        sort_rows(phases, {.dtype = dtype,
                           .input = keys,
                           .indices = places,
                           .rows = rows,
                           .length = length,
                           .k = k});
    };

    unsigned width = MIN(MAX(size / (PACKS * Pack<Word>::SIZE), 1), WARP_LANES);
    phases.kernel(best_of_chunks<Word>, divide_up(rows * chunks.per_row * width, THREADS), THREADS,
                  asked.read_ns, input, chunks, width, ordering, keys);
    find_best_keys(chunks.per_row);
    /* Back in the row's order, so that ties go to the lower index. */
    sort_rows(phases, {.dtype = GPUOPS_U64,
                       .input = places,
                       .values = chosen,
                       .rows = rows,
                       .length = k,
                       .k = k,
                       .key_bytes = (unsigned)divide_up(cuda::std::bit_width(chunks.per_row), 8)});
    phases.kernel(collect_candidates<Word>, divide_up(rows * k * size, THREADS), THREADS,
                  4 * asked.read_ns / (chunks.per_row / k), input, chunks, chosen, ordering, keys);
    find_best_keys(k * size);
    phases.kernel(write_winners<Word>, divide_up(rows * k, THREADS), THREADS, 4 * asked.write_ns,
                  input, chunks, chosen, places, ordering, (Word *)asked.values, asked.indices);
}

static void topk(const step &whole, Phases &phases) {
    Sorting asked = sorting_of(phases, whole.order);
    uint64_t size = MIN(1ULL << (cuda::std::bit_width(asked.length / asked.k) - 1) / 2, MAX_CHUNK);
    if (size < MIN_CHUNK || asked.rows * asked.length <= SORTED_WHOLE)
        return sort_rows(phases, asked);
    with_word(dtype_size(asked.dtype),
              [&](auto zero) { select<decltype(zero)>(phases, asked, size); });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)best_of_chunks<uint8_t>, failure);
}

const family topk_family = phased_family<topk>(warm_up);
