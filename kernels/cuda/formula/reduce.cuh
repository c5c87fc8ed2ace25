/* The body of a reduce kernel, for both tiers: see map.cuh. NVRTC compiles this file too.
 *
 * A thread folds its packs in order into one partial for each element of a pack, and a fixed tree
 * joins those. So the bits depend on the reduce_work alone, and not on a Program's UNROLL. */
#pragma once

#include "kernels/cuda/formula/packs.cuh"

struct Partial {
    scalar value;
    int64_t position;
};

struct AnyFold {
    int fold, dtype /* widened */;
};

/* Where both are known, this spares the compiler all the other cases, in every unrolled copy. */
template <int FOLD, int DTYPE> struct KnownFold {
    static constexpr int fold = FOLD, dtype = DTYPE;
};

template <class Fold> struct FolderOf : Fold {
    using Fold::dtype, Fold::fold;

    DEVICE bool has_positions() const {
        return fold >= FOLD_ARGMIN;
    }

    DEVICE Partial identity() const {
        const uint64_t top_bit = (uint64_t)1 << 63;
        bool lowest = fold == FOLD_MAX || fold == FOLD_ARGMAX;
        float infinity = __uint_as_float(lowest ? 0xff800000 : 0x7f800000);
        scalar value = fold <= FOLD_PROD
                           ? scalar_cast(dtype, GPUOPS_I64, scalar_i64(fold == FOLD_PROD))
                       : dtype == GPUOPS_I64 ? scalar_u64(top_bit - !lowest)
                       : dtype == GPUOPS_U64 ? scalar_u64(lowest ? 0 : ~(uint64_t)0)
                       : dtype == GPUOPS_F32 ? scalar_f32(infinity)
                                             : scalar_f64(infinity);
        return {value, (int64_t)(top_bit - 1)};
    }

    /* Whether an argmin or argmax prefers `a`, wherever the two are. */
    DEVICE bool beats(scalar a, scalar b) const {
        bool better =
            fold == FOLD_ARGMIN ? apply<OP_LESS>(dtype, a, b).i : apply<OP_GREATER>(dtype, a, b).i;
        return better | (apply<OP_ISNAN>(dtype, a, a).i > apply<OP_ISNAN>(dtype, b, b).i);
    }

    DEVICE Partial join(Partial a, Partial b) const {
        switch (fold) {
        case FOLD_SUM:
            return {apply<OP_ADD>(dtype, a.value, b.value), 0};
        case FOLD_PROD:
            return {apply<OP_MULTIPLY>(dtype, a.value, b.value), 0};
        case FOLD_MIN:
            return {apply<OP_MINIMUM>(dtype, a.value, b.value), 0};
        case FOLD_MAX:
            return {apply<OP_MAXIMUM>(dtype, a.value, b.value), 0};
        default:
            bool takes_b =
                beats(b.value, a.value) | (!beats(a.value, b.value) & (b.position < a.position));
            return takes_b ? b : a;
        }
    }

    /* Joins the threads whose numbers differ only in the bits from `low` to below `high`. The one
     * that has those bits clear gets the result. The whole block calls this. */
    template <int THREADS> DEVICE Partial join_threads(Partial mine, int low, int high) const {
        __shared__ Partial exchange[THREADS];
#pragma unroll 1
        for (int distance = high / 2; distance >= low; distance /= 2) {
            Partial other = mine;
            if (distance >= 32) {
                exchange[threadIdx.x] = mine;
                __syncthreads();
                other = exchange[threadIdx.x ^ distance];
                __syncthreads();
            } else {
                other.value.u = __shfl_xor_sync(~0U, mine.value.u, distance);
                if (has_positions())
                    other.position = __shfl_xor_sync(~0U, mine.position, distance);
            }
            mine = join(mine, other);
        }
        return mine;
    }

    /* Which of two f64 NaNs a sum keeps depends on how the compiler orders its operands. */
    DEVICE scalar value_of(Partial result) const {
        bool is_nan = dtype == GPUOPS_F64 && result.value.d != result.value.d;
        return scalar_u64(is_nan ? 0x7ff8000000000000 : result.value.u);
    }

    DEVICE void write(const results &to, uint64_t index, Partial result) const {
        if (to.values && dtype == GPUOPS_F64)
            global<double>(to.values)[index] = value_of(result).d;
        else if (to.values)
            scalar_store(to.dtype, global<void>(to.values), index, result.value);
        if (has_positions())
            global<int64_t>(to.positions)[index] = result.position;
    }
};

using Folder = FolderOf<AnyFold>;
template <int FOLD, int DTYPE> using KnownFolder = FolderOf<KnownFold<FOLD, DTYPE>>;

/* One thread's way through its part. Positions count along the reduced axes. */
template <class Program, class Fold> struct Sweep {
    const Program &program;
    FolderOf<Fold> folder;
    bool across;
    int width; /* of a pack that lies across */
    uint32_t position_step;
    uint64_t index, index_step, position, end;
    Partial partials[PACK_LENGTH];

    DEVICE int count_at(uint64_t at) const {
        return !across ? count_before(at, end, PACK_LENGTH) : at < end ? width : 0;
    }

    template <class By> DEVICE void absorb(By by, const scalar (&values)[PACK_LENGTH], int count) {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            if (element < count)
                partials[element] =
                    by.join(partials[element],
                            {values[element], (int64_t)position + (across ? 0 : element)});
    }

    /* Unless the packs are anywhere, it takes a cursor, and none of them passes `end`. */
    template <int UNROLL, int PACKING, class... Cursor> DEVICE void advance(Cursor &...cursor) {
        constexpr bool PLAIN = PACKING != PACKS_ANYWHERE;
        const int whole = PACKING == PACKS_ADJACENT && across ? width : PACK_LENGTH;
        typename Program::Loaded loaded[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            if constexpr (PLAIN)
                loaded[i] = program.template load_next<PACKING>(cursor..., whole);
            else
                loaded[i] = program.template load<false>(index + i * index_step,
                                                         count_at(position + i * position_step));
        }
#pragma unroll
        for (int i = 0; i < UNROLL; i++, index += index_step, position += position_step) {
            int count = PLAIN ? whole : count_at(position);
            scalar values[PACK_LENGTH];
            program.evaluate(loaded[i], index, count, values);
            /* Spares the interpreter its switches in the commonest case. */
            if (folder.fold == FOLD_SUM && folder.dtype == GPUOPS_F32)
                absorb(KnownFolder<FOLD_SUM, GPUOPS_F32>{}, values, count);
            else
                absorb(folder, values, count);
        }
    }

    /* For as long as UNROLL whole packs remain. */
    template <int UNROLL, int PACKING, class Cursor> DEVICE void advance_plainly(Cursor &cursor) {
        const uint64_t reach = (UNROLL - 1) * position_step + (across ? 1 : PACK_LENGTH);
#pragma unroll 1
        while (position + reach <= end)
            advance<UNROLL, PACKING>(cursor);
    }
};

template <class Program, class Fold>
DEVICE void reduce_block(const Program &program, FolderOf<Fold> folder, const reduce_work &work) {
    const bool across = work.across;
    const uint32_t row = 1 << work.row_shift, rows = BLOCK_THREADS >> work.row_shift;
    const uint32_t x = threadIdx.x & (row - 1), y = threadIdx.x >> work.row_shift;
    const uint64_t block = work.first_block + blockIdx.x;
    const uint64_t block_y = quotient(block, work.blocks_in_row);
    const uint64_t block_x = block - block_y * work.blocks_in_row.value;
    const uint64_t part = across ? block_y : block_x;
    const uint64_t in_chunk = across ? (block_x * row + x) * PACK_LENGTH : block_y * rows + y;
    const uint64_t kept = work.chunk_start + in_chunk;

    Sweep<Program, Fold> sweep = {program, folder, across};
    sweep.width = count_before(kept, work.kept, across ? PACK_LENGTH : 1);
    sweep.position = part * work.span + (across ? y : x * PACK_LENGTH);
    sweep.position_step = across ? rows : row * PACK_LENGTH;
    sweep.end = sweep.width ? least((part + 1) * work.span, work.reduced) : 0;
    sweep.index = across ? sweep.position * work.kept + kept : kept * work.reduced + sweep.position;
    sweep.index_step = across ? rows * work.kept : sweep.position_step;
#pragma unroll
    for (Partial &partial : sweep.partials)
        partial = folder.identity();

    constexpr int UNROLL = Program::UNROLL;
    if constexpr (Program::HAS_PLAIN_LOADS) {
        if (work.packing != PACKS_ANYWHERE) {
            auto cursor = program.cursor_at(sweep.index, across ? work.layout.rank - 1 : 0,
                                            sweep.position_step);
            if (work.packing == PACKS_ALIGNED) {
                sweep.template advance_plainly<UNROLL, PACKS_ALIGNED>(cursor);
            } else {
                /* These packs may be narrow, so it takes more to keep the memory busy. */
                if constexpr (UNROLL < MAX_UNROLL)
                    sweep.template advance_plainly<2 * UNROLL, PACKS_ADJACENT>(cursor);
                sweep.template advance_plainly<UNROLL, PACKS_ADJACENT>(cursor);
            }
        }
    }
#pragma unroll 1
    while (sweep.position < sweep.end)
        sweep.template advance<least(UNROLL, 2), PACKS_ANYWHERE>();

    Partial(&partials)[PACK_LENGTH] = sweep.partials;
    if (!across)
        partials[0] = folder.join(folder.join(partials[0], partials[1]),
                                  folder.join(partials[2], partials[3]));
    const int widest = across ? count_before(0, work.kept, PACK_LENGTH) : 1;
#pragma unroll 1
    for (int element = 0; element < widest; element++) {
        Partial result = folder.template join_threads<BLOCK_THREADS>(
            partials[0], across ? row : 1, across ? (uint32_t)BLOCK_THREADS : row);
        if ((across ? y : x) == 0 && element < sweep.width)
            folder.write(work.results, part * work.chunk_length + in_chunk + element, result);
        /* Indexing by `element` would move the array out of registers. */
        partials[0] = partials[1], partials[1] = partials[2], partials[2] = partials[3];
    }
}
