/* A stable radix sort of rows, a byte at a time from the lowest. Short rows are sorted inside a
 * block. Long ones take one pass over memory for each byte, in which a tile learns its places from
 * the tiles before it.
 *
 * Elements move unchanged and only their digits come from keys, so -0 and 0 tie yet stay apart. */
#include "kernels/cuda/families/sort.cuh"
#include "kernels/cuda/families/tiles.cuh"

constexpr int THREADS = 512, WARPS = THREADS / WARP_LANES, RESIDENT_BLOCKS = 2;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;
constexpr int COUNTED_TILES = 8; /* by one block */
constexpr int LOOK_BACK = 4;     /* tiles read at once */

template <typename Word> constexpr int ITEMS = sizeof(Word) == 8 ? 8 : 16;
template <typename Word> constexpr int TILE = THREADS *ITEMS<Word>;

struct alignas(16) RankingSpace {
    uint16_t counts[WARPS][DIGITS];
    unsigned warp_sums[WARPS];
};

/* Where a thread's item lies in the tile. A warp holds a run of it, 32 neighbours at a time. */
template <int COUNT> static __device__ int item_place(int item) {
    return (threadIdx.x / WARP_LANES * COUNT + item) * WARP_LANES + threadIdx.x % WARP_LANES;
}

/* A vote on each bit is faster than __match_any_sync, whose time grows with the distinct values. */
static __device__ unsigned lanes_with_digit(unsigned digit) {
    unsigned peers = ALL_LANES;
#pragma unroll
    for (int bit = 0; bit < DIGIT_BITS; bit++) {
        unsigned agreeing;
        asm("{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
            "vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
            : "=r"(agreeing)
            : "r"(digit), "r"(1 << bit));
        peers &= agreeing;
    }
    return peers;
}

/* Turns the digits of the tile's first `fill` items into their places in a stable sort. Thread d
 * calls `counted` with the number of items that have digit d, and returns where they start. Both
 * may count padding, which sorts last. */
template <int COUNT, typename Counted>
static __device__ unsigned rank_tile(RankingSpace &space, int fill, unsigned (&ranks)[COUNT],
                                     Counted counted) {
    unsigned lane = threadIdx.x % WARP_LANES;
    uint16_t *counts = space.counts[threadIdx.x / WARP_LANES];
    ((uint4 *)counts)[lane] = {};
    if (fill < THREADS * COUNT) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (item_place<COUNT>(i) >= fill)
                ranks[i] = DIGITS - 1;
    }
    bool has_items = __any_sync(ALL_LANES, item_place<COUNT>(0) < fill);
    if (has_items) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            unsigned digit = ranks[i];
            unsigned peers = lanes_with_digit(digit);
            __syncwarp();
            unsigned rank = counts[digit] + __popc(peers & ((1u << lane) - 1));
            __syncwarp();
            if (peers >> lane == 1)
                counts[digit] = rank + 1;
            ranks[i] = digit << 16 | rank;
        }
    }
    __syncthreads();

    unsigned total = 0;
    if (threadIdx.x < DIGITS) {
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            total += space.counts[warp][threadIdx.x];
        counted(total);
    }
    unsigned start = block_sum_below(total, space.warp_sums);
    if (threadIdx.x < DIGITS) {
        unsigned next = start;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            unsigned count = space.counts[warp][threadIdx.x];
            space.counts[warp][threadIdx.x] = next;
            next += count;
        }
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < COUNT; i++)
        ranks[i] = has_items ? counts[ranks[i] >> 16] + (ranks[i] & 0xffff) : item_place<COUNT>(i);
    return start;
}

template <typename Word>
static __device__ unsigned digit_at(const Ordering<Word> &ordering, Word bits, unsigned byte) {
    if constexpr (sizeof(Word) <= 4)
        return __byte_perm(ordering.key(bits), 0, 0x4440 | byte);
    return (unsigned)(ordering.key(bits) >> byte * DIGIT_BITS) % DIGITS;
}

/* A block sorts all the rows that fit its tile as one, by key and then by row. */
template <typename Word>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    sort_short_rows(uint64_t first_block, Sorting sorting, Ordering<Word> ordering) {
    constexpr int COUNT = ITEMS<Word>;
    __shared__ Word elements[TILE<Word>];
    __shared__ union {
        RankingSpace ranking;
        uint16_t origins[TILE<Word>];
    } space;
    unsigned length = sorting.length, tile_rows = TILE<Word> / length;
    uint64_t first_row = (first_block + blockIdx.x) * tile_rows;
    unsigned rows = tile_fill(sorting.rows, first_row, tile_rows);
    int fill = rows * length;
    const Word *input = (const Word *)sorting.input + first_row * length;
    unsigned origins[COUNT], ranks[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        origins[i] = item_place<COUNT>(i);
        elements[origins[i]] = (int)origins[i] < fill ? input[origins[i]] : 0;
    }

    unsigned key_bytes = sorting.key_bytes, row_bytes = (rows > 1) + (rows > DIGITS);
    for (unsigned pass = 0; pass < key_bytes + row_bytes; pass++) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            ranks[i] = pass < key_bytes
                           ? digit_at(ordering, elements[origins[i]], pass)
                           : (origins[i] / length >> (pass - key_bytes) * DIGIT_BITS) % DIGITS;
        rank_tile(space.ranking, fill, ranks, [](unsigned) {});
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            space.origins[ranks[i]] = origins[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            origins[i] = space.origins[item_place<COUNT>(i)];
    }

    unsigned k = sorting.k;
    for (unsigned kept = threadIdx.x; kept < rows * k; kept += THREADS) {
        unsigned row_start = kept / k * length, origin = space.origins[row_start + kept % k];
        if (sorting.values)
            ((Word *)sorting.values)[first_row * k + kept] = ordering.stored(elements[origin]);
        if (sorting.indices)
            sorting.indices[first_row * k + kept] = origin - row_start;
    }
}

/* Counts each row's digits into (rows, bytes, DIGITS). The passes work on the copy that this makes,
 * so the counts hold whatever happens to the input. */
template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    copy_and_count(uint64_t first_block, Sorting sorting, Ordering<Word> ordering,
                   uint64_t row_blocks, Word *copy, unsigned long long *totals) {
    constexpr int BYTES = sizeof(Word), N = Pack<Word>::SIZE, PACKS = 2, STRIDE = THREADS * N;
    constexpr int SPAN = COUNTED_TILES * TILE<Word>;
    __shared__ unsigned counts[BYTES * DIGITS];
    for (int i = threadIdx.x; i < BYTES * DIGITS; i += THREADS)
        counts[i] = 0;
    __syncthreads();

    uint64_t block = first_block + blockIdx.x, row = block / row_blocks;
    uint64_t start = block % row_blocks * SPAN, first = row * sorting.length + start;
    int fill = tile_fill(sorting.length, start, SPAN);
    for (int place = threadIdx.x * N; place < fill; place += PACKS * STRIDE) {
        Pack<Word> packs[PACKS];
        load_packs(packs, (const Word *)sorting.input + first + place, STRIDE, fill - place,
                   Word{});
#pragma unroll
        for (int i = 0; i < PACKS; i++) {
            int available = fill - place - i * STRIDE;
#pragma unroll
            for (int j = 0; j < N; j++) {
                Word bits = packs[i].at[j] = ordering.stored(packs[i].at[j]);
#pragma unroll
                for (int byte = 0; byte < BYTES; byte++)
                    if (j < available)
                        atomicAdd(&counts[byte * DIGITS + digit_at(ordering, bits, byte)], 1);
            }
            packs[i].store(copy + first + place + i * STRIDE, available);
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < BYTES * DIGITS; i += THREADS)
        if (counts[i])
            atomicAdd(&totals[row * BYTES * DIGITS + i], counts[i]);
}

template <typename Word> struct Pass {
    unsigned byte;
    uint64_t length, kept, row_tiles;
    const Word *from;
    Word *to;                    /* null if the values are not wanted */
    const uint32_t *from_origin; /* null in the first pass */
    uint32_t *to_origin;
    int64_t *indices; /* instead of to_origin in the last pass */
    const unsigned long long *totals;
    unsigned long long *tickets;
    /* For each tile and digit, a stage in the top byte and a count below it: first the tile's own,
     * then where the digit goes on after the tile. Stages rise from pass to pass. */
    volatile uint64_t *links;
};

constexpr int STAGE_SHIFT = 56;

/* Where a digit goes on after the tiles before `link`'s. A row's first tile publishes no count of
 * its own, so the walk ends there at the latest. */
static __device__ uint64_t look_back(const volatile uint64_t *link, unsigned own_stage) {
    uint64_t sum = 0;
    for (;;) {
        uint64_t seen[LOOK_BACK];
#pragma unroll
        for (int i = 0; i < LOOK_BACK; i++)
            seen[i] = link[-(i + 1) * DIGITS];
#pragma unroll
        for (int i = 0; i < LOOK_BACK; i++) {
            unsigned stage = seen[i] >> STAGE_SHIFT;
            if (stage < own_stage)
                break;
            sum += seen[i];
            if (stage > own_stage)
                return sum % (1ULL << STAGE_SHIFT);
            link -= DIGITS;
        }
    }
}

template <typename Word, bool WITH_ORIGINS>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    sort_pass(uint64_t, Pass<Word> pass, Ordering<Word> ordering) {
    constexpr int COUNT = ITEMS<Word>;
    __shared__ union {
        Word elements[TILE<Word>];
        uint32_t origins[TILE<Word>];
    } ranked;
    __shared__ RankingSpace ranking;
    __shared__ uint64_t ticket, wide_sums[WARPS], shifts[DIGITS];
    uint64_t tile = take_ticket(pass.tickets, &ticket);
    uint64_t row = tile / pass.row_tiles, start = tile % pass.row_tiles * TILE<Word>;
    uint64_t first = row * pass.length + start;
    int fill = tile_fill(pass.length, start, TILE<Word>);

    Word elements[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        elements[i] = pass.from[first + item_place<COUNT>(i)];

    volatile uint64_t *link = pass.links + tile * DIGITS + threadIdx.x;
    uint64_t own_stage = 2 * pass.byte + 1, digit_count = 0;
    unsigned ranks[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        ranks[i] = digit_at(ordering, elements[i], pass.byte);
    unsigned digit_start = rank_tile(ranking, fill, ranks, [&](unsigned count) {
        digit_count = count;
        if (start)
            *link = own_stage << STAGE_SHIFT | count;
    });
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        ranked.elements[ranks[i]] = elements[i];

    uint64_t before = 0;
    if (!start) {
        const auto *totals = pass.totals + (row * sizeof(Word) + pass.byte) * DIGITS;
        before = block_sum_below<uint64_t>(totals[threadIdx.x % DIGITS], wide_sums);
    }
    if (threadIdx.x < DIGITS) {
        if (start)
            before = look_back(link, own_stage);
        *link = (own_stage + 1) << STAGE_SHIFT | (before + digit_count);
        shifts[threadIdx.x] = before - digit_start;
    }
    __syncthreads();

    uint64_t row_start = row * pass.kept;
    [[maybe_unused]] uint32_t targets[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        int place = i * THREADS + threadIdx.x;
        Word bits = ranked.elements[place];
        uint64_t target = shifts[digit_at(ordering, bits, pass.byte)] + place;
        bool is_kept = place < fill && target < pass.kept;
        if (is_kept && (!WITH_ORIGINS || pass.to))
            pass.to[row_start + target] = bits;
        targets[i] = is_kept ? target : UINT32_MAX;
    }
    if constexpr (WITH_ORIGINS) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int place = item_place<COUNT>(i);
            ranked.origins[ranks[i]] =
                pass.from_origin ? pass.from_origin[first + place] : start + place;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            uint32_t origin = ranked.origins[i * THREADS + threadIdx.x];
            if (targets[i] == UINT32_MAX)
                continue;
            if (pass.indices)
                pass.indices[row_start + targets[i]] = origin;
            else
                pass.to_origin[row_start + targets[i]] = origin;
        }
    }
}

/* Ranking, not memory, sets the pace of a pass: about 16 bytes' time for each element. */
static uint64_t ranking_ns(const Phases &phases, uint64_t tiles, uint64_t tile_size) {
    constexpr uint64_t BYTES_EACH = 16, LATENCY_NS = 5000;
    return LATENCY_NS + phases.device_ns(tiles * tile_size * BYTES_EACH);
}

template <typename Word>
static void sort_long_rows(Phases &phases, const Sorting &sorting, Ordering<Word> ordering) {
    if (sorting.indices && sorting.length > UINT32_MAX) {
        phases.ok = fail(phases.error, GPUOPS_LIMIT,
                         "cannot sort the indices of an axis of %llu elements: the limit is %u",
                         (unsigned long long)sorting.length, UINT32_MAX);
        return;
    }
    uint64_t rows = sorting.rows, count = rows * sorting.length;
    uint64_t row_tiles = divide_up(sorting.length, TILE<Word>), tiles = rows * row_tiles;
    unsigned passes = sorting.key_bytes;

    /* A pass reads whole tiles, and LOOK_BACK links before the first. */
    Word *elements[2] = {};
    uint32_t *origins[2] = {};
    for (unsigned i = 0; i < MIN(passes, 2); i++)
        elements[i] = phases.scratch<Word>(count + TILE<Word>);
    for (unsigned i = 0; sorting.indices && i < MIN(passes - 1, 2); i++)
        origins[i] = phases.scratch<uint32_t>(count + TILE<Word>);
    uint64_t total_count = rows * sizeof(Word) * DIGITS, link_count = (LOOK_BACK + tiles) * DIGITS;
    auto *links = phases.zeroed_scratch<unsigned long long>(link_count + total_count + passes);
    unsigned long long *totals = links + link_count, *tickets = totals + total_count;

    uint64_t row_blocks = divide_up(row_tiles, COUNTED_TILES);
    uint64_t sweep_ns = phases.device_ns(count * sizeof(Word));
    phases.kernel(copy_and_count<Word>, rows * row_blocks, THREADS,
                  MAX(sorting.read_ns, sweep_ns) + sweep_ns, sorting, ordering, row_blocks,
                  elements[0], totals);

    uint64_t pass_ns = ranking_ns(phases, tiles, TILE<Word>) +
                       phases.device_ns(count * (sizeof(Word) / 8 * 8 + (sorting.indices ? 8 : 0)));
    for (unsigned byte = 0; byte < passes; byte++) {
        bool is_last = byte == passes - 1;
        Pass<Word> pass = {.byte = byte,
                           .length = sorting.length,
                           .kept = is_last ? sorting.k : sorting.length,
                           .row_tiles = row_tiles,
                           .from = elements[byte % 2],
                           .to = is_last ? (Word *)sorting.values : elements[(byte + 1) % 2],
                           .from_origin = byte ? origins[(byte + 1) % 2] : nullptr,
                           .to_origin = origins[byte % 2],
                           .indices = is_last ? sorting.indices : nullptr,
                           .totals = totals,
                           .tickets = tickets + byte,
                           .links = (uint64_t *)links + LOOK_BACK * DIGITS};
        phases.kernel(sorting.indices ? sort_pass<Word, true> : sort_pass<Word, false>, tiles,
                      THREADS, MAX(pass_ns, is_last ? sorting.write_ns : 0), pass, ordering);
    }
}

void sort_rows(Phases &phases, const Sorting &asked) {
    if (!asked.values && !asked.indices)
        return;
    with_word(dtype_size(asked.dtype), [&](auto zero) {
        using Word = decltype(zero);
        Sorting sorting = asked;
        if (!sorting.key_bytes)
            sorting.key_bytes = sizeof(Word);
        Ordering<Word> ordering(sorting.dtype, sorting.descending);
        if (sorting.length > TILE<Word>)
            return sort_long_rows(phases, sorting, ordering);
        uint64_t tiles = divide_up(sorting.rows, TILE<Word> / sorting.length);
        uint64_t ns = (sorting.key_bytes + 1) * ranking_ns(phases, tiles, TILE<Word>);
        phases.kernel(sort_short_rows<Word>, tiles, THREADS,
                      MAX(ns, sorting.read_ns + sorting.write_ns), sorting, ordering);
    });
}

Sorting sorting_of(const Phases &phases, const order_step &step) {
    return {.dtype = step.input.dtype,
            .descending = step.descending,
            .input = phases.pointer<char>(step.input),
            .values = phases.pointer<char>(step.values),
            .indices = phases.pointer<int64_t>(step.indices),
            .rows = (uint64_t)step.rows,
            .length = (uint64_t)step.length,
            .k = (uint64_t)step.k,
            .read_ns = phases.elements_ns(step.input, step.rows * step.length),
            .write_ns = phases.elements_ns(step.values, step.rows * step.k) +
                        phases.elements_ns(step.indices, step.rows * step.k)};
}

static void sort(const step &whole, Phases &phases) {
    order_step step = whole.order;
    step.k = step.length;
    step.descending = false;
    sort_rows(phases, sorting_of(phases, step));
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)sort_short_rows<uint8_t>, failure);
}

const family sort_family = phased_family<sort>(warm_up);
