/* Reduce. Floats accumulate as doubles, and sums carry their rounding error along.
 *
 * The reduced range is cut into chunks of a fixed length. A unit reduces one chunk: "along" it for
 * one output, or "across" a block of outputs where those lie closer together in memory. With
 * several chunks, a second phase combines them in order. */
#include "kernels/cpu/evaluate.h"
#include "kernels/cpu/family.h"

#include <string.h>

enum {
    OUTPUT = FORMULA_MAX_INPUTS,
    ALONG_CHUNK = 64 * BLOCK_LENGTH,
    ACROSS_CHUNK = 256,
    SHORT_AXIS = 16,
    SIMD_WIDTH = 16,
};

struct partial {
    union scalar value;
    union scalar extra; /* a sum's rounding error, or the position of an argmin or argmax */
};

struct reduction {
    enum reducer reducer;
    int dtype; /* of the accumulator: i64, u64 or f64 */
    bool across;
    int64_t kept, reduced, chunk_length, chunks;
};

struct reduce_workspace {
    struct evaluator evaluator;
    double widened[BLOCK_LENGTH];
    struct partial partials[BLOCK_LENGTH];
    struct elements reordered;
};

static bool outputs_lie_closer(const struct reduce_step *reduce) {
    const struct elements *elements = &reduce->elements;
    int votes = 0;
    for (size_t i = 0; i < elements->formula.input_count; i++) {
        const int64_t *stride = elements->inputs[i].stride;
        votes +=
            (llabs(stride[elements->rank - 1]) > 1) - (llabs(stride[reduce->kept_rank - 1]) > 1);
    }
    return votes > 0;
}

static struct reduction describe(const struct reduce_step *reduce) {
    const struct elements *elements = &reduce->elements;
    enum scalar_class class = class_of(elements->formula.result_dtype);
    struct reduction r = {
        .reducer = reduce->reducer,
        .dtype = class == CLASS_I64   ? GPUOPS_I64
                 : class == CLASS_U64 ? GPUOPS_U64
                                      : GPUOPS_F64,
        .kept = axes_count(elements, 0, reduce->kept_rank),
        .reduced = axes_count(elements, reduce->kept_rank, elements->rank),
    };
    const struct reduce_step *order = reduce_order(reduce);
    r.across = axes_count(&order->elements, 0, order->kept_rank) >= SHORT_AXIS &&
               (r.reduced < SHORT_AXIS || outputs_lie_closer(order));
    r.chunk_length = r.across ? ACROSS_CHUNK : ALONG_CHUNK;
    r.chunks = piece_count(r.reduced, r.chunk_length);
    return r;
}

SCALAR_INLINE bool finds_position(enum reducer reducer) {
    return reducer == REDUCE_ARGMIN || reducer == REDUCE_ARGMAX;
}

SCALAR_INLINE struct partial identity(enum reducer reducer, int dtype) {
    double value = reducer == REDUCE_SUM                               ? 0
                   : reducer == REDUCE_PROD                            ? 1
                   : reducer == REDUCE_MIN || reducer == REDUCE_ARGMIN ? INFINITY
                                                                       : -INFINITY;
    if (dtype == GPUOPS_U64)
        value = MAX(value, 0);
    return (struct partial){.value = scalar_cast(dtype, GPUOPS_F64, scalar_f64(value))};
}

SCALAR_INLINE union scalar merge(enum reducer reducer, int dtype, union scalar a, union scalar b) {
    int opcode = reducer == REDUCE_SUM    ? OP_ADD
                 : reducer == REDUCE_PROD ? OP_MULTIPLY
                 : reducer == REDUCE_MIN  ? OP_MINIMUM
                                          : OP_MAXIMUM;
    return apply(opcode, dtype, a, b);
}

SCALAR_INLINE struct partial combine(enum reducer reducer, int dtype, struct partial earlier,
                                     struct partial later) {
    union scalar a = earlier.value, b = later.value;
    if (finds_position(reducer)) {
        int holds = reducer == REDUCE_ARGMIN ? OP_LESS_EQUAL : OP_GREATER_EQUAL;
        return apply(holds, dtype, a, b).i || apply(OP_ISNAN, dtype, a, a).i ? earlier : later;
    }
    struct partial result = {.value = merge(reducer, dtype, a, b)};
    if (reducer == REDUCE_SUM && dtype == GPUOPS_F64) {
        double taken = result.value.d - a.d,
               lost = (a.d - (result.value.d - taken)) + (b.d - taken);
        result.extra.d = earlier.extra.d + later.extra.d + lost;
    }
    return result;
}

SCALAR_INLINE struct partial element(enum reducer reducer, union scalar value, int64_t position) {
    return (struct partial){value, scalar_i64(finds_position(reducer) ? position : 0)};
}

/* Adds consecutive values to one partial, in an order that the compiler can vectorise. */
SCALAR_INLINE void fold_along(enum reducer reducer, int dtype, struct partial *partial,
                              const void *values, int64_t count, int64_t position) {
    struct partial total = *partial;
    int64_t i = 0;
    if (!finds_position(reducer) && count >= SIMD_WIDTH) {
        union scalar partials[SIMD_WIDTH];
        memcpy(partials, values, sizeof partials);
        for (i = SIMD_WIDTH; i + SIMD_WIDTH <= count; i += SIMD_WIDTH)
#pragma GCC unroll 1
            for (int j = 0; j < SIMD_WIDTH; j++)
                scalar_store(dtype, partials, j,
                             merge(reducer, dtype, scalar_load(dtype, partials, j),
                                   scalar_load(dtype, values, i + j)));
        for (int j = 0; j < SIMD_WIDTH; j++)
            total = combine(reducer, dtype, total, element(reducer, partials[j], 0));
    }
    for (; i < count; i++)
        total = combine(reducer, dtype, total,
                        element(reducer, scalar_load(dtype, values, i), position + i));
    *partial = total;
}

SCALAR_INLINE void fold_as(enum reducer reducer, int dtype, bool across,
                           struct partial *restrict partials, const void *restrict values,
                           int64_t count, int64_t position) {
    if (!across) {
        fold_along(reducer, dtype, partials, values, count, position);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        partials[i] = combine(reducer, dtype, partials[i],
                              element(reducer, scalar_load(dtype, values, i), position));
}

VECTORISED static void fold(const struct reduction *r, struct partial *partials, const void *values,
                            int64_t count, int64_t position) {
#define FOLD_CASE(reducer, dtype)                                              \
    case (reducer)*DTYPE_END + (dtype):                                        \
        fold_as(reducer, dtype, r->across, partials, values, count, position); \
        break;
#define FOLD_CASES(reducer) \
    FOLD_CASE(reducer, GPUOPS_I64) FOLD_CASE(reducer, GPUOPS_U64) FOLD_CASE(reducer, GPUOPS_F64)
    switch ((int)r->reducer * DTYPE_END + r->dtype) {
        FOLD_CASES(REDUCE_SUM)
        FOLD_CASES(REDUCE_PROD)
        FOLD_CASES(REDUCE_MIN)
        FOLD_CASES(REDUCE_MAX)
        FOLD_CASES(REDUCE_ARGMIN)
        FOLD_CASES(REDUCE_ARGMAX)
    }
}

static const void *evaluate_wide(const struct run *run, const struct elements *elements,
                                 int64_t first, int64_t count, struct reduce_workspace *space) {
    const void *values =
        evaluate(elements, run->at, run->constants, first, count, &space->evaluator);
    if (class_of(elements->formula.result_dtype) != CLASS_F32)
        return values;
    doubles_load(GPUOPS_F32, space->widened, values, count);
    return space->widened;
}

static void write_output(const struct run *run, const struct reduction *r, int64_t output,
                         struct partial total) {
    gpuops_dtype dtype = run->step->reduce.output.dtype;
    if (r->reducer == REDUCE_SUM && r->dtype == GPUOPS_F64 && isfinite(total.extra.d))
        total.value.d += total.extra.d;
    scalar_store(dtype, run->at[OUTPUT], output,
                 finds_position(r->reducer) ? total.extra
                                            : scalar_cast(dtype, r->dtype, total.value));
}

static void end_chunk(const struct run *run, const struct reduction *r, int64_t output,
                      int64_t chunk, struct partial partial) {
    if (r->chunks == 1)
        write_output(run, r, output, partial);
    else
        ((struct partial *)run->scratch)[chunk * r->kept + output] = partial;
}

static void reduce_along(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct reduce_step *reduce = &run->step->reduce;
    struct reduction r = describe(reduce);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t output = unit / r.chunks, chunk = unit % r.chunks;
        int64_t stop = MIN((chunk + 1) * ALONG_CHUNK, r.reduced);
        struct partial partial = identity(r.reducer, r.dtype);
        for (int64_t position = chunk * ALONG_CHUNK; position < stop; position += BLOCK_LENGTH) {
            int64_t count = MIN(BLOCK_LENGTH, stop - position);
            const void *values = evaluate_wide(run, &reduce->elements,
                                               output * r.reduced + position, count, workspace);
            fold(&r, &partial, values, count, position);
        }
        end_chunk(run, &r, output, chunk, partial);
    }
}

static void put_reduced_axes_first(const struct reduce_step *reduce, struct elements *reordered) {
    const struct elements *elements = &reduce->elements;
    *reordered = *elements;
    for (uint32_t axis = 0; axis < elements->rank; axis++) {
        uint32_t from = (axis + reduce->kept_rank) % elements->rank;
        reordered->shape[axis] = elements->shape[from];
        for (size_t i = 0; i < elements->formula.input_count; i++)
            reordered->inputs[i].stride[axis] = elements->inputs[i].stride[from];
    }
}

static void reduce_across(const struct run *run, int64_t first, int64_t end, void *workspace) {
    struct reduce_workspace *space = workspace;
    struct reduction r = describe(&run->step->reduce);
    put_reduced_axes_first(&run->step->reduce, &space->reordered);
    int64_t blocks = piece_count(r.kept, BLOCK_LENGTH);
    struct partial nothing = identity(r.reducer, r.dtype);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t chunk = unit / blocks, output = unit % blocks * BLOCK_LENGTH;
        int64_t count = MIN(BLOCK_LENGTH, r.kept - output);
        int64_t stop = MIN((chunk + 1) * ACROSS_CHUNK, r.reduced);
        for (int64_t i = 0; i < count; i++)
            space->partials[i] = nothing;
        for (int64_t position = chunk * ACROSS_CHUNK; position < stop; position++) {
            const void *values =
                evaluate_wide(run, &space->reordered, position * r.kept + output, count, space);
            fold(&r, space->partials, values, count, position);
        }
        for (int64_t i = 0; i < count; i++)
            end_chunk(run, &r, output + i, chunk, space->partials[i]);
    }
}

static void combine_chunks(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    struct reduction r = describe(&run->step->reduce);
    const struct partial *partials = run->scratch;
    for (int64_t output = first; output < end; output++) {
        struct partial total = partials[output];
        for (int64_t chunk = 1; chunk < r.chunks; chunk++)
            total = combine(r.reducer, r.dtype, total, partials[chunk * r.kept + output]);
        write_output(run, &r, output, total);
    }
}

struct recipe reduce_recipe(const struct step *step) {
    const struct elements *elements = &step->reduce.elements;
    struct recipe recipe = {.elements = elements};
    struct reduction r = describe(&step->reduce);
    double length = (double)MIN(r.reduced, r.chunk_length);
    if (r.across) {
        struct elements reordered;
        put_reduced_axes_first(&step->reduce, &reordered);
        double row_ns = (element_ns(&reordered) + 0.5) * (double)MIN(r.kept, BLOCK_LENGTH) + 40;
        add_phase(&recipe, reduce_across, r.chunks * piece_count(r.kept, BLOCK_LENGTH),
                  length * row_ns);
    } else {
        add_phase(&recipe, reduce_along, r.chunks * r.kept, length * element_ns(elements) + 60);
    }
    if (r.chunks > 1) {
        add_phase(&recipe, combine_chunks, r.kept, 5 * (double)r.chunks);
        recipe.scratch_bytes = (uint64_t)(r.chunks * r.kept) * sizeof(struct partial);
    }
    return recipe;
}
