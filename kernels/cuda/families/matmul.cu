/* Matrix products. Floats go to cuBLASLt, in pieces that fit a slice. Plain kernels take
 * i64, matrices too small for the library to pay, and layouts that it refuses. */
#include "kernels/cuda/families/floats.cuh"
#include "kernels/cuda/families/phases.cuh"
#include "kernels/cuda/families/tiles.cuh"
#include "kernels/cuda/runtime/blas.h"

extern "C" {
#include "kernels/group.h"
extern const family biased_matmul_family, plain_matmul_family;
}

constexpr int TILE = 32, THREADS = 256, ROWS_EACH = TILE * TILE / THREADS;
constexpr int64_t TINY_SIDE = 16;
constexpr int64_t MAX_TILE_DEPTH = 1 << 14; /* of k, for one block */

struct Extent {
    int64_t batch, m, n, k;
};

static int64_t row_stride(const matrix &it) {
    return it.transposed ? 1 : it.lead;
}

static int64_t column_stride(const matrix &it) {
    return it.transposed ? it.lead : 1;
}

template <typename T> struct View {
    const T *start;
    int64_t batch_stride, row_stride, column_stride;

    View(const Phases &phases, const matrix &it)
        : start(phases.pointer<T>(it.at)), batch_stride(it.batch_stride),
          row_stride(::row_stride(it)), column_stride(::column_stride(it)) {}

    __host__ __device__ const T *at(int64_t batch, int64_t row, int64_t column) const {
        return start + batch * batch_stride + row * row_stride + column * column_stride;
    }
};

template <typename T>
static __device__ void load_tile(Widened<T> (&tile)[TILE][TILE + 1], const View<T> &view,
                                 const T *corner, int rows, int columns) {
#pragma unroll
    for (int turn = 0; turn < ROWS_EACH; turn++) {
        int i = turn * THREADS + threadIdx.x;
        /* Neighbouring lanes read neighbouring elements. */
        int row = view.column_stride == 1 ? i / TILE : i % TILE;
        int column = view.column_stride == 1 ? i % TILE : i / TILE;
        if (row < rows && column < columns)
            tile[row][column] = corner[row * view.row_stride + column * view.column_stride];
    }
}

/* A block takes one tile of the output and `depth` of k. Unless that is all, it adds to `sums`. */
template <typename T>
static __global__ void __launch_bounds__(THREADS, 4)
    multiply_tiles(uint64_t first_block, View<T> a, View<T> b, Extent all, int64_t depth, T *output,
                   Widened<T> *sums) {
    __shared__ Widened<T> a_tile[TILE][TILE + 1], b_tile[TILE][TILE + 1];
    uint64_t rest = first_block + blockIdx.x;
    auto next_start = [&](uint64_t length, uint64_t each) {
        uint64_t count = (length + each - 1) / each, start = rest % count * each;
        rest /= count;
        return start;
    };
    int64_t left = next_start(all.n, TILE), top = next_start(all.m, TILE);
    int64_t front = next_start(all.k, depth), back = min(front + depth, all.k), batch = rest;
    int rows = tile_fill(all.m, top, TILE), columns = tile_fill(all.n, left, TILE);
    int row = threadIdx.x / TILE * ROWS_EACH, column = threadIdx.x % TILE;
    bool has_work = row < rows && column < columns;

    Widened<T> sum[ROWS_EACH] = {};
    for (int64_t k = front; k < back; k += TILE) {
        int steps = tile_fill(back, k, TILE);
        load_tile(a_tile, a, a.at(batch, top, k), rows, steps);
        load_tile(b_tile, b, b.at(batch, k, left), steps, columns);
        __syncthreads();
#pragma unroll 4
        for (int step = 0; step < (has_work ? steps : 0); step++)
#pragma unroll
            for (int i = 0; i < ROWS_EACH; i++)
                sum[i] += a_tile[row + i][step] * b_tile[step][column];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < ROWS_EACH; i++) {
        if (!has_work || row + i >= rows)
            break;
        int64_t place = (batch * all.m + top + row + i) * all.n + left + column;
        if (sums)
            atomicAdd(&sums[place], sum[i]);
        else
            output[place] = sum[i];
    }
}

/* A thread for each element of the output, where matrices would leave a tile nearly empty. */
template <typename T>
static __global__ void __launch_bounds__(THREADS)
    multiply_tiny(uint64_t first_block, View<T> a, View<T> b, Extent all, T *output) {
    uint64_t place = thread_number(first_block), line = place / all.n;
    int64_t batch = line / all.m, row = line % all.m, column = place % all.n;
    if (batch >= all.batch)
        return;
    Widened<T> sum = 0;
    for (int k = 0; k < all.k; k++)
        sum += Widened<T>(*a.at(batch, row, k)) * Widened<T>(*b.at(batch, k, column));
    output[place] = sum;
}

template <typename T>
static __global__ void __launch_bounds__(THREADS)
    round_sums(uint64_t first_block, const float *sums, T *output, uint64_t count) {
    uint64_t place = thread_number(first_block);
    if (place < count)
        output[place] = sums[place];
}

/* Multiply-adds in a nanosecond, as measured on sm_90 and scaled by data sheets elsewhere. */
static double library_rate(const cudaDeviceProp &device, gpuops_dtype dtype) {
    bool is_ampere = device.major == 8 && device.minor == 0;
    bool is_later_server = device.major == 9 || device.major == 10;
    double each = dtype == GPUOPS_F64   ? (is_later_server ? 220
                                           : is_ampere     ? 85
                                                           : 3)
                  : dtype == GPUOPS_F32 ? (device.major < 8 || is_ampere ? 85 : 190)
                                        : (is_later_server ? 2700
                                           : is_ampere     ? 1200
                                                           : 500);
    return each * device.multiProcessorCount;
}

static uint64_t library_ns(const Phases &phases, gpuops_dtype dtype, const Extent &it) {
    /* Vectors have kernels of their own; matrices fill whole tiles. */
    auto padded = [](uint64_t side) { return side == 1 ? side : round_up(side, TILE); };
    double products = (double)it.batch * padded(it.m) * padded(it.n) * it.k;
    uint64_t elements = it.batch * (it.m * it.k + it.k * it.n + it.m * it.n);
    return MAX((uint64_t)(products / library_rate(phases.cuda.properties, dtype)),
               phases.device_ns(elements * dtype_size(dtype)));
}

/* Halves keep powers of two whole, and with them the library's tiles. */
static Extent piece_for_a_slice(const Phases &phases, gpuops_dtype dtype, Extent piece) {
    constexpr int64_t MAX_BATCH = 1 << 15, MAX_LENGTH = 1 << 30, MIN_SIDE = 2048, GRAIN = 256;
    piece = {MIN(piece.batch, MAX_BATCH), MIN(piece.m, MAX_LENGTH), MIN(piece.n, MAX_LENGTH),
             MIN(piece.k, MAX_LENGTH)};
    while (library_ns(phases, dtype, piece) > SLICE_NS * 3 / 2) {
        int64_t &side = piece.m >= piece.n ? piece.m : piece.n;
        int64_t &length = side > MIN_SIDE || side > piece.k ? side : piece.k;
        if (piece.batch > 1)
            piece.batch = divide_up(piece.batch, 2);
        else if (length > GRAIN)
            length = round_up(divide_up(length, 2), GRAIN);
        else
            break;
    }
    return piece;
}

static bool library_takes(const matrix &it, int64_t rows, int64_t columns) {
    int64_t lines = it.transposed ? columns : rows, line_length = it.transposed ? rows : columns;
    return it.batch_stride >= 0 && (lines == 1 || (it.lead >= line_length && it.lead <= INT32_MAX));
}

static bool is_tiny(const matmul_step &step) {
    return step.k <= TINY_SIDE && MIN(step.m, step.n) <= TINY_SIDE;
}

static bool suits_library(const Phases &phases, const matmul_step &step) {
    constexpr int64_t SMALL_SIDE = 128;
    int64_t longest = MAX(MAX(step.m, step.n), step.k);
    bool is_small = longest <= TILE || (longest <= SMALL_SIDE && step.batch <= 16);
    bool has_dtype = step.output.dtype != GPUOPS_BF16 || phases.cuda.properties.major >= 8;
    return !is_small && has_dtype && library_takes(step.a, step.m, step.k) &&
           library_takes(step.b, step.k, step.n) && (step.m == 1 || step.n <= INT32_MAX);
}

using Axis = int64_t Extent::*;
constexpr Axis AXES[] = {&Extent::k, &Extent::n, &Extent::m, &Extent::batch};

/* One for each shape of piece. Bit i of the index says that it is the short last one of AXES[i]. */
struct Algorithms {
    blas_algorithm by_shape[1 << COUNT_OF(AXES)];
};

/* Writes to `sums` instead of the output, unless that is null. */
template <typename T>
static void multiply_by_library(Phases &phases, const matmul_step &step, const Extent &piece,
                                Widened<T> *sums, const T *bias = nullptr) {
    gpuops_dtype dtype = step.output.dtype;
    Extent all = {step.batch, step.m, step.n, step.k};
    uint64_t pieces = divide_up(all.batch, piece.batch) * divide_up(all.m, piece.m) *
                      divide_up(all.n, piece.n) * divide_up(all.k, piece.k);
    uint64_t ns = library_ns(phases, dtype, all);
    /* A large workspace pays only in a large product, and counts against the user's quota. */
    size_t workspace_bytes = ns > 20 * MICROSECOND ? BLAS_WORKSPACE_BYTES : 1 << 20;
    char *workspace = phases.scratch<char>(workspace_bytes);
    View<T> a(phases, step.a), b(phases, step.b);

    auto product_of = [&](const Extent &at, const Extent &size) {
        int64_t place = (at.batch * all.m + at.m) * all.n + at.n;
        void *output = sums ? (void *)(sums + place) : phases.pointer<T>(step.output) + place;
        return blas_product{
            .dtype = dtype,
            .output_dtype = sums && sizeof(T) == 2 ? GPUOPS_F32 : dtype,
            .a = {a.at(at.batch, at.m, at.k), step.a.transposed, step.a.lead, a.batch_stride},
            .b = {b.at(at.batch, at.k, at.n), step.b.transposed, step.b.lead, b.batch_stride},
            .output = {output, false, all.n, all.batch > 1 ? all.m * all.n : 0},
            .batch = size.batch,
            .m = size.m,
            .n = size.n,
            .k = size.k,
            .adds = at.k > 0,
            .bias = bias ? bias + at.n : nullptr,
            .workspace = workspace,
            .workspace_bytes = workspace_bytes};
    };
    const Algorithms &algorithms = phases.decision<Algorithms>([&](Algorithms &made) {
        for (size_t shape = 0; shape < COUNT_OF(made.by_shape); shape++) {
            Extent size = piece;
            for (size_t i = 0; i < COUNT_OF(AXES); i++)
                if (shape >> i & 1)
                    size.*AXES[i] = all.*AXES[i] % (piece.*AXES[i]);
            /* Pieces start a multiple of GRAIN or of a batch stride apart, so the first will do. */
            blas_product product = product_of(Extent{}, size);
            if (size.batch && size.m && size.n && size.k &&
                !blas_choose(&phases.cuda, &product, &made.by_shape[shape], phases.error))
                return false;
        }
        return true;
    });
    auto start_piece = [&](uint64_t rest) {
        Extent at, size;
        size_t shape = 0;
        for (size_t i = 0; i < COUNT_OF(AXES); i++) {
            auto axis = AXES[i];
            uint64_t count = divide_up(all.*axis, piece.*axis);
            at.*axis = rest % count * (piece.*axis);
            size.*axis = MIN(piece.*axis, all.*axis - at.*axis);
            shape |= size_t{size.*axis < piece.*axis} << i;
            rest /= count;
        }
        blas_product product = product_of(at, size);
        return blas_multiply(&product, &algorithms.by_shape[shape], phases.stream, phases.error);
    };
    phases.run(pieces, ns, [&](range part) {
        if (!blas_try_lock())
            return phases.postpone();
        for (uint64_t i = 0; phases.ok && i < part.count; i++)
            phases.ok = start_piece(part.first + i);
        blas_unlock();
    });
}

static uint64_t output_tiles(const Extent &all) {
    return all.batch * divide_up(all.m, TILE) * divide_up(all.n, TILE);
}

/* Splits k where the output's tiles are too few to fill the device. */
static int64_t tile_depth(const Phases &phases, const Extent &all) {
    constexpr int64_t MIN_DEPTH = 256;
    uint64_t parts = divide_up(8 * phases.cuda.properties.multiProcessorCount, output_tiles(all));
    return MIN((int64_t)round_up(divide_up(all.k, parts), MIN_DEPTH), MAX_TILE_DEPTH);
}

template <typename T>
static void multiply_by_tiles(Phases &phases, const matmul_step &step, int64_t depth,
                              Widened<T> *sums) {
    /* One multiprocessor's time for a tile of each factor: to load them, and for each row. */
    constexpr uint64_t LOAD_NS = 700, ROW_NS = 4 * sizeof(Widened<T>);
    uint64_t row_ns = std::is_same_v<T, double> ? ROW_NS * phases.cuda.f64_cost / 3 : ROW_NS;
    Extent all = {step.batch, step.m, step.n, step.k};
    if (sums)
        phases.clear(sums, all.batch * all.m * all.n);
    uint64_t turns = divide_up(output_tiles(all) * divide_up(all.k, TILE),
                               phases.cuda.properties.multiProcessorCount);
    phases.kernel(multiply_tiles<T>, output_tiles(all) * divide_up(all.k, depth), THREADS,
                  turns * (LOAD_NS + row_ns * MIN(all.m, TILE)), View<T>(phases, step.a),
                  View<T>(phases, step.b), all, depth, phases.pointer<T>(step.output), sums);
}

template <typename T>
static void multiply(Phases &phases, const matmul_step &step, bool may_use_library) {
    Extent all = {step.batch, step.m, step.n, step.k};
    uint64_t count = all.batch * all.m * all.n;
    if (is_tiny(step))
        return phases.kernel(multiply_tiny<T>, divide_up(count, THREADS), THREADS,
                             phases.device_ns(count * (16 + all.k * sizeof(T))),
                             View<T>(phases, step.a), View<T>(phases, step.b), all,
                             phases.pointer<T>(step.output));
    bool by_library =
        may_use_library && dtype_is_float(step.output.dtype) && suits_library(phases, step);
    Extent piece = by_library ? piece_for_a_slice(phases, step.output.dtype, all)
                              : Extent{.k = tile_depth(phases, all)};
    /* Where k is split, 16-bit floats are summed in f32 and rounded once. */
    Widened<T> *sums = nullptr;
    if (piece.k < all.k)
        sums = sizeof(T) == 2 ? phases.scratch<Widened<T>>(count)
                              : phases.pointer<Widened<T>>(step.output);
    if (by_library)
        multiply_by_library<T>(phases, step, piece, sums);
    else
        multiply_by_tiles<T>(phases, step, piece.k, sums);
    if constexpr (sizeof(T) == 2)
        if (sums)
            phases.kernel(round_sums<T>, divide_up(count, THREADS), THREADS,
                          phases.device_ns(2 * count * sizeof(float)), sums,
                          phases.pointer<T>(step.output), count);
}

template <bool MAY_USE_LIBRARY> static void matmul(const step &whole, Phases &phases) {
    const matmul_step &step = whole.matmul;
    if (step.output.dtype == GPUOPS_I64)
        multiply<unsigned long long>(phases, step, false);
    else
        with_float(step.output.dtype,
                   [&](auto zero) { multiply<decltype(zero)>(phases, step, MAY_USE_LIBRARY); });
}

/* A product and the step after it, which adds a bias: see kernels/group.h. */
static void biased_matmul(const step &whole, Phases &phases) {
    const step &addition = (&whole)[1];
    const operand *bias = product_bias(&whole, &addition);
    matmul_step product = whole.matmul;
    product.output = addition.map.output.at;
    gpuops_dtype dtype = product.output.dtype;
    phases.ok = bias && !bias->on_host && !product.output.on_host && whole.output_is_local &&
                dtype_is_float(dtype) && !is_tiny(product) && suits_library(phases, product);
    if (!phases.ok)
        return;
    Extent piece = piece_for_a_slice(phases, dtype, {1, product.m, product.n, product.k});
    phases.ok = piece.k == product.k;
    if (phases.ok)
        with_float(dtype, [&](auto zero) {
            using T = decltype(zero);
            multiply_by_library<T>(phases, product, piece, nullptr, phases.pointer<T>(*bias));
        });
}

static bool warm_up(cuda_backend *cuda, error *failure) {
    return load_kernels_beside((const void *)multiply_tiles<float>, failure) &&
           blas_open(cuda, failure);
}

const family matmul_family = phased_family<matmul<true>>(warm_up, blas_close, sizeof(Algorithms));
const family plain_matmul_family = phased_family<matmul<false>>(nullptr);
const family biased_matmul_family =
    phased_family<biased_matmul>(nullptr, nullptr, sizeof(Algorithms));
