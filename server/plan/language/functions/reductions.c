/* Reductions, and the statistics made from them. */
#include "server/plan/language/functions/families.h"

#include <math.h>

/* A variant is a reducer, with any of these. */
enum {
    REDUCER_MASK = 0xff,
    SKIPS_NAN = 1 << 8,
    OVER_BOOL = 1 << 9,
    TAKES_ROOT = 1 << 10,
    TAKES_INITIAL = 1 << 11,
};

static int64_t reduced_count(const struct lazy *x, uint32_t axes) {
    int64_t count = 1;
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (axes >> axis & 1)
            count *= x->type.shape[axis];
    return count;
}

/* Keeps the axes. `identity` is the result over no elements; without one, that is a mistake. */
static const struct lazy *reduce(struct graph *graph, const struct lazy *x, enum reducer reducer,
                                 uint32_t axes, gpuops_dtype dtype, const bool *identity) {
    if (lazy_count(x))
        return lazy_reduce(graph, x, reducer, axes, dtype);
    if (!identity && !reduced_count(x, axes))
        refuse(graph, "has no value over an empty axis, as in shape %s", SHAPE_OF(x));
    struct array_type type = x->type;
    type.dtype = dtype;
    for (uint32_t axis = 0; axis < type.rank; axis++)
        if (axes >> axis & 1)
            type.shape[axis] = 1;
    return lazy_filled(graph, type, truth_value(identity && *identity));
}

const struct lazy *lazy_sum(struct graph *graph, const struct lazy *x, uint32_t axes) {
    return reduce(graph, x, REDUCE_SUM, axes, dtype_class(x->type.dtype), &(bool){false});
}

const struct lazy *drop_axes(struct graph *graph, const struct lazy *x, uint32_t axes) {
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = 0;
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (!(axes >> axis & 1))
            shape[rank++] = x->type.shape[axis];
    return lazy_reshape(graph, x, rank, shape);
}

static struct value finish(struct graph *graph, const struct lazy *kept, uint32_t axes,
                           struct value keepdims) {
    return array_value(to_flag(graph, keepdims, "keepdims") ? kept : drop_axes(graph, kept, axes));
}

const struct lazy *lazy_total(struct graph *graph, const struct lazy *x) {
    uint32_t axes = all_axes(x);
    return drop_axes(graph, lazy_sum(graph, x, axes), axes);
}

/* The elements that are not NaN. Null if the function skips none, or there can be no NaN. */
static const struct lazy *counted_mask(struct graph *graph, const struct lazy *x, int variant) {
    bool skips = variant & SKIPS_NAN && dtype_is_float(x->type.dtype);
    return skips ? lazy_apply(graph, OP_EQUAL, x, x) : NULL;
}

static const struct lazy *masked(struct graph *graph, const struct lazy *x,
                                 const struct lazy *counted, double filler) {
    return counted ? lazy_where(graph, counted, x,
                                lazy_constant(graph, x->type.dtype, real_value(filler)))
                   : x;
}

static struct value build_sum(struct graph *graph, const struct value *args, int variant) {
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes = to_axes(graph, args[1], x);
    enum reducer reducer = variant & REDUCER_MASK;
    bool identity = reducer == REDUCE_PROD;
    gpuops_dtype dtype = to_dtype(graph, args[2], 0);
    x = masked(graph, x, counted_mask(graph, x, variant), identity);
    if (dtype)
        x = lazy_cast(graph, x, dtype);
    else
        dtype = dtype_is_float(x->type.dtype) ? x->type.dtype : dtype_class(x->type.dtype);
    if (dtype == GPUOPS_BOOL)
        reducer = identity ? REDUCE_MIN : REDUCE_MAX;
    return finish(graph, reduce(graph, x, reducer, axes, dtype, &identity), axes, args[3]);
}

/* `initial` counts as one more element. At the dtype's far end it adds no work. */
static const struct lazy *extreme_with(struct graph *graph, const struct lazy *x, bool is_min,
                                       uint32_t axes, struct value initial) {
    if (!value_is_weak(initial))
        refuse(graph, "initial must be a plain number, not %s", describe(initial).text);
    gpuops_dtype dtype = x->type.dtype;
    const struct lazy *first = lazy_constant(graph, dtype, initial);
    const struct lazy *kept =
        reduce(graph, x, is_min ? REDUCE_MIN : REDUCE_MAX, axes, dtype, &is_min);
    if (!lazy_count(x))
        return lazy_broadcast(graph, first, kept->type.rank, kept->type.shape);
    bool is_identity =
        dtype_is_float(dtype)
            ? weak_real(initial) == (is_min ? INFINITY : -INFINITY)
            : initial.kind != VALUE_REAL &&
                  initial.integer == (is_min ? dtype_highest(dtype) : dtype_lowest(dtype));
    return is_identity ? kept : lazy_apply(graph, is_min ? OP_MINIMUM : OP_MAXIMUM, kept, first);
}

static struct value build_extreme(struct graph *graph, const struct value *args, int variant) {
    const struct lazy *x = to_array(graph, args[0]);
    enum reducer reducer = variant & REDUCER_MASK;
    bool is_min = reducer == REDUCE_MIN;
    if (!(variant & OVER_BOOL) &&
        (args[1].kind == VALUE_REAL || (args[1].kind == VALUE_ARRAY && args[1].array->type.rank)))
        refuse(graph, "the second argument is an axis; to compare two values use %s(a, b)",
               is_min ? "minimum" : "maximum");
    uint32_t axes = to_axes(graph, args[1], x);
    if (variant & TAKES_INITIAL && args[3].kind != VALUE_NONE)
        return finish(graph, extreme_with(graph, x, is_min, axes, args[3]), axes, args[2]);
    if (variant & OVER_BOOL)
        x = lazy_cast(graph, x, GPUOPS_BOOL);
    const struct lazy *counted = counted_mask(graph, x, variant);
    x = masked(graph, x, counted, is_min ? INFINITY : -INFINITY);
    x = reduce(graph, x, reducer, axes, x->type.dtype, variant & OVER_BOOL ? &is_min : NULL);
    if (counted)
        x = masked(graph, x, reduce(graph, counted, REDUCE_MAX, axes, GPUOPS_BOOL, NULL), NAN);
    return finish(graph, x, axes, args[2]);
}

static struct value build_position(struct graph *graph, const struct value *args, int variant) {
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes =
        args[1].kind == VALUE_NONE ? to_axes(graph, args[1], x) : 1U << to_axis(graph, args[1], x);
    return finish(graph, reduce(graph, x, (enum reducer)variant, axes, GPUOPS_I64, NULL), axes,
                  args[2]);
}

/* What the statistics work on. They compute in f32 or f64, and round once, to `dtype`. */
struct sample {
    const struct lazy *values, *counted;
    uint32_t axes;
    gpuops_dtype dtype;
};

static struct sample sample_of(struct graph *graph, const struct value *args, int variant) {
    const struct lazy *x = to_array(graph, args[0]);
    gpuops_dtype dtype = to_dtype(graph, args[2], dtype_as_float(x->type.dtype));
    if (!dtype_is_float(dtype))
        refuse(graph, "dtype must be a float, not %s", dtype_name(dtype));
    struct sample sample = {.axes = to_axes(graph, args[1], x), .dtype = dtype};
    sample.counted = counted_mask(graph, x, variant);
    sample.values = lazy_cast(graph, x, dtype_intermediate(dtype));
    return sample;
}

/* The sum of `terms` over their count, less `ddof`. */
static const struct lazy *average(struct graph *graph, const struct sample *sample,
                                  const struct lazy *terms, double ddof) {
    const struct lazy *total =
        lazy_sum(graph, masked(graph, terms, sample->counted, 0), sample->axes);
    if (!sample->counted) {
        double count = (double)reduced_count(terms, sample->axes);
        return lazy_apply_number(graph, OP_DIVIDE, total, real_value(fmax(count - ddof, 0)));
    }
    const struct lazy *count =
        lazy_cast(graph, lazy_sum(graph, sample->counted, sample->axes), total->type.dtype);
    count = lazy_apply_number(graph, OP_SUBTRACT, count, real_value(ddof));
    const struct lazy *is_defined = lazy_apply_number(graph, OP_GREATER, count, real_value(0));
    return masked(graph, lazy_apply(graph, OP_DIVIDE, total, count), is_defined, NAN);
}

static const struct lazy *mean(struct graph *graph, const struct sample *sample) {
    uint32_t detail = sample->axes << 1 | (sample->counted != NULL);
    const struct lazy *known = derived_find(sample->values, DERIVED_MEAN, detail);
    return known ? known
                 : derived_add(graph, sample->values, DERIVED_MEAN, detail,
                               average(graph, sample, sample->values, 0));
}

static struct value build_mean(struct graph *graph, const struct value *args, int variant) {
    struct sample sample = sample_of(graph, args, variant);
    return finish(graph, lazy_cast(graph, mean(graph, &sample), sample.dtype), sample.axes,
                  args[3]);
}

/* In two passes: the sum of squares in one would cancel badly. */
static struct value build_variance(struct graph *graph, const struct value *args, int variant) {
    struct sample sample = sample_of(graph, args, variant);
    double ddof = to_real(graph, args[3], "ddof");
    const struct lazy *x = lazy_apply(graph, OP_SUBTRACT, sample.values, mean(graph, &sample));
    x = average(graph, &sample, lazy_apply(graph, OP_MULTIPLY, x, x), ddof);
    if (variant & TAKES_ROOT)
        x = lazy_apply(graph, OP_SQRT, x, NULL);
    return finish(graph, lazy_cast(graph, x, sample.dtype), sample.axes, args[4]);
}

static struct value build_norm(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes = to_axes(graph, args[1], x);
    gpuops_dtype dtype = dtype_as_float(x->type.dtype);
    x = lazy_cast(graph, x, dtype_intermediate(dtype));
    x = lazy_apply(graph, OP_SQRT, lazy_sum(graph, lazy_apply(graph, OP_MULTIPLY, x, x), axes),
                   NULL);
    return finish(graph, lazy_cast(graph, x, dtype), axes, args[2]);
}

#define PLAIN "x, axis=None, *, keepdims=False"
#define TYPED "x, axis=None, dtype=None, *, keepdims=False"
#define WITH_DDOF "x, axis=None, dtype=None, *, ddof=0, keepdims=False"

const struct function reduction_functions[] = {
    FUNCTION("sum", TYPED, "the sum", .build = build_sum, .variant = REDUCE_SUM),
    FUNCTION("prod", TYPED, "the product", .build = build_sum, .variant = REDUCE_PROD),
    FUNCTION("mean", TYPED, "the mean", .build = build_mean),
    FUNCTION("var", WITH_DDOF, "the variance", .build = build_variance),
    FUNCTION("std", WITH_DDOF, "the standard deviation", .build = build_variance,
             .variant = TAKES_ROOT),
    FUNCTION("norm", "x, *, axis=None, keepdims=False", "the Euclidean norm", .build = build_norm),
    FUNCTION("min", PLAIN ", initial=None", "the least element", .build = build_extreme,
             .variant = REDUCE_MIN | TAKES_INITIAL),
    FUNCTION("max", PLAIN ", initial=None", "the greatest element", .build = build_extreme,
             .variant = REDUCE_MAX | TAKES_INITIAL),
    FUNCTION("any", PLAIN, "whether any element is true", .build = build_extreme,
             .variant = REDUCE_MAX | OVER_BOOL),
    FUNCTION("all", PLAIN, "whether every element is true", .build = build_extreme,
             .variant = REDUCE_MIN | OVER_BOOL),
    FUNCTION("argmin", PLAIN, "the index of the first least element", .build = build_position,
             .variant = REDUCE_ARGMIN),
    FUNCTION("argmax", PLAIN, "the index of the first greatest element", .build = build_position,
             .variant = REDUCE_ARGMAX),
    FUNCTION("nansum", TYPED, "sum, without NaNs", .build = build_sum,
             .variant = REDUCE_SUM | SKIPS_NAN),
    FUNCTION("nanprod", TYPED, "prod, without NaNs", .build = build_sum,
             .variant = REDUCE_PROD | SKIPS_NAN),
    FUNCTION("nanmean", TYPED, "mean, without NaNs", .build = build_mean, .variant = SKIPS_NAN),
    FUNCTION("nanvar", WITH_DDOF, "var, without NaNs", .build = build_variance,
             .variant = SKIPS_NAN),
    FUNCTION("nanstd", WITH_DDOF, "std, without NaNs", .build = build_variance,
             .variant = SKIPS_NAN | TAKES_ROOT),
    FUNCTION("nanmin", PLAIN, "min, without NaNs", .build = build_extreme,
             .variant = REDUCE_MIN | SKIPS_NAN),
    FUNCTION("nanmax", PLAIN, "max, without NaNs", .build = build_extreme,
             .variant = REDUCE_MAX | SKIPS_NAN),
    {0},
};
