/* The parts of group.cuh for rows that lie across memory, as those of a middle axis do. Only NVRTC
 * compiles this file.
 *
 * A lane has one row, which each reduction reads anew, and SPLIT warps share 32 rows. Warp w takes
 * columns w, w + SPLIT, ..., UNROLL at a time, and folds them in turn into CHAINS partials. Those
 * are the partials of SPLIT * CHAINS threads in reduce.cuh. */
#pragma once

#include "kernels/cuda/formula/group.cuh"

/* A view with one value in a row. */
template <int DTYPE> struct Single {
    Pack pack;

    DEVICE void fetch(int, bool) {}

    DEVICE scalar get(int) const {
        return pack.get<DTYPE>(0);
    }

    DEVICE void skip(int) {}
};

/* A view with a value in each column, from the thread's next one on. */
template <int DTYPE, int UNROLL> struct Stream {
    uint64_t address;
    int64_t step;
    Pack packs[UNROLL];

    DEVICE void fetch(int i, bool exists) {
        packs[i] = {};
        if (exists)
            load_bytes<size_of(DTYPE)>(packs[i], 0, address + i * step);
    }

    DEVICE scalar get(int i) const {
        return packs[i].template get<DTYPE>(0);
    }

    DEVICE void skip(int count) {
        address += count * step;
    }
};

template <int BLOCK, int SPLIT, int CHAINS, int UNROLL> struct StridedRows {
    static constexpr int THREADS = 32 * SPLIT;

    const group_work &work;

    DEVICE uint64_t row_number() const {
        uint64_t team = (work.first_block + blockIdx.x) * (BLOCK / THREADS) + threadIdx.x / THREADS;
        return team * 32 + threadIdx.x % 32;
    }

    DEVICE int first_column() const {
        return threadIdx.x % THREADS / 32;
    }

    template <int VIEW, int DTYPE, int ACCESS, int RANK> DEVICE auto load() const {
        constexpr int SIZE = size_of(DTYPE);
        const row_walk &view = work.views[VIEW];
        uint64_t address = row_address<RANK, SIZE>(work, view, row_number());
        if constexpr (ACCESS == ACCESS_ONE) {
            Single<DTYPE> single = {};
            load_bytes<SIZE>(single.pack, 0, address);
            return single;
        } else {
            int64_t stride = view.column_stride * SIZE;
            return Stream<DTYPE, UNROLL>{address + first_column() * stride, SPLIT * stride};
        }
    }

    template <int VIEW, int DTYPE, int ACCESS, int RANK>
    DEVICE void store(Single<DTYPE> single) const {
        constexpr int SIZE = size_of(DTYPE);
        if (row_number() < work.rows && first_column() == 0)
            store_bytes<SIZE>(single.pack, 0,
                              row_address<RANK, SIZE>(work, work.views[VIEW], row_number()));
    }

    template <class F, class... Inputs> DEVICE scalar value(int i, const Inputs &...inputs) const {
        return formula_value<F>(Values{{inputs.get(i)...}}, work.constants + F::first_constant,
                                row_number());
    }

    template <class F, bool IS_WIDE, class... Inputs>
    DEVICE auto map(const Inputs &...inputs) const {
        Single<F::dtype> result = {};
        result.pack.template put<F::dtype>(0, value<F>(0, inputs...));
        return result;
    }

    /* Unless WHOLE, some of the columns are past `end`. */
    template <class F, class By, bool WHOLE, class... Inputs>
    DEVICE void absorb(Partial (&partials)[CHAINS], int column, int end, Inputs &...inputs) const {
        FOR_UNROLLED (i, UNROLL)
            (inputs.fetch(i, WHOLE || column + i * SPLIT < end), ...);
        FOR_UNROLLED (i, UNROLL)
            if (WHOLE || column + i * SPLIT < end)
                partials[i % CHAINS] =
                    By::join(partials[i % CHAINS], {value<F>(i, inputs...), column + i * SPLIT});
        (inputs.skip(UNROLL), ...);
    }

    /* A part of the reduction has SPAN columns, a multiple of SPLIT * UNROLL; 0 if there is one. */
    template <class F, int FOLD, int SPAN, int DTYPE, class... Inputs>
    DEVICE auto reduce(Inputs... inputs) const {
        using By = Folding<FOLD, widened(F::dtype)>;
        const Partial identity = KnownFolder<FOLD, widened(F::dtype)>{}.identity();
        const int length = work.lengths[F::step], span = SPAN ? SPAN : length;
        Partial total = identity;
#pragma unroll 1
        for (int start = 0; start < length; start += span) {
            Partial partials[CHAINS];
            FOR_UNROLLED (i, CHAINS)
                partials[i] = identity;
            int column = start + first_column(), end = least(start + span, length);
#pragma unroll 1
            for (; column + (UNROLL - 1) * SPLIT < end; column += UNROLL * SPLIT)
                absorb<F, By, true>(partials, column, end, inputs...);
            if (column < end)
                absorb<F, By, false>(partials, column, end, inputs...);
#pragma unroll
            for (int distance = CHAINS / 2; distance; distance /= 2)
                FOR_UNROLLED (i, distance)
                    partials[i] = By::join(partials[i], partials[i + distance]);
            Partial part = join_warps<By, BLOCK, THREADS>(partials[0]);
            total = SPAN ? By::join(total, part) : part;
        }
        Single<DTYPE> result = {};
        result.pack.template put<DTYPE>(
            0, FOLD >= FOLD_ARGMIN ? scalar_i64(total.position)
                                   : KnownFolder<FOLD, widened(F::dtype)>{}.value_of(total));
        return result;
    }
};
