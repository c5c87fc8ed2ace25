/* What a row group's kernel is made of: group.c writes a call for each load, step and store. Only
 * NVRTC compiles this file.
 *
 * THREADS threads keep REPEAT rows in their registers. Thread t has DEPTH runs of WIDTH elements of
 * each, and run i starts at column (i * THREADS + t) * WIDTH. Only the last run can pass the row's
 * end. Reductions and softmax repeat the order of operations of reduce.cuh and softmax.cu. */
#pragma once

#include "kernels/cuda/formula/group_work.h"
#include "kernels/cuda/formula/reduce.cuh"
#include "kernels/cuda/formula/straight.cuh"

#define FOR_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

/* A thread's part of a view, as memory would hold it. */
template <int DTYPE, int REPEAT, int DEPTH, int WIDTH> struct Held {
    static constexpr int SIZE = size_of(DTYPE), EACH = least<int>(WIDTH, sizeof(Pack) / SIZE);

    Pack packs[REPEAT][DEPTH][WIDTH / EACH];

    /* Where a row has one value, every column gives it. */
    DEVICE scalar get(int row, int run, int element) const {
        element %= WIDTH;
        return packs[row][run % DEPTH][element / EACH].template get<DTYPE>(element % EACH);
    }

    DEVICE void put(int row, int run, int element, scalar value) {
        packs[row][run][element / EACH].template put<DTYPE>(element % EACH, value);
    }
};

struct Values {
    scalar all[FORMULA_MAX_INPUTS];

    template <int DTYPE, int INPUT> DEVICE scalar input() const {
        return all[INPUT];
    }
};

/* Ways to join two threads' values. */

template <int FOLD, int DTYPE> struct Folding {
    static DEVICE Partial join(Partial a, Partial b) {
        return KnownFolder<FOLD, DTYPE>{}.join(a, b);
    }

    static DEVICE Partial shuffle(Partial mine, int distance) {
        return {DTYPE == GPUOPS_F32 ? scalar_f32(__shfl_xor_sync(~0U, mine.value.f, distance))
                                    : scalar_u64(__shfl_xor_sync(~0U, mine.value.u, distance)),
                FOLD >= FOLD_ARGMIN ? __shfl_xor_sync(~0U, mine.position, distance) : 0};
    }
};

template <class Real, bool IS_PEAK> struct Measuring {
    static DEVICE Real join(Real a, Real b) {
        return IS_PEAK ? fmax(a, b) : a + b;
    }

    static DEVICE Real shuffle(Real mine, int distance) {
        return __shfl_xor_sync(~0U, mine, distance);
    }
};

/* Joins values that are 32 apart among THREADS, the furthest first. */
template <class By, int THREADS, int DISTANCE = 32, class T>
DEVICE T join_exchanged(const T *exchange) {
    if constexpr (DISTANCE >= THREADS)
        return *exchange;
    else
        return By::join(join_exchanged<By, THREADS, 2 * DISTANCE>(exchange),
                        join_exchanged<By, THREADS, 2 * DISTANCE>(exchange + DISTANCE));
}

/* Joins the same lane of the warps of THREADS threads. The whole block calls this. */
template <class By, int BLOCK, int THREADS, class T> DEVICE T join_warps(T mine) {
    if constexpr (THREADS > 32) {
        __shared__ T exchange[BLOCK];
        exchange[threadIdx.x] = mine;
        __syncthreads();
        mine = join_exchanged<By, THREADS>(exchange + threadIdx.x / THREADS * THREADS +
                                           threadIdx.x % 32);
        __syncthreads();
    }
    return mine;
}

/* Threads past the last row repeat it, so that whole warps take part in every join. */
template <int RANK, int SIZE>
DEVICE uint64_t row_address(const group_work &work, const row_walk &view, uint64_t row) {
    uint64_t rest = least(row, work.rows - 1);
    int64_t offset = 0;
    FOR_UNROLLED (axis, RANK) {
        uint64_t above = axis + 1 < RANK ? quotient(rest, view.axes[axis]) : 0;
        uint64_t along = axis + 1 < RANK ? rest - above * view.axes[axis].value : rest;
        offset += (int64_t)along * view.stride[axis];
        rest = above;
    }
    return view.address + offset * SIZE;
}

template <int BLOCK, int THREADS, int REPEAT, int DEPTH, int WIDTH> struct Rows {
    template <int DTYPE, bool IS_WIDE>
    using Part = Held<DTYPE, REPEAT, IS_WIDE ? DEPTH : 1, IS_WIDE ? WIDTH : 1>;

    const group_work &work;

    DEVICE uint64_t row_number(int row) const {
        return ((work.first_block + blockIdx.x) * REPEAT + row) * (BLOCK / THREADS) +
               threadIdx.x / THREADS;
    }

    DEVICE int column(int run, int element) const {
        return (run * THREADS + threadIdx.x % THREADS) * WIDTH + element;
    }

    DEVICE bool exists(int run, int element, int length) const {
        return run < DEPTH - 1 || column(run, element) < length;
    }

    /* Loads or stores the thread's part of a view. */
    template <bool STORES, int ACCESS, int RANK, class Mine>
    DEVICE void move(const row_walk &view, Mine &mine) const {
        constexpr bool IS_WIDE = ACCESS != ACCESS_ONE;
        constexpr int SIZE = Mine::SIZE, EACH = Mine::EACH;
        constexpr int COUNT = ACCESS == ACCESS_VECTORS ? EACH : 1;
        const int64_t stride = ACCESS == ACCESS_STRIDED ? view.column_stride : IS_WIDE;
        FOR_UNROLLED (row, REPEAT) {
            if (STORES && (row_number(row) >= work.rows || (!IS_WIDE && threadIdx.x % THREADS)))
                continue;
            const uint64_t start =
                row_address<RANK, SIZE>(work, view, row_number(row)) + column(0, 0) * stride * SIZE;
            FOR_UNROLLED (run, IS_WIDE ? DEPTH : 1) {
                FOR_UNROLLED (i, IS_WIDE ? WIDTH / COUNT : 1) {
                    const int element = i * COUNT, at = element % EACH * SIZE;
                    if (IS_WIDE && !exists(run, element, (int)view.length))
                        continue;
                    uint64_t address = start + (run * THREADS * WIDTH + element) * stride * SIZE;
                    Pack &pack = mine.packs[row][run][element / EACH];
                    if constexpr (STORES)
                        store_bytes<COUNT * SIZE>(pack, at, address);
                    else
                        load_bytes<COUNT * SIZE>(pack, at, address);
                }
            }
        }
    }

    template <int VIEW, int DTYPE, int ACCESS, int RANK> DEVICE auto load() const {
        Part<DTYPE, ACCESS != ACCESS_ONE> mine = {};
        move<false, ACCESS, RANK>(work.views[VIEW], mine);
        return mine;
    }

    template <int VIEW, int DTYPE, int ACCESS, int RANK>
    DEVICE void store(Part<DTYPE, ACCESS != ACCESS_ONE> mine) const {
        move<true, ACCESS, RANK>(work.views[VIEW], mine);
    }

    /* F also has the number of its `step`, and of its `first_constant`. */
    template <class F, class... Inputs>
    DEVICE scalar value(int row, int run, int element, bool is_wide,
                        const Inputs &...inputs) const {
        uint64_t index =
            row_number(row) * work.lengths[F::step] + (is_wide ? column(run, element) : 0);
        return formula_value<F>(Values{{inputs.get(row, run, element)...}},
                                work.constants + F::first_constant, index);
    }

    template <class F, bool IS_WIDE, class... Inputs>
    DEVICE auto map(const Inputs &...inputs) const {
        Part<F::dtype, IS_WIDE> result = {};
        FOR_UNROLLED (row, REPEAT)
            FOR_UNROLLED (run, IS_WIDE ? DEPTH : 1)
                FOR_UNROLLED (element, IS_WIDE ? WIDTH : 1)
                    result.put(row, run, element, value<F>(row, run, element, IS_WIDE, inputs...));
        return result;
    }

    /* In these joins the lower thread's value always comes first, so that all get the same bits. */
    template <class By, class T> DEVICE T join_pair(T mine, int distance) const {
        T other = By::shuffle(mine, distance);
        bool is_upper = threadIdx.x & distance;
        return By::join(is_upper ? other : mine, is_upper ? mine : other);
    }

    template <class By, int NEAREST, class T> DEVICE T join_lanes(T mine) const {
#pragma unroll
        for (int distance = least(THREADS, 32) / 2; distance >= NEAREST; distance /= 2)
            mine = join_pair<By>(mine, distance);
        return mine;
    }

    /* A pack of reduce.cuh is spread over PACK_LENGTH / WIDTH threads here. */
    template <class By> DEVICE Partial join_partials(Partial (&partials)[WIDTH]) const {
#pragma unroll
        for (int distance = 1; distance < PACK_LENGTH; distance *= 2) {
            if (distance >= WIDTH)
                partials[0] = join_pair<By>(partials[0], distance / WIDTH);
#pragma unroll
            for (int i = 0; i + distance < WIDTH; i += 2 * distance)
                partials[i] = By::join(partials[i], partials[i + distance]);
        }
        return join_lanes<By, PACK_LENGTH / WIDTH>(join_warps<By, BLOCK, THREADS>(partials[0]));
    }

    /* A part of the reduction has SPAN runs. */
    template <class F, int FOLD, int SPAN, int DTYPE, class... Inputs>
    DEVICE auto reduce(const Inputs &...inputs) const {
        using By = Folding<FOLD, widened(F::dtype)>;
        const KnownFolder<FOLD, widened(F::dtype)> folder = {};
        const Partial identity = folder.identity();
        Part<DTYPE, false> result = {};
        FOR_UNROLLED (row, REPEAT) {
            Partial total = identity, partials[WIDTH];
            FOR_UNROLLED (run, DEPTH) {
                FOR_UNROLLED (element, WIDTH) {
                    Partial &partial = partials[element];
                    if (run % SPAN == 0)
                        partial = identity;
                    if (exists(run, element, work.lengths[F::step]))
                        partial = By::join(partial, {value<F>(row, run, element, true, inputs...),
                                                     column(run, element)});
                }
                if (run % SPAN == SPAN - 1 || run == DEPTH - 1) {
                    Partial part = join_partials<By>(partials);
                    total = SPAN < DEPTH ? By::join(total, part) : part;
                }
            }
            result.put(row, 0, 0,
                       FOLD >= FOLD_ARGMIN ? scalar_i64(total.position) : folder.value_of(total));
        }
        return result;
    }

    template <int STEP, class Real, int DTYPE>
    DEVICE auto softmax(const Part<DTYPE, true> &input) const {
        using Peak = Measuring<Real, true>;
        using Sum = Measuring<Real, false>;
        const Real lowest = __uint_as_float(0xff800000);
        Part<DTYPE, true> result = {};
        FOR_UNROLLED (row, REPEAT) {
            Real values[DEPTH * WIDTH], peak = lowest, sum = 0;
            FOR_UNROLLED (i, DEPTH * WIDTH) {
                scalar x = input.get(row, i / WIDTH, i % WIDTH);
                values[i] = !exists(i / WIDTH, i % WIDTH, work.lengths[STEP]) ? lowest
                            : DTYPE == GPUOPS_F64                             ? (Real)x.d
                                                                              : (Real)x.f;
                peak = fmax(peak, values[i]);
            }
            peak = join_warps<Peak, BLOCK, THREADS>(join_lanes<Peak, 1>(peak));
            const Real shift = peak == lowest ? 0 : peak;
            FOR_UNROLLED (i, DEPTH * WIDTH) {
                values[i] = exp(values[i] - shift);
                sum += values[i];
            }
            const Real scale = 1 / join_warps<Sum, BLOCK, THREADS>(join_lanes<Sum, 1>(sum));
            FOR_UNROLLED (i, DEPTH * WIDTH)
                result.put(row, i / WIDTH, i % WIDTH,
                           DTYPE == GPUOPS_F64 ? scalar_f64(values[i] * scale)
                                               : scalar_f32(values[i] * scale));
        }
        return result;
    }
};
