/* Histograms and bincounts. Blocks count in shared memory while the bins fit it. */
#include <cuda/std/bit>
#include <type_traits>

#include "kernels/cuda/families/phases.cuh"
#include "kernels/cuda/families/tiles.cuh"

constexpr int THREADS = 512, BATCH = 4, SHARED_BYTES = 32 << 10;
constexpr uint64_t MIN_SPAN = THREADS * BATCH, MAX_SPAN = 1 << 17; /* elements for one block */
constexpr uint64_t NO_BIN = UINT64_MAX;

/* Whatever the edges hold, or change to, a bin is below `bins`. */
template <typename T> struct Binning {
    using Real = std::conditional_t<std::is_integral_v<T>, double, T>;

    const T *edges;
    uint64_t bins;
    T low, high;
    Real scale;

    __device__ Binning(const T *all_edges, uint64_t count)
        : edges(all_edges), bins(count), low(edges[0]), high(edges[bins]),
          scale(bins / above_low(high)) {}

    /* The difference of two i64 may need all 64 bits. */
    __device__ Real above_low(T value) const {
        if constexpr (std::is_integral_v<T>)
            return (Real)((uint64_t)value - (uint64_t)low);
        else
            return value - low;
    }

    __device__ uint64_t bin_of(T value) const {
        if (!(value >= low && value <= high))
            return NO_BIN;
        /* Nearly always right for even edges. */
        uint64_t guess = min((uint64_t)(above_low(value) * scale), bins - 1);
        if (edges[guess] <= value && value < edges[guess + 1])
            return guess;
        uint64_t first = 0, end = bins;
        while (end - first > 1) {
            uint64_t middle = (first + end) / 2;
            if (edges[middle] <= value)
                first = middle;
            else
                end = middle;
        }
        return first;
    }
};

template <> struct Binning<uint64_t> {
    uint64_t bins;

    __device__ Binning(const uint64_t *, uint64_t count) : bins(count) {}

    __device__ uint64_t bin_of(uint64_t value) const {
        return value < bins ? value : NO_BIN;
    }
};

template <typename Total>
using Tally = std::conditional_t<std::is_same_v<Total, double>, double, unsigned>;

/* Lanes spread over `copies` tallies of each bin, so that few bins do not make them queue. With no
 * copies they add straight to the totals. */
template <typename T, typename Total>
static __global__ void __launch_bounds__(THREADS)
    count_bins(uint64_t first_block, const T *input, const double *weights, uint64_t length,
               int span, const T *edges, uint64_t bins, unsigned copies, Total *totals) {
    __shared__ Tally<Total> tallies[SHARED_BYTES / sizeof(Tally<Total>)];
    for (unsigned i = threadIdx.x; i < bins * copies; i += THREADS)
        tallies[i] = 0;
    __syncthreads();

    /* Runs of one bin are added at once, which spares constant data the queue. */
    uint64_t run_bin = NO_BIN;
    Tally<Total> run = 0;
    auto end_run = [&] {
        if (run_bin != NO_BIN && copies)
            atomicAdd(&tallies[(unsigned)run_bin * copies + (threadIdx.x & (copies - 1))], run);
        else if (run_bin != NO_BIN)
            atomicAdd(&totals[run_bin], (Total)run);
        run = 0;
    };
    Binning<T> binning(edges, bins);
    uint64_t first = (first_block + blockIdx.x) * span;
    int fill = tile_fill(length, first, span);
    for (int place = threadIdx.x; place < fill; place += BATCH * THREADS) {
        T values[BATCH];
        Tally<Total> amounts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint64_t index = first + min(place + i * THREADS, fill - 1);
            values[i] = input[index];
            if constexpr (std::is_same_v<Total, double>)
                amounts[i] = weights[index];
            else
                amounts[i] = 1;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint64_t bin = place + i * THREADS < fill ? binning.bin_of(values[i]) : NO_BIN;
            if (bin != run_bin)
                end_run();
            run_bin = bin;
            run += amounts[i];
        }
    }
    end_run();
    __syncthreads();

    for (unsigned bin = threadIdx.x; copies && bin < bins; bin += THREADS) {
        Total sum = 0;
        for (unsigned i = 0; i < copies; i++)
            sum += tallies[bin * copies + ((i + bin) & (copies - 1))];
        if (sum != 0)
            atomicAdd(&totals[bin], sum);
    }
}

template <typename T, typename Total>
static void count_as(const histogram_step &step, Phases &phases) {
    uint64_t bins = step.bins, length = step.length;
    Total *totals = phases.pointer<Total>(step.output);
    phases.clear(totals, bins);

    unsigned copies =
        MIN(cuda::std::bit_floor(SHARED_BYTES / sizeof(Tally<Total>) / bins), WARP_LANES);
    uint64_t wanted_blocks = 16 * phases.cuda.properties.multiProcessorCount;
    uint64_t span = MIN(round_up(divide_up(length, wanted_blocks), MIN_SPAN), MAX_SPAN);
    /* An atomic takes as long as moving about so many bytes. */
    uint64_t atomic_bytes = copies ? sizeof(Tally<Total>) : 64;
    uint64_t ns = phases.elements_ns(step.input, length) +
                  phases.elements_ns(step.weights, length) +
                  phases.device_ns(length * atomic_bytes);
    auto start = [&](range part) {
        count_bins<T, Total><<<(unsigned)part.count, THREADS, 0, phases.stream>>>(
            part.first, phases.pointer<T>(step.input), phases.pointer<double>(step.weights), length,
            (int)span, phases.pointer<T>(step.edges), bins, copies, totals);
    };
    /* Atomics on one hot bin run one after another, so then a few blocks make a whole slice. */
    uint64_t least_blocks = copies ? 2 * phases.cuda.properties.multiProcessorCount : 16;
    phases.run(divide_up(length, span), ns, start, least_blocks);
}

template <typename T> static void count_from(const histogram_step &step, Phases &phases) {
    if (step.weights.dtype)
        count_as<T, double>(step, phases);
    else
        count_as<T, unsigned long long>(step, phases);
}

static void histogram(const step &whole, Phases &phases) {
    switch (whole.histogram.input.dtype) {
    case GPUOPS_F32:
        return count_from<float>(whole.histogram, phases);
    case GPUOPS_F64:
        return count_from<double>(whole.histogram, phases);
    default:
        if (whole.histogram.edges.dtype)
            return count_from<int64_t>(whole.histogram, phases);
        return count_from<uint64_t>(whole.histogram, phases);
    }
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)count_bins<float, double>, failure);
}

const family histogram_family = phased_family<histogram>(warm_up);
