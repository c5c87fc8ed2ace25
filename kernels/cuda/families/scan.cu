/* Running sums: along short rows, along long rows in chained tiles, and down columns. */
#include <cuda/std/bit>
#include <type_traits>

#include "kernels/cuda/families/chain.cuh"
#include "kernels/cuda/families/phases.cuh"

constexpr int THREADS = 256;
constexpr int TILE_THREADS = 256, TILE_PACKS = 12, RESIDENT_TILES = 3;
constexpr int SEGMENT = 64, COLUMN_BATCH = 16;

template <typename T> constexpr int TILE = TILE_THREADS *TILE_PACKS *Pack<T>::SIZE;

/* Scans the packs of `width` neighbouring lanes, starting from `carry`. Gives the next carry. */
template <typename T> static __device__ T scan_packs(Pack<T> &pack, T carry, unsigned width) {
    constexpr int N = Pack<T>::SIZE;
#pragma unroll
    for (int i = 1; i < N; i++)
        pack.at[i] += pack.at[i - 1];
    T sum = warp_running_sum(pack.at[N - 1], width);
    T below = __shfl_up_sync(ALL_LANES, sum, 1, width);
    T start = threadIdx.x & (width - 1) ? carry + below : carry;
#pragma unroll
    for (int i = 0; i < N; i++)
        pack.at[i] += start;
    return carry + __shfl_sync(ALL_LANES, sum, width - 1, width);
}

/* `width` lanes walk each row. */
template <typename T>
static __global__ void __launch_bounds__(THREADS)
    scan_short_rows(uint64_t first_block, const T *input, T *output, uint64_t rows, int length,
                    unsigned width) {
    constexpr int N = Pack<T>::SIZE;
    uint64_t row = thread_number(first_block) >> (__ffs(width) - 1);
    int mine = (threadIdx.x & (width - 1)) * N, available = row < rows ? length - mine : 0;
    uint64_t first = row * length + mine;
    T carry = EMPTY_SUM<T>;
    for (int done = 0; done < length; done += width * N) {
        Pack<T> pack = Pack<T>::load(input + first + done, available - done, EMPTY_SUM<T>);
        carry = scan_packs(pack, carry, width);
        pack.store(output + first + done, available - done);
    }
}

template <typename T>
static __global__ void __launch_bounds__(TILE_THREADS, RESIDENT_TILES)
    scan_long_rows(uint64_t, const T *input, T *output, uint64_t length, uint64_t row_tiles,
                   unsigned long long *tickets, Link *links) {
    /* In f64, the error does not grow with the number of tiles. */
    using Sum = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
    constexpr int N = Pack<T>::SIZE, STRIDE = WARP_LANES * N, WARPS = TILE_THREADS / WARP_LANES;
    __shared__ uint64_t ticket;
    __shared__ T warp_sums[WARPS];
    uint64_t tile = take_ticket(tickets, &ticket), earlier = tile % row_tiles;
    unsigned warp = threadIdx.x / WARP_LANES, lane = threadIdx.x % WARP_LANES;
    int mine = warp * TILE_PACKS * STRIDE + lane * N;
    int available = tile_fill(length, earlier * TILE<T>, TILE<T>) - mine;
    uint64_t first = tile / row_tiles * length + earlier * TILE<T> + mine;

    Pack<T> packs[TILE_PACKS];
    load_packs(packs, input + first, STRIDE, available, EMPTY_SUM<T>);
    T carry = EMPTY_SUM<T>;
#pragma unroll
    for (int i = 0; i < TILE_PACKS; i++)
        carry = scan_packs(packs[i], carry, WARP_LANES);
    if (lane == 0)
        warp_sums[warp] = carry;
    __syncthreads();

    if (warp == 0) {
        Sum sum = warp_running_sum<Sum>(lane < WARPS ? warp_sums[lane] : EMPTY_SUM<T>);
        Sum below = __shfl_up_sync(ALL_LANES, sum, 1);
        Sum before =
            chain_sum_before(links + tile, earlier, __shfl_sync(ALL_LANES, sum, WARPS - 1));
        if (lane < WARPS)
            warp_sums[lane] = lane ? before + below : before;
    }
    __syncthreads();

    T start = warp_sums[warp];
#pragma unroll
    for (int i = 0; i < TILE_PACKS; i++) {
#pragma unroll
        for (int j = 0; j < N; j++)
            packs[i].at[j] += start;
        packs[i].store(output + first + i * STRIDE, available - i * STRIDE);
    }
}

struct Columns {
    uint64_t outer, length, inner, segments;
};

/* A thread walks one segment of one column; `sums` is (outer, segments, inner). With no output it
 * writes the segments' sums. With one it starts from their running sums. */
template <typename T>
static __global__ void __launch_bounds__(THREADS)
    walk_segments(uint64_t first_block, const T *input, T *output, T *sums, Columns shape) {
    uint64_t number = thread_number(first_block), line = number / shape.inner;
    uint64_t outer = line / shape.segments, top = line % shape.segments * SEGMENT;
    if (outer >= shape.outer)
        return;
    uint64_t place = (outer * shape.length + top) * shape.inner + number % shape.inner;
    T start = output && top ? sums[number - shape.inner] : EMPTY_SUM<T>, sum = EMPTY_SUM<T>;
    for (int left = tile_fill(shape.length, top, SEGMENT); left > 0; left -= COLUMN_BATCH) {
        T values[COLUMN_BATCH];
#pragma unroll
        for (int i = 0; i < COLUMN_BATCH; i++)
            values[i] = i < left ? input[place + i * shape.inner] : EMPTY_SUM<T>;
#pragma unroll
        for (int i = 0; i < COLUMN_BATCH; i++, place += shape.inner) {
            sum += values[i];
            if (output && i < left)
                output[place] = start + sum;
        }
    }
    if (!output)
        sums[number] = sum;
}

template <typename T>
static void scan_columns(Phases &phases, const T *input, T *output, Columns shape, uint64_t read_ns,
                         uint64_t write_ns) {
    shape.segments = divide_up(shape.length, SEGMENT);
    uint64_t count = shape.outer * shape.segments * shape.inner, blocks = divide_up(count, THREADS);
    T *sums = nullptr;
    if (shape.segments > 1) {
        sums = phases.scratch<T>(count);
        uint64_t sums_ns = phases.device_ns(count * sizeof(T));
        phases.kernel(walk_segments<T>, blocks, THREADS, read_ns, input, nullptr, sums, shape);
        scan_columns(phases, sums, sums, {shape.outer, shape.segments, shape.inner}, sums_ns,
                     sums_ns);
    }
    phases.kernel(walk_segments<T>, blocks, THREADS, read_ns + write_ns, input, output, sums,
                  shape);
}

template <typename T> static void scan_as(const scan_step &step, Phases &phases) {
    const T *input = phases.pointer<T>(step.input);
    T *output = phases.pointer<T>(step.output);
    uint64_t rows = step.outer, length = step.length, count = rows * length * step.inner;
    uint64_t read_ns = phases.elements_ns(step.input, count);
    uint64_t write_ns = phases.elements_ns(step.output, count);
    if (step.inner > 1)
        return scan_columns(phases, input, output, {rows, length, (uint64_t)step.inner}, read_ns,
                            write_ns);

    /* A warp is slow over a row, unless enough others run beside it. */
    bool fills_device = rows >= 16u * phases.cuda.properties.multiProcessorCount;
    if (length <= (fills_device ? TILE<T> : SCAN_SHORT_LENGTH)) {
        unsigned width = MIN(cuda::std::bit_ceil(divide_up(length, Pack<T>::SIZE)), WARP_LANES);
        return phases.kernel(scan_short_rows<T>, divide_up(rows * width, THREADS), THREADS,
                             read_ns + write_ns, input, output, rows, length, width);
    }
    uint64_t row_tiles = divide_up(length, TILE<T>), tiles = rows * row_tiles;
    Link *links = phases.zeroed_scratch<Link>(tiles + 1);
    phases.kernel(scan_long_rows<T>, tiles, TILE_THREADS, read_ns + write_ns, input, output, length,
                  row_tiles, (unsigned long long *)(links + tiles), links);
}

static void scan(const step &whole, Phases &phases) {
    switch (whole.scan.input.dtype) {
    case GPUOPS_F32:
        return scan_as<float>(whole.scan, phases);
    case GPUOPS_F64:
        return scan_as<double>(whole.scan, phases);
    case GPUOPS_I32:
    case GPUOPS_U32:
        return scan_as<uint32_t>(whole.scan, phases);
    default:
        return scan_as<uint64_t>(whole.scan, phases);
    }
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)scan_short_rows<float>, failure);
}

const family scan_family = phased_family<scan>(warm_up);
