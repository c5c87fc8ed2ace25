/* Runs a row group (kernels/group.h) as one fused kernel: lays threads over its rows, writes
 * its source from the parts in group.cuh, and launches it. */
#include "kernels/group.h"

#include "kernels/cuda/formula/formulas.h"
#include "kernels/cuda/formula/group_work.h"

_Static_assert((int)WORK_STEPS == GROUP_MAX_STEPS && (int)WORK_VIEWS == GROUP_MAX_VIEWS &&
                   (int)WORK_CONSTANTS == GROUP_MAX_CONSTANTS && (int)WORK_RANK == GROUP_MAX_RANK,
               "the work holds any group");

enum {
    MOST_THREADS = 512,
    /* Of each view, for one thread. */
    MOST_ELEMENTS = 32,
    /* Of all inputs. A thread takes more rows to have the first in flight, and cannot keep more
     * than the second in registers. */
    LEAST_BYTES = 32,
    MOST_BYTES = 512,
    MOST_REPEAT = 4,
    /* Beyond this, more instructions take long to compile and crowd the cache. */
    MOST_INSTRUCTIONS = 4096,
    /* Fewer threads than this for each multiprocessor leave it waiting. */
    BUSY_THREADS = 256,
    /* For strided rows. reduce_parts.cu joins up to MOST_PARTS one after another. */
    MOST_PARTS = 8,
    MOST_CHAINS = 8,
    MOST_UNROLL = 16,
    COLUMNS_EACH = 64,
    MOST_COLUMNS_EACH = 256,
    WARP = 32,
};

struct prepared_group {
    struct prepared_fusable fusable;
    const struct step *steps[GROUP_MAX_STEPS];
    size_t count;
    struct row_group group;
    uint32_t block, threads, repeat, depth, width; /* see group.cuh */
    uint32_t spans[GROUP_MAX_STEPS];               /* each reduction's SPAN */
    uint32_t split, chains, unroll;                /* unless 0, see group_strided.cuh instead */
    uint64_t block_count;
    struct group_work work;
};

static bool is_aligned(const struct row_view *view, int64_t width) {
    int64_t size = (int64_t)dtype_size(view->at.dtype), bytes = MIN(width * size, VECTOR_BYTES);
    bool aligned = view->length % width == 0 && view->at.offset % bytes == 0;
    for (uint32_t axis = 0; axis < view->rank; axis++)
        aligned &= view->stride[axis] * size % bytes == 0;
    return aligned;
}

static enum access access_of(const struct row_view *view, uint32_t width) {
    return view->length == 1                    ? ACCESS_ONE
           : view->column_stride != 1 || !width ? ACCESS_STRIDED
           : is_aligned(view, width)            ? ACCESS_VECTORS
                                                : ACCESS_ADJACENT;
}

/* What a thread loads of one row. */
static uint32_t loaded_bytes(const struct prepared_group *made) {
    uint32_t bytes = 0;
    for (unsigned i = 0; i < made->group.view_count; i++) {
        const struct row_view *view = &made->group.views[i];
        if (!view->is_output)
            bytes += dtype_size(view->at.dtype) * MIN(view->length, made->depth * made->width);
    }
    return bytes;
}

static void set_threads(struct prepared_group *made, uint32_t threads, uint32_t width) {
    made->threads = threads;
    made->width = width;
    made->depth = divide_up(made->group.length, threads * width);
}

/* Less than a pack is folded in the same order along a row and across rows. */
static bool is_strided(const struct reduce_work *work) {
    return work->across && work->reduced >= PACK_LENGTH;
}

/* `partial_count` is the number of the first reduction's threads that share a result. */
static bool lay_across_rows(const struct cuda_backend *cuda, struct prepared_group *made,
                            struct prepared *const *steps, uint32_t partial_count) {
    const struct row_group *group = &made->group;
    uint64_t to_fill = (uint64_t)cuda->properties.multiProcessorCount *
                       cuda->properties.maxThreadsPerMultiProcessor / 2;
    made->split = divide_up(partial_count, MOST_CHAINS);
    while (made->split < MIN(partial_count, MOST_THREADS / WARP) &&
           (group->length > (int64_t)made->split * COLUMNS_EACH ||
            (uint64_t)group->rows * made->split < to_fill))
        made->split *= 2;
    made->chains = partial_count / made->split;
    made->unroll = MOST_UNROLL;
    for (size_t i = 0; i < made->count; i++) {
        if (group->views[group->members[i].output].length > 1)
            return false;
        if (made->steps[i]->kind != STEP_REDUCE)
            continue;
        const struct reduce_work *work = reduce_work_of(steps[i]);
        uint32_t bytes = input_bytes(&made->steps[i]->reduce.elements);
        /* A lane's single bytes are slower than the step's own packs. */
        if (!work->across || BLOCK_THREADS >> work->row_shift != (int)partial_count ||
            work->reduced > work->span * MOST_PARTS || bytes == 1)
            return false;
        made->spans[i] = work->span < work->reduced ? work->span : 0;
        while (made->unroll > made->chains && (made->unroll * bytes > MOST_BYTES / 4 ||
                                               made->spans[i] % (made->unroll * made->split)))
            made->unroll /= 2;
    }
    /* Where the device has room, a long reduction is better cut into blocks. */
    int64_t columns_each = group->length / made->split;
    bool fills_device = (uint64_t)group->rows * made->split >= to_fill;
    made->block = MAX(WARP * made->split, BLOCK_THREADS);
    made->block_count = divide_up(round_up(group->rows, WARP) * made->split, made->block);
    return columns_each <= (fills_device ? MOST_COLUMNS_EACH : COLUMNS_EACH);
}

/* The reductions' own threads, each split in two or four where that is faster. */
static bool lay_over_reductions(const struct cuda_backend *cuda, struct prepared_group *made,
                                struct prepared *const *steps) {
    const struct row_group *group = &made->group;
    for (size_t i = 0; i < made->count; i++) {
        if (made->steps[i]->kind != STEP_REDUCE)
            continue;
        const struct reduce_work *work = reduce_work_of(steps[i]);
        if (is_strided(work))
            return false;
        set_threads(made, work->across ? 1 : 1 << work->row_shift, PACK_LENGTH);
        made->spans[i] = MIN(divide_up(work->span, made->threads * PACK_LENGTH), made->depth);
    }
    bool is_ragged = false;
    for (unsigned i = 0; group->length > 2 * PACK_LENGTH && i < group->view_count; i++)
        is_ragged |= access_of(&group->views[i], PACK_LENGTH) > ACCESS_VECTORS;
    bool is_small = (uint64_t)group->rows * made->threads * PACK_LENGTH <=
                    (uint64_t)cuda->properties.multiProcessorCount * BUSY_THREADS;
    while (made->width > 1 && (is_ragged || is_small || made->depth * made->width > MOST_ELEMENTS ||
                               loaded_bytes(made) > MOST_BYTES))
        set_threads(made, 2 * made->threads, made->width / 2);
    return true;
}

static bool lay_threads(const struct cuda_backend *cuda, struct prepared_group *made,
                        struct prepared *const *steps) {
    size_t first = 0;
    while (first + 1 < made->count && made->steps[first]->kind == STEP_MAP)
        first++;
    const struct step *leader = made->steps[first];
    if (leader->kind == STEP_REDUCE && is_strided(reduce_work_of(steps[first])))
        return lay_across_rows(cuda, made, steps,
                               BLOCK_THREADS >> reduce_work_of(steps[first])->row_shift);
    if (leader->kind == STEP_SOFTMAX)
        set_threads(made, softmax_row_threads(&leader->softmax),
                    VECTOR_BYTES / dtype_size(leader->softmax.input.dtype));
    else if (leader->kind == STEP_MAP)
        set_threads(made, 1U << (63 - __builtin_clzll(2 * made->group.length - 1)), 1);
    else if (!lay_over_reductions(cuda, made, steps))
        return false;

    uint32_t instructions = 0;
    for (size_t i = 0; i < made->count; i++) {
        const struct elements *elements = group_elements(made->steps[i]);
        instructions += (elements ? elements->formula.length : 1) *
                        MIN(made->group.members[i].length, made->depth * made->width);
    }
    uint64_t threads = (uint64_t)made->group.rows * made->threads;
    bool has_threads_to_spare = threads >= (uint64_t)cuda->properties.multiProcessorCount *
                                               cuda->properties.maxThreadsPerMultiProcessor *
                                               MOST_REPEAT;
    made->repeat = 1;
    while (has_threads_to_spare && made->repeat < MOST_REPEAT &&
           made->repeat * loaded_bytes(made) < LEAST_BYTES)
        made->repeat *= 2;
    made->block = MAX(made->threads, BLOCK_THREADS);
    made->block_count = divide_up(threads, made->block * made->repeat);
    return made->threads <= MOST_THREADS && loaded_bytes(made) <= MOST_BYTES &&
           instructions * made->repeat <= MOST_INSTRUCTIONS;
}

/* No less than its slowest step takes, and no more than all of them. */
static uint64_t group_ns(const struct cuda_backend *cuda, const struct prepared_group *made,
                         struct prepared *const *steps) {
    uint64_t bytes[2] = {0, 0}, slowest = 0, all = 0;
    for (size_t i = 0; i < made->count; i++) {
        const struct row_view *output = &made->group.views[made->group.members[i].output];
        if (!made->steps[i]->output_is_local)
            bytes[output->at.on_host] +=
                2 * made->group.rows * output->length * dtype_size(output->at.dtype);
        slowest = MAX(slowest, steps[i]->estimate_ns);
        all += steps[i]->estimate_ns;
    }
    return MIN(MAX(estimate_ns(cuda, bytes[false], bytes[true]), slowest), all);
}

static void init_work(struct group_work *work, const struct row_group *group, size_t count) {
    work->rows = group->rows;
    for (size_t i = 0; i < count; i++)
        work->lengths[i] = group->members[i].length;
    for (unsigned i = 0; i < group->view_count; i++) {
        const struct row_view *view = &group->views[i];
        struct row_walk *walk = &work->views[i];
        walk->length = view->length;
        walk->column_stride = view->column_stride;
        for (uint32_t axis = 0; axis < view->rank; axis++) {
            walk->stride[axis] = view->stride[axis];
            if (axis + 1 < view->rank)
                walk->axes[axis] = make_divisor(view->shape[axis]);
        }
    }
}

struct prepared *group_prepare(struct cuda_backend *cuda, struct prepared *const *steps) {
    struct prepared_group *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->count = steps[0]->step->group_rest;
    for (size_t i = 0; i < made->count; i++)
        made->steps[i] = steps[i]->step;
    if (!group_describe(made->steps, made->count, &made->group) ||
        !lay_threads(cuda, made, steps)) {
        free(made);
        return NULL;
    }
    init_work(&made->work, &made->group, made->count);
    made->fusable.base = (struct cuda_prepared){.base = {.step = made->steps[0],
                                                         .estimate_ns = group_ns(cuda, made, steps),
                                                         .fusable = true},
                                                .family = &group_family};
    return &made->fusable.base.base;
}

/* The template arguments of a load or a store. */
static void write_view(FILE *source, const struct prepared_group *made, unsigned number) {
    const struct row_view *view = &made->group.views[number];
    fprintf(source, "<%u, %d, %d, %u>", number, view->at.dtype, access_of(view, made->width),
            view->rank);
}

static void write_member(FILE *source, const struct prepared_group *made, size_t at) {
    const struct step *step = made->steps[at];
    const struct group_member *member = &made->group.members[at];
    gpuops_dtype dtype = made->group.views[member->output].at.dtype;
    fprintf(source, "auto v%d = rows.", member->output);
    if (step->kind == STEP_MAP)
        fprintf(source, "map<F%zu, %d>(", at, member->length > 1);
    else if (step->kind == STEP_REDUCE)
        fprintf(source, "reduce<F%zu, %d, %u, %d>(", at, step->reduce.reducer, made->spans[at],
                dtype);
    else
        fprintf(source, "softmax<%zu, %s, %d>(", at, dtype == GPUOPS_F64 ? "double" : "float",
                dtype);
    for (unsigned i = 0; i < member->input_count; i++)
        fprintf(source, "%sv%d", i ? ", " : "", member->inputs[i]);
    fputs(");\n", source);
}

void group_write_source(FILE *source, const struct prepared *prepared) {
    const struct prepared_group *made = (const struct prepared_group *)prepared;
    const struct row_group *group = &made->group;
    unsigned constants = 0;
    for (size_t i = 0; i < made->count; i++) {
        const struct elements *elements = group_elements(made->steps[i]);
        if (!elements)
            continue;
        fprintf(source, "struct F%zu {\nstatic constexpr int step = %zu, first_constant = %u;\n", i,
                i, constants);
        write_formula(source, &elements->formula);
        fputs("};\n", source);
        constants += elements->formula.constant_count;
    }
    fprintf(source, "KERNEL_OF(%u, general, group_work) {\n", made->block);
    if (made->split)
        fprintf(source, "StridedRows<%u, %u, %u, %u> rows{work};\n", made->block, made->split,
                made->chains, made->unroll);
    else
        fprintf(source, "Rows<%u, %u, %u, %u, %u> rows{work};\n", made->block, made->threads,
                made->repeat, made->depth, made->width);
    /* Views are numbered by first use. All stores come last, since no load could overtake one. */
    for (unsigned at = 0, view = 0; at < made->count; at++, view++) {
        for (; view < group->members[at].output; view++) {
            fprintf(source, "auto v%u = rows.load", view);
            write_view(source, made, view);
            fputs("();\n", source);
        }
        write_member(source, made, at);
    }
    for (size_t at = 0; at < made->count; at++) {
        if (made->steps[at]->output_is_local)
            continue;
        fputs("rows.store", source);
        write_view(source, made, group->members[at].output);
        fprintf(source, "(v%d);\n", group->members[at].output);
    }
    fputs("}\n", source);
}

static bool launch_slice(struct cuda_backend *cuda, const struct prepared *prepared,
                         const struct launch *launch, cudaStream_t stream, struct error *error) {
    const struct prepared_group *made = (const struct prepared_group *)prepared;
    struct group_work work = made->work;
    struct range blocks = take_elements(prepared, launch, made->block_count, 1,
                                        2 * (uint64_t)cuda->properties.multiProcessorCount);
    work.first_block = blocks.first;
    for (unsigned i = 0; i < made->group.view_count; i++)
        work.views[i].address =
            (uintptr_t)operand_pointer(&made->group.views[i].at, launch->buffers);
    uint64_t *constants = work.constants;
    for (size_t i = 0; i < made->count; i++) {
        const struct elements *elements = group_elements(made->steps[i]);
        if (!elements)
            continue;
        elements_constants(elements, launch->buffers, constants);
        constants += elements->formula.constant_count;
    }
    return fused_launch(fused_find(cuda, prepared)->general, blocks.count, made->block, &work,
                        stream, error);
}

const struct family group_family = {.launch = launch_slice};
