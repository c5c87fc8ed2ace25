/* Softmax. A row that fits a block's registers is read once; a longer one is read in segments,
 * once to measure it and once to write it. */
#include <cuda/std/bit>

#include "kernels/cuda/families/floats.cuh"
#include "kernels/cuda/families/phases.cuh"
#include "kernels/cuda/families/tiles.cuh"
#include "kernels/cuda/formula/formulas.h"

constexpr unsigned MIN_THREADS = 256, MAX_THREADS = 1024;

/* What a thread holds: 32 registers' worth. */
template <typename T> constexpr int HELD = 128 / sizeof(Widened<T>);

template <typename Real> struct Measure { Real peak, sum; /* the sum is of exp(x - peak) */ };

enum class Pass {
    WHOLE_ROWS,
    MEASURE_SEGMENTS,
    WRITE_SEGMENTS,
};

struct Segments {
    uint64_t rows, length, per_row;
    unsigned width; /* threads for each: a power of two, and the whole block if above MIN_THREADS */
};

/* Every thread of a group of `width` gets the group's result. */
template <typename Real, typename Combine>
static __device__ Real across_group(Real value, unsigned width, Real *shared, Combine combine) {
    for (unsigned distance = min(width, WARP_LANES) / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if (width <= WARP_LANES)
        return value;
    unsigned warps = width / WARP_LANES, warp = threadIdx.x / WARP_LANES;
    if (threadIdx.x % WARP_LANES == 0)
        shared[warp] = value;
    __syncthreads();
    value = shared[(warp & -warps) + (threadIdx.x & (warps - 1))];
    for (unsigned distance = warps / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* This skips NaN, which reaches the whole row through the sum. */
template <typename Real> static __device__ Real group_peak(Real value, unsigned width) {
    __shared__ Real peaks[MAX_THREADS / WARP_LANES];
    return across_group(value, width, peaks, [](Real a, Real b) { return fmax(a, b); });
}

template <typename Real> static __device__ Real group_sum(Real value, unsigned width) {
    __shared__ Real sums[MAX_THREADS / WARP_LANES];
    return across_group(value, width, sums, [](Real a, Real b) { return a + b; });
}

template <typename T, typename Real = Widened<T>>
static __global__ void __launch_bounds__(MAX_THREADS)
    softmax_segments(uint64_t first_block, const T *input, T *output, Segments shape, Pass pass,
                     Measure<Real> *measures) {
    constexpr int N = Pack<T>::SIZE, PACKS = HELD<T> / N;
    uint64_t segment = thread_number(first_block) >> (__ffs(shape.width) - 1);
    uint64_t row = segment / shape.per_row;
    int size = shape.width * HELD<T>, stride = shape.width * N;
    uint64_t start = segment % shape.per_row * size;
    int mine = (threadIdx.x & (shape.width - 1)) * N;
    int available = row < shape.rows ? tile_fill(shape.length, start, size) - mine : 0;
    uint64_t first = row * shape.length + start + mine;

    Pack<T> packs[PACKS];
    load_packs(packs, input + first, stride, available, T(-INFINITY));
    Real values[HELD<T>], peak = -INFINITY, sum = 0;
#pragma unroll
    for (int i = 0; i < HELD<T>; i++) {
        values[i] = packs[i / N].at[i % N];
        peak = fmax(peak, values[i]);
    }
    bool measured = pass == Pass::WRITE_SEGMENTS;
    peak = measured ? measures[row].peak : group_peak(peak, shape.width);

    /* A segment that is all -inf adds nothing to its row. */
    Real shift = peak == -INFINITY ? 0 : peak;
#pragma unroll
    for (int i = 0; i < PACKS; i++) {
        if (i * stride >= available)
            break;
#pragma unroll
        for (int j = i * N; j < (i + 1) * N; j++) {
            values[j] = exp(values[j] - shift);
            sum += values[j];
        }
    }
    sum = measured ? measures[row].sum : group_sum(sum, shape.width);
    if (pass == Pass::MEASURE_SEGMENTS) {
        if (mine == 0)
            measures[segment] = {peak, sum};
        return;
    }

    Real scale = 1 / sum;
#pragma unroll
    for (int i = 0; i < PACKS; i++) {
        if (i * stride >= available)
            break;
        Pack<T> pack;
#pragma unroll
        for (int j = 0; j < N; j++)
            pack.at[j] = values[i * N + j] * scale;
        pack.store(output + first + i * stride, available - i * stride);
    }
}

/* A block for each row. */
template <typename Real>
static __global__ void __launch_bounds__(MAX_THREADS)
    merge_measures(uint64_t first_block, const Measure<Real> *segments, uint64_t per_row,
                   Measure<Real> *rows) {
    uint64_t row = first_block + blockIdx.x;
    segments += row * per_row;
    Real peak = -INFINITY, sum = 0;
    for (uint64_t i = threadIdx.x; i < per_row; i += blockDim.x)
        peak = fmax(peak, segments[i].peak);
    peak = group_peak(peak, blockDim.x);
    for (uint64_t i = threadIdx.x; i < per_row; i += blockDim.x)
        sum += segments[i].sum * exp(segments[i].peak - peak);
    sum = group_sum(sum, blockDim.x);
    if (threadIdx.x == 0)
        rows[row] = {peak, sum};
}

uint32_t softmax_row_threads(const softmax_step *step) {
    uint64_t needed = 0;
    with_float(step->input.dtype, [&](auto zero) {
        using T = decltype(zero);
        /* Neighbouring lanes read neighbouring packs, even where fewer lanes could hold the row. */
        uint64_t packs = divide_up(step->length, Pack<T>::SIZE);
        needed = MAX(divide_up(step->length, HELD<T>), MIN(packs, 4));
    });
    return cuda::std::bit_ceil(needed);
}

template <typename T> static void softmax_as(const softmax_step &step, Phases &phases) {
    using Real = Widened<T>;
    const T *input = phases.pointer<T>(step.input);
    T *output = phases.pointer<T>(step.output);
    uint64_t rows = step.rows, length = step.length;
    uint64_t read_ns = phases.elements_ns(step.input, rows * length);
    uint64_t write_ns = phases.elements_ns(step.output, rows * length);
    /* Each reading takes an exp, which in f64 costs more than the memory does. */
    if (sizeof(T) == 8)
        read_ns += phases.device_ns(2 * phases.cuda.f64_cost / 3 * rows * length * sizeof(T));

    if (length <= MAX_THREADS * HELD<T>) {
        unsigned width = softmax_row_threads(&step);
        unsigned threads = MAX(width, MIN_THREADS);
        return phases.kernel(softmax_segments<T>, divide_up(rows * width, threads), threads,
                             read_ns + write_ns, input, output, Segments{rows, length, 1, width},
                             Pass::WHOLE_ROWS, nullptr);
    }
    Segments shape = {rows, length, divide_up(length, MIN_THREADS * HELD<T>), MIN_THREADS};
    uint64_t count = rows * shape.per_row;
    auto *of_segments = phases.scratch<Measure<Real>>(count);
    auto *of_rows = phases.scratch<Measure<Real>>(rows);
    phases.kernel(softmax_segments<T>, count, MIN_THREADS, read_ns, input, output, shape,
                  Pass::MEASURE_SEGMENTS, of_segments);
    phases.kernel(
        merge_measures<Real>, rows, shape.per_row > MAX_THREADS ? MAX_THREADS : WARP_LANES,
        phases.device_ns(2 * count * sizeof *of_rows), of_segments, shape.per_row, of_rows);
    phases.kernel(softmax_segments<T>, count, MIN_THREADS, read_ns + write_ns, input, output, shape,
                  Pass::WRITE_SEGMENTS, of_rows);
}

static void softmax(const step &whole, Phases &phases) {
    with_float(whole.softmax.input.dtype,
               [&](auto zero) { softmax_as<decltype(zero)>(whole.softmax, phases); });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)merge_measures<float>, failure);
}

const family softmax_family = phased_family<softmax>(warm_up);
