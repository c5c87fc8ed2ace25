/* Evaluates a slice's filters: a word for each filter and group, with a bit for each row. */
#include "kernels/cuda/search/search.cuh"

namespace {

constexpr uint32_t WARPS = 8, THREADS = WARPS * 32;
/* A warp takes a stretch at a time, and ends up with a group's word in each lane. */
constexpr uint32_t STRETCH_ROWS = 32 * SEARCH_GROUP;
constexpr uint32_t FILTER_BATCH = 64;
/* The Bloom filter of a set with no more slots than this is copied to shared memory. */
constexpr uint32_t SHARED_SET_BITS = 15;

struct filtering {
    uint32_t begin, groups, count;
    /* Warps that test different filters on the same rows find them in the first cache. */
    uint32_t filters_in_a_block;
    uint32_t *taken, *counts, *next_counts;
    search_filter filters[FILTER_BATCH];
};

/* Bit i is for the row at first + 32 * i, if that is among the `left` from `first` on. */
template <int DTYPE, typename Test>
__device__ uint32_t test_rows(const void *column, uint32_t first, int left, Test test) {
    constexpr int IN_FLIGHT = 16;
    uint32_t outcomes = 0;
#pragma unroll 1
    for (int done = 0; done < 32; done += IN_FLIGHT, left -= IN_FLIGHT * 32) {
        int64_t start = (int64_t)first + done * 32;
        scalar values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            values[i] = i * 32 < left ? scalar_load(DTYPE, column, start + i * 32) : scalar_u64(0);
        uint32_t part = 0;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            part |= test(key_of(DTYPE, values[i])) ? 1U << i : 0;
        outcomes |= part << done;
    }
    return outcomes;
}

template <typename Test>
__device__ uint32_t test_column(const search_test &test, uint32_t first, int left, Test passes) {
#define TEST(with, code, ...) \
    case GPUOPS_##code:       \
        return test_rows<GPUOPS_##code>(test.column, first, left, passes);
    switch (test.dtype) { FOR_EACH_DTYPE(TEST, ) }
#undef TEST
    return 0;
}

__device__ uint32_t make_test(const search_test &test, const uint32_t *bloom, uint32_t first,
                              int left) {
    if (!test.has_set) {
        uint64_t low = test.range.low, span = test.range.span;
        uint32_t inside =
            test_column(test, first, left, [&](uint64_t key) { return key - low <= span; });
        return test.is_inverted ? ~inside : inside;
    }
    const key_set set = test.set;
    uint32_t members = test_column(test, first, left,
                                   [&](uint64_t key) { return set_may_have(&set, bloom, key); });
    for (uint32_t unsure = members; unsure; unsure &= unsure - 1) {
        int i = __ffs(unsure) - 1;
        if (i * 32 >= left || !set_has(&set, key_load(test.dtype, test.column, first + i * 32)))
            members ^= 1U << i;
    }
    return members;
}

/* Bit i of lane j becomes bit j of lane i. */
__device__ uint32_t transpose_bits(uint32_t word) {
    uint32_t low = 0xffff;
#pragma unroll
    for (int distance = 16; distance; distance /= 2, low ^= low << distance) {
        uint32_t other = __shfl_xor_sync(ALL_LANES, word, distance);
        word = threadIdx.x & distance ? (word & ~low) | (other >> distance & low)
                                      : (word & low) | (other << distance & ~low);
    }
    return word;
}

/* Earlier kernels may still run, but the last `bound`, which read the words, has ended. */
__global__ void __launch_bounds__(THREADS, 4) filter_rows(const __grid_constant__ filtering all) {
    extern __shared__ uint4 bloom[];
    admit_next_kernel();
    uint32_t lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    uint32_t number = blockIdx.x * all.filters_in_a_block + warp % all.filters_in_a_block;
    const search_filter &filter = all.filters[min(number, all.count - 1)];
    if (!blockIdx.x && !blockIdx.y && threadIdx.x < SEARCH_BATCH)
        all.next_counts[threadIdx.x] = 0;

    /* Where there is a set, the block has one filter. */
    int copied = -1;
    for (int i = 0; i < filter.test_count && copied < 0; i++)
        if (const key_set &set = filter.tests[i].set;
            filter.tests[i].has_set && set.bits <= SHARED_SET_BITS) {
#pragma unroll 8
            for (uint32_t word = threadIdx.x; word < (1U << set.bits) / 16; word += THREADS)
                bloom[word] = ((const uint4 *)set.table)[word];
            copied = i;
        }
    __syncthreads();

    uint32_t warps_for_a_filter = WARPS / all.filters_in_a_block, count = 0;
    for (uint32_t stretch = blockIdx.y * warps_for_a_filter + warp / all.filters_in_a_block;
         number < all.count && stretch * 32 < all.groups;
         stretch += gridDim.y * warps_for_a_filter) {
        uint32_t first = all.begin + stretch * STRETCH_ROWS;
        int left = first < filter.end ? min(filter.end - first, STRETCH_ROWS) : 0;
        uint32_t outcomes[SEARCH_MAX_TESTS] = {};
#pragma unroll 1
        for (int i = 0; i < filter.test_count; i++) {
            const search_test &test = filter.tests[i];
            uint32_t outcome =
                make_test(test, (const uint32_t *)(i == copied ? (void *)bloom : test.set.table),
                          first + lane, left - (int)lane);
#pragma unroll
            for (int place = 0; place < SEARCH_MAX_TESTS; place++)
                outcomes[place] = place == i ? outcome : outcomes[place];
        }
        uint32_t word = transpose_bits(search_combine(filter.truth_table, outcomes)) &
                        rows_below(first + lane * SEARCH_GROUP, filter.end);
        if (uint32_t group = stretch * 32 + lane; group < all.groups)
            all.taken[number * all.groups + group] = word;
        count += __popc(word);
    }
    for (int distance = 16; distance; distance /= 2)
        count += __shfl_xor_sync(ALL_LANES, count, distance);
    if (count && !lane)
        atomicAdd(&all.counts[number], count);
    /* One block's wait keeps this kernel from ending before the last. */
    if (!blockIdx.x && !blockIdx.y)
        wait_for_last_kernel();
}

} // namespace

bool search_filter_warm_up(error *error) {
    return load_kernels_beside((const void *)filter_rows, error);
}

bool search_filter_rows(cuda_backend *cuda, const pass &pass, const search_filter *filters,
                        uint32_t *next_counts, error *error) {
    for (uint32_t first = 0; first < pass.filter_count; first += FILTER_BATCH) {
        filtering all = {.begin = pass.begin,
                         .groups = pass.groups,
                         .count = MIN(pass.filter_count - first, FILTER_BATCH),
                         .filters_in_a_block = 1,
                         .taken = pass.taken + first * pass.groups,
                         .counts = pass.counts + first,
                         .next_counts = next_counts};
        bool has_sets = false;
        for (uint32_t i = 0; i < all.count; i++) {
            all.filters[i] = filters[first + i];
            for (const search_test &test : all.filters[i].tests)
                has_sets |= test.has_set;
        }
        while (!has_sets && all.filters_in_a_block < MIN(all.count, WARPS))
            all.filters_in_a_block *= 2;
        uint32_t across = divide_up(all.count, all.filters_in_a_block);
        uint32_t along = MIN(divide_up(pass.groups, 32 * WARPS / all.filters_in_a_block),
                             MAX((has_sets ? 4 : 12) * search_blocks(cuda) / across, 1));
        if (!search_launch(cuda, (const void *)filter_rows, {across, along}, THREADS,
                           has_sets << SHARED_SET_BITS, &all, error))
            return false;
    }
    return true;
}
