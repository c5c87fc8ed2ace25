/* A list of copies in one launch: a block takes one tile of one copy. */
#include "kernels/cuda/families/phases.cuh"

constexpr unsigned THREADS = 256;
constexpr uint64_t TILE_BYTES = THREADS * sizeof(uint4);

template <typename Word>
static __device__ void copy_tile(char *target, const char *source, unsigned size) {
    unsigned words = size / sizeof(Word), rest = words * sizeof(Word) + threadIdx.x;
    for (unsigned i = threadIdx.x; i < words; i += THREADS)
        ((Word *)target)[i] = ((const Word *)source)[i];
    if (rest < size)
        target[rest] = source[rest];
}

static __global__ void __launch_bounds__(THREADS)
    copy_entries(uint64_t first_block, const uint64_t *list, unsigned tiles) {
    constexpr unsigned WORDS = sizeof(copy_entry) / sizeof(uint64_t);
    /* The list is across the bus, so a block reads its entry once. */
    __shared__ uint64_t words[WORDS];
    unsigned block = first_block + blockIdx.x;
    if (threadIdx.x < WORDS)
        words[threadIdx.x] = list[block / tiles * WORDS + threadIdx.x];
    __syncthreads();
    const copy_entry entry = {words[0], words[1], words[2]};
    uint64_t start = block % tiles * TILE_BYTES, bits = entry.source | entry.target;
    if (start >= entry.size)
        return;
    unsigned size = entry.size - start < TILE_BYTES ? entry.size - start : TILE_BYTES;
    char *target = (char *)entry.target + start;
    const char *source = (const char *)entry.source + start;
    if (bits % sizeof(uint4) == 0)
        copy_tile<uint4>(target, source, size);
    else if (bits % sizeof(uint32_t) == 0)
        copy_tile<uint32_t>(target, source, size);
    else
        copy_tile<uint8_t>(target, source, size);
}

static void copy_list(const step &whole, Phases &phases) {
    const copy_list_step &step = whole.copy_list;
    unsigned tiles = divide_up(step.most_bytes, TILE_BYTES);
    phases.kernel(copy_entries, step.count * tiles, THREADS,
                  phases.elements_ns(step.list, step.total_bytes),
                  phases.pointer<const uint64_t>(step.list), tiles);
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)copy_entries, failure);
}

const family copy_list_family = phased_family<copy_list>(warm_up);
