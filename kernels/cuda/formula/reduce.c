/* STEP_REDUCE: lays threads over it, from the step alone, and launches it in the best ready tier.
 */
#include "kernels/cuda/formula/formulas.h"

_Static_assert((int)FOLD_SUM == REDUCE_SUM && (int)FOLD_PROD == REDUCE_PROD &&
                   (int)FOLD_MIN == REDUCE_MIN && (int)FOLD_MAX == REDUCE_MAX &&
                   (int)FOLD_ARGMIN == REDUCE_ARGMIN && (int)FOLD_ARGMAX == REDUCE_ARGMAX,
               "a fold is a reducer");

enum {
    /* Packs for each thread: enough to outweigh joining threads, and at most what a block reads in
     * some tens of microseconds. */
    LEAST_DEPTH = 4,
    SMALL_DEPTH = 8,
    MOST_DEPTH = 32,
    THREAD_BYTES = 512,
    BLOCKS_TO_FILL_DEVICE = 1024,
    /* Wider rows leave a block fewer of them, and so make more parts to write and join. */
    WIDEST_ROW_ACROSS = 16,
    /* Results take the scratch in chunks, so that more of them need no longer blocks. */
    MOST_PARTIALS = 1 << 24,
};

static const uint64_t LONGEST_SLICE_NS = SECOND / 2;

struct prepared_reduce {
    struct prepared_formula formula;
    uint64_t block_count, part_count, tile_length, chunk_tiles;
    struct reduce_work work;
};

static uint32_t log2_down(uint64_t value) {
    return 63 - __builtin_clzll(value | 1);
}

/* The bytes that a step along the axis makes the inputs fetch. */
static uint64_t axis_cost(const struct elements *elements, uint32_t axis) {
    const uint64_t line = 128;
    uint64_t cost = 0;
    for (uint32_t i = 0; i < elements->formula.input_count; i++) {
        const struct strided *input = &elements->inputs[i];
        cost += MIN((uint64_t)llabs(input->stride[axis]) * dtype_size(input->at.dtype), line);
    }
    return cost;
}

static bool goes_across(const struct reduce_step *reduce, uint64_t reduced) {
    const struct elements *elements = &reduce->elements;
    if (reduce->kept_rank == 0)
        return false;
    return reduced < PACK_LENGTH ||
           axis_cost(elements, reduce->kept_rank - 1) < axis_cost(elements, elements->rank - 1);
}

static uint32_t choose_row_shift(const struct elements *elements, uint64_t kept,
                                 const struct reduce_work *work) {
    const uint32_t block_shift = log2_down(BLOCK_THREADS);
    if (!work->across)
        return MIN(log2_down(work->reduced / (PACK_LENGTH * LEAST_DEPTH)), block_shift);
    /* Small elements need more threads to fill a cache line. */
    uint64_t widest = WIDEST_ROW_ACROSS * (input_bytes(elements) < sizeof(float) ? 2 : 1);
    uint64_t packs = MIN(divide_up(kept, PACK_LENGTH), widest);
    uint32_t rows_shift = MIN(log2_down(work->reduced / LEAST_DEPTH), block_shift);
    return MAX(log2_down(2 * packs - 1), block_shift - rows_shift);
}

static uint64_t choose_depth(const struct elements *elements, uint64_t count) {
    uint64_t to_fill = count / (BLOCKS_TO_FILL_DEVICE * BLOCK_THREADS * PACK_LENGTH);
    uint64_t to_be_brief = THREAD_BYTES / (PACK_LENGTH * MAX(input_bytes(elements), 1));
    uint64_t depth = MIN(MIN(to_fill, to_be_brief), MOST_DEPTH);
    return 1ULL << log2_down(MAX(depth, SMALL_DEPTH));
}

static enum packing packing_of(const struct reduce_step *reduce, const struct reduce_work *work) {
    const struct elements *elements = &reduce->elements;
    const struct layout *layout = &work->layout;
    bool is_whole = layout->axes[0].value % PACK_LENGTH == 0,
         aligned = is_whole || layout->rank == 1;
    bool adjacent = elements->rank == reduce->kept_rank + 1 &&
                    (is_whole || !work->across || reduce->kept_rank == 1);
    for (uint32_t i = 0; i < elements->formula.input_count; i++) {
        const int64_t *stride = layout->inputs[i].stride;
        adjacent &= stride[0] == 1;
        aligned &= elements->inputs[i].at.offset % VECTOR_BYTES == 0;
        for (uint32_t axis = 1; axis < layout->rank; axis++)
            aligned &= stride[axis] % PACK_LENGTH == 0;
    }
    return !adjacent ? PACKS_ANYWHERE : aligned ? PACKS_ALIGNED : PACKS_ADJACENT;
}

static gpuops_dtype partial_dtype(const struct reduce_step *reduce) {
    static const gpuops_dtype widest[] = {[CLASS_I64] = GPUOPS_I64,
                                          [CLASS_U64] = GPUOPS_U64,
                                          [CLASS_F32] = GPUOPS_F32,
                                          [CLASS_F64] = GPUOPS_F64};
    return widest[class_of(reduce->elements.formula.result_dtype)];
}

static uint64_t partial_count(const struct prepared_reduce *made) {
    return made->part_count * MIN(made->chunk_tiles * made->tile_length, made->work.kept);
}

static uint64_t positions_bytes(const struct prepared_reduce *made) {
    bool has_positions = made->formula.fusable.base.base.step->reduce.reducer >= REDUCE_ARGMIN;
    return has_positions ? partial_count(made) * sizeof(int64_t) : 0;
}

static bool prepare(struct cuda_backend *cuda, struct prepared *prepared, struct error *error) {
    struct prepared_reduce *made = (struct prepared_reduce *)prepared;
    const struct reduce_step *reduce = &prepared->step->reduce;
    const struct elements *elements = &reduce->elements;
    struct reduce_work *work = &made->work;
    made->formula.register_count = encode_program(&elements->formula, &made->formula.program);
    work->kept = element_count(elements, 0, reduce->kept_rank);
    work->reduced = element_count(elements, reduce->kept_rank, elements->rank);
    const struct reduce_step *order = reduce_order(reduce);
    uint64_t order_kept = element_count(&order->elements, 0, order->kept_rank);
    work->across = goes_across(order, work->reduced);
    work->row_shift = choose_row_shift(&order->elements, order_kept, work);
    layout_init(&work->layout, elements, work->across ? reduce->kept_rank : 0);
    work->packing = packing_of(reduce, work);

    /* What a block covers at once, along each direction. */
    uint64_t along_row = PACK_LENGTH << work->row_shift, rows = BLOCK_THREADS >> work->row_shift;
    made->tile_length = work->across ? along_row : rows;
    uint64_t tiles = divide_up(work->kept, made->tile_length);
    uint64_t stride = work->across ? rows : along_row;
    uint64_t depth = choose_depth(&order->elements, order_kept * work->reduced);
    uint64_t parts = MIN(divide_up(work->reduced, stride * depth),
                         MOST_PARTIALS / MIN(order_kept, made->tile_length));
    work->span = round_up(divide_up(work->reduced, parts), stride * SMALL_DEPTH);
    made->part_count = divide_up(work->reduced, work->span);

    made->chunk_tiles = tiles;
    if (made->part_count > 1) {
        made->chunk_tiles = divide_up(MOST_PARTIALS, made->part_count * made->tile_length);
        prepared->scratch_bytes =
            positions_bytes(made) + partial_count(made) * dtype_size(partial_dtype(reduce));
    }
    made->block_count = tiles * made->part_count;
    prepared->estimate_ns = formula_ns(cuda, elements, &reduce->output, work->kept);
    prepared->fusable = true;
    /* Broadcasting can make even the least slice so long that the device would seem stuck. */
    return prepared->estimate_ns / divide_up(made->block_count, BLOCKS_TO_FILL_DEVICE) <=
               LONGEST_SLICE_NS ||
           fail(error, GPUOPS_LIMIT,
                "the reduction is too long to share the GPU: reduce it in pieces");
}

/* Points the work at the chunk that has this block, and gives the rest of that chunk's blocks. */
static uint64_t enter_chunk(const struct prepared_reduce *made, uint64_t block,
                            struct reduce_work *work) {
    uint64_t chunk_blocks = made->chunk_tiles * made->part_count;
    uint64_t whole_length = made->chunk_tiles * made->tile_length;
    work->first_block = block % chunk_blocks;
    work->chunk_start = block / chunk_blocks * whole_length;
    work->chunk_length = MIN(whole_length, work->kept - work->chunk_start);
    uint64_t tiles = divide_up(work->chunk_length, made->tile_length);
    work->blocks_in_row = make_divisor(work->across ? tiles : made->part_count);
    return tiles * made->part_count - work->first_block;
}

static struct results output_from(const struct reduce_step *reduce, const uint64_t *buffers,
                                  uint64_t first) {
    struct results output = {.dtype = reduce->output.dtype};
    *(reduce->reducer >= REDUCE_ARGMIN ? &output.positions : &output.values) =
        (uintptr_t)operand_pointer(&reduce->output, buffers) + first * dtype_size(output.dtype);
    return output;
}

static bool launch_slice(struct cuda_backend *cuda, const struct prepared *prepared,
                         const struct launch *launch, cudaStream_t stream, struct error *error) {
    const struct prepared_reduce *made = (const struct prepared_reduce *)prepared;
    const struct reduce_step *reduce = &prepared->step->reduce;
    struct reduce_work bound = made->work, *work = &bound;
    struct results parts = {.values = launch->scratch + positions_bytes(made),
                            .positions = launch->scratch,
                            .dtype = partial_dtype(reduce)};
    struct range blocks =
        take_elements(prepared, launch, made->block_count, 1, BLOCKS_TO_FILL_DEVICE);
    layout_bind(&work->layout, &reduce->elements, launch->buffers);
    const struct fused_kernels *fused = fused_find(cuda, prepared);

    for (uint64_t done = 0, count; done < blocks.count; done += count) {
        uint64_t rest = enter_chunk(made, blocks.first + done, work);
        struct results output = output_from(reduce, launch->buffers, work->chunk_start);
        count = MIN(rest, blocks.count - done);
        work->results = made->part_count > 1 ? parts : output;
        if (!fused)
            interpret_reduce(&made->formula, work, count, stream);
        else if (!fused_launch(fused->general, count, BLOCK_THREADS, work, stream, error))
            return false;
        if (made->part_count > 1 && count == rest &&
            !join_parts(cuda, (enum fold)reduce->reducer, parts, made->part_count,
                        work->chunk_length, output, stream, error))
            return false;
    }
    return true;
}

const struct reduce_work *reduce_work_of(const struct prepared *prepared) {
    return &((const struct prepared_reduce *)prepared)->work;
}

const struct family reduce_family = {
    .prepared_size = sizeof(struct prepared_reduce),
    .warm_up = parts_warm_up,
    .prepare = prepare,
    .launch = launch_slice,
};
