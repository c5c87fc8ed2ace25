/* Nonzero: the positions of a mask's true elements, in one pass over the mask. */
#include "kernels/cuda/families/chain.cuh"
#include "kernels/cuda/families/phases.cuh"

constexpr int THREADS = 256, FLAGS_EACH = 64, TILE = THREADS * FLAGS_EACH;
constexpr int PADDING_TILE = 16 * THREADS;

static __device__ uint64_t load_flags(const uint8_t *mask, int available) {
    using Bytes = Pack<uint8_t>;
    Bytes packs[FLAGS_EACH / Bytes::SIZE];
    load_packs(packs, mask, Bytes::SIZE, available, uint8_t{});
    uint64_t flags = 0;
#pragma unroll
    for (int i = 0; i < FLAGS_EACH; i++)
        flags |= (uint64_t)(packs[i / Bytes::SIZE].at[i % Bytes::SIZE] != 0) << i;
    return flags;
}

static __global__ void __launch_bounds__(THREADS)
    list_positions(uint64_t, const uint8_t *mask, uint64_t length, int64_t *output, uint64_t count,
                   unsigned long long *tickets, Link *links) {
    __shared__ uint16_t found[TILE];
    __shared__ unsigned warp_sums[THREADS / WARP_LANES], found_count;
    __shared__ uint64_t ticket, found_before;
    uint64_t tile = take_ticket(tickets, &ticket), first = tile * TILE;
    int mine = threadIdx.x * FLAGS_EACH;
    uint64_t flags = load_flags(mask + first + mine, tile_fill(length, first, TILE) - mine);

    unsigned place = block_sum_below<unsigned>(__popcll(flags), warp_sums);
    if (threadIdx.x >= THREADS - WARP_LANES) {
        uint64_t own = __shfl_sync(ALL_LANES, place + __popcll(flags), WARP_LANES - 1);
        uint64_t before = chain_sum_before(links + tile, tile, own);
        if (threadIdx.x == THREADS - 1) {
            found_before = before;
            found_count = own;
        }
    }
    for (; flags; flags &= flags - 1)
        found[place++] = mine + __ffsll(flags) - 1;
    __syncthreads();

    int kept = tile_fill(count, found_before, found_count);
    for (int i = threadIdx.x; i < kept; i += THREADS)
        output[found_before + i] = first + found[i];
}

static __global__ void __launch_bounds__(THREADS)
    pad_positions(uint64_t first_block, const Link *last, int64_t *output, uint64_t count) {
    uint64_t found, first = (first_block + blockIdx.x) * PADDING_TILE;
    last->read(found);
    uint64_t end = min(first + PADDING_TILE, count);
    for (uint64_t place = max(first, found) + threadIdx.x; place < end; place += THREADS)
        output[place] = 0;
}

static void nonzero(const step &whole, Phases &phases) {
    const nonzero_step &step = whole.nonzero;
    uint64_t tiles = divide_up(step.length, TILE);
    Link *links = phases.zeroed_scratch<Link>(tiles + 1);
    int64_t *output = phases.pointer<int64_t>(step.output);
    uint64_t ns = 2 * phases.elements_ns(step.mask, step.length) +
                  phases.elements_ns(step.output, step.count);
    phases.kernel(list_positions, tiles, THREADS, ns, phases.pointer<uint8_t>(step.mask),
                  step.length, output, step.count, (unsigned long long *)(links + tiles), links);
    /* It writes nothing unless the mask has changed since it was counted. */
    phases.kernel(pad_positions, divide_up(step.count, PADDING_TILE), THREADS,
                  phases.device_ns(step.count), links + tiles - 1, output, step.count);
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)list_positions, failure);
}

const family nonzero_family = phased_family<nonzero>(warm_up);
