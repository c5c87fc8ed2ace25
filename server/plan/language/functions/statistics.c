/* Medians, quantiles and covariances. */
#include "server/plan/language/functions/families.h"

#include <math.h>

/* The axes whose bits are set, merged into the last axis and sorted. */
static const struct lazy *sorted_samples(struct graph *graph, const struct lazy *x, uint32_t axes) {
    uint32_t order[GPUOPS_MAX_RANK] = {0}, count = 0;
    int64_t shape[GPUOPS_MAX_RANK + 1];
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (!(axes >> axis & 1)) {
            shape[count] = x->type.shape[axis];
            order[count++] = axis;
        }
    uint32_t kept = count;
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (axes >> axis & 1)
            order[count++] = axis;
    x = lazy_permute(graph, x, order);
    shape[kept] = lazy_span(x, kept, count);
    return lazy_sort(graph, lazy_reshape(graph, x, kept + 1, shape));
}

/* NaN for each row of `sorted` that has one, which a sort puts last. `picked` has the same axes,
 * with another length for the last. */
static const struct lazy *unless_nan(struct graph *graph, const struct lazy *picked,
                                     const struct lazy *sorted) {
    if (!dtype_is_float(sorted->type.dtype))
        return picked;
    uint32_t axis = sorted->type.rank - 1;
    const struct lazy *last = lazy_slice(graph, sorted, axis, sorted->type.shape[axis] - 1, 1);
    last = lazy_cast(graph, last, picked->type.dtype);
    return lazy_where(graph, lazy_apply(graph, OP_ISNAN, last, NULL), last, picked);
}

/* `type` has the result's leading axes. Those of `x` follow, without the reduced ones unless they
 * are kept. */
static struct value shaped(struct graph *graph, const struct lazy *result, struct array_type type,
                           const struct lazy *x, uint32_t axes, struct value keepdims) {
    int64_t shape[2 * GPUOPS_MAX_RANK];
    memcpy(shape, type.shape, sizeof type.shape);
    bool keeps = to_flag(graph, keepdims, "keepdims");
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (keeps || !(axes >> axis & 1))
            shape[type.rank++] = axes >> axis & 1 ? 1 : x->type.shape[axis];
    return array_value(lazy_reshape(graph, result, type.rank, shape));
}

static struct value build_median(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *median;
    uint32_t axes = to_axes(graph, args[1], x);
    const struct lazy *sorted = sorted_samples(graph, x, axes);
    struct array_type type = sorted->type;
    uint32_t last = type.rank - 1;
    int64_t length = type.shape[last];
    type.dtype = dtype_as_float(type.dtype);
    type.shape[last] = 1;
    if (!length) {
        median = lazy_filled(graph, type, real_value(NAN));
    } else {
        const struct lazy *wide = lazy_cast(graph, sorted, GPUOPS_F64);
        const struct lazy *low = lazy_slice(graph, wide, last, (length - 1) / 2, 1);
        const struct lazy *high = lazy_slice(graph, wide, last, length / 2, 1);
        const struct lazy *sum = lazy_apply(graph, OP_ADD, low, high);
        /* Where the sum overflows, the halves are exact. */
        const struct lazy *half = lazy_constant(graph, GPUOPS_F64, real_value(0.5));
        median = lazy_where(graph, lazy_apply(graph, OP_ISINF, sum, NULL),
                            lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, low, half),
                                       lazy_apply(graph, OP_MULTIPLY, high, half)),
                            lazy_apply(graph, OP_MULTIPLY, sum, half));
        median = unless_nan(graph, lazy_cast(graph, median, type.dtype), sorted);
    }
    return shaped(graph, median, (struct array_type){0}, x, axes, args[2]);
}

enum method {
    METHOD_LINEAR,
    METHOD_MIDPOINT,
    METHOD_LOWER,
    METHOD_HIGHER,
    METHOD_NEAREST,
};

static bool holds_only_plain_numbers(struct value value) {
    for (size_t i = 0; value_is_sequence(value) && i < value.sequence->count; i++)
        if (!value_is_weak(value.sequence->items[i]))
            return false;
    return value.kind != VALUE_ARRAY;
}

/* `q` as a vector of f64 from 0 to 1, where `whole` stands for 1. */
static const struct lazy *to_fractions(struct graph *graph, struct value q, int whole) {
    const char *message = whole == 1 ? "q must be from 0 to 1" : "q must be from 0 to 100";
    const struct lazy *given = lazy_flatten(graph, to_array_of(graph, q, GPUOPS_F64));
    if (holds_only_plain_numbers(q)) {
        for (int64_t i = 0; i < lazy_count(given); i++) {
            double number = weak_real(value_is_weak(q) ? q : q.sequence->items[i]);
            if (!(number >= 0 && number <= whole))
                refuse(graph, "%s, not %g", message, number);
        }
    } else {
        const struct lazy *is_valid =
            lazy_apply(graph, OP_BITWISE_AND,
                       lazy_apply_number(graph, OP_GREATER_EQUAL, given, integer_value(0)),
                       lazy_apply_number(graph, OP_LESS_EQUAL, given, integer_value(whole)));
        probe_check(graph, lazy_apply(graph, OP_LOGICAL_NOT, is_valid, NULL), message);
    }
    return lazy_apply_number(graph, OP_DIVIDE, given, integer_value(whole));
}

static const struct lazy *at_places(struct graph *graph, const struct lazy *sorted,
                                    const struct lazy *places, enum opcode rounding) {
    places = lazy_cast(graph, lazy_apply(graph, rounding, places, NULL), GPUOPS_I64);
    return lazy_take(graph, sorted, sorted->type.rank - 1, places);
}

/* From the nearer end, so that the result never decreases as the fraction grows. Beside an infinite
 * end, the distance is of no use. */
static const struct lazy *between(struct graph *graph, const struct lazy *low,
                                  const struct lazy *high, const struct lazy *fraction) {
    const struct lazy *one = lazy_constant(graph, GPUOPS_F64, integer_value(1));
    const struct lazy *distance = lazy_apply(graph, OP_SUBTRACT, high, low);
    const struct lazy *rest = lazy_apply(graph, OP_SUBTRACT, one, fraction);
    const struct lazy *upwards =
        lazy_apply(graph, OP_ADD, low, lazy_apply(graph, OP_MULTIPLY, distance, fraction));
    const struct lazy *downwards =
        lazy_apply(graph, OP_SUBTRACT, high, lazy_apply(graph, OP_MULTIPLY, distance, rest));
    const struct lazy *weighted =
        lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, low, rest),
                   lazy_apply(graph, OP_MULTIPLY, high, fraction));
    const struct lazy *result =
        lazy_where(graph, lazy_apply(graph, OP_LESS, fraction, rest), upwards, downwards);
    result = lazy_where(graph, lazy_apply(graph, OP_ISFINITE, distance, NULL), result, weighted);
    return lazy_where(graph, lazy_apply(graph, OP_EQUAL, low, high), low, result);
}

static struct value build_quantile(struct graph *graph, const struct value *args, int whole) {
    static const char *const methods[] = {"linear", "midpoint", "lower", "higher", "nearest", NULL};
    static const enum opcode roundings[] = {
        [METHOD_LOWER] = OP_FLOOR, [METHOD_HIGHER] = OP_CEIL, [METHOD_NEAREST] = OP_RINT};
    const struct lazy *x = to_array(graph, args[0]), *result;
    struct value q = to_operand(graph, args[1]);
    uint32_t axes = to_axes(graph, args[2], x);
    enum method method = (enum method)to_choice(graph, args[3], "method", methods);
    const struct lazy *sorted = sorted_samples(graph, x, axes);
    uint32_t last = sorted->type.rank - 1;
    if (!sorted->type.shape[last])
        refuse(graph, "has no value over an empty axis, as in shape %s", SHAPE_OF(x));
    const struct lazy *places =
        lazy_apply_number(graph, OP_MULTIPLY, to_fractions(graph, args[1], whole),
                          integer_value(sorted->type.shape[last] - 1));
    if (method >= METHOD_LOWER) {
        result = at_places(graph, sorted, places, roundings[method]);
    } else {
        const struct lazy *fraction =
            method == METHOD_MIDPOINT
                ? lazy_constant(graph, GPUOPS_F64, real_value(0.5))
                : lazy_apply(graph, OP_SUBTRACT, places, lazy_apply(graph, OP_FLOOR, places, NULL));
        const struct lazy *low =
            lazy_cast(graph, at_places(graph, sorted, places, OP_FLOOR), GPUOPS_F64);
        const struct lazy *high =
            lazy_cast(graph, at_places(graph, sorted, places, OP_CEIL), GPUOPS_F64);
        gpuops_dtype dtype = common_dtype((struct value[]){array_value(x), q, real_value(0)}, 3);
        result = lazy_cast(graph, between(graph, low, high, fraction), dtype);
    }
    result = lazy_move_axis(graph, unless_nan(graph, result, sorted), last, 0);
    return shaped(graph, result, value_is_weak(q) ? (struct array_type){0} : q.array->type, x, axes,
                  args[4]);
}

/* A matrix of f64, with a row for each variable. */
static const struct lazy *to_variables(struct graph *graph, struct value value, bool in_rows) {
    const struct lazy *x = to_array_of(graph, value, GPUOPS_F64);
    if (x->type.rank > 2)
        refuse(graph, "needs a vector or a matrix, not shape %s", SHAPE_OF(x));
    if (x->type.rank < 2)
        return lazy_reshape(graph, x, 2, (int64_t[]){1, lazy_count(x)});
    return in_rows ? x : lazy_move_axis(graph, x, 0, 1);
}

static struct value build_covariance(struct graph *graph, const struct value *args,
                                     int correlates) {
    bool in_rows = to_flag(graph, args[2], "rowvar");
    int64_t ddof = correlates                   ? 1
                   : args[4].kind == VALUE_NONE ? !to_flag(graph, args[3], "bias")
                                                : to_integer(graph, args[4], "ddof");
    const struct lazy *x = to_variables(graph, args[0], in_rows);
    if (args[1].kind != VALUE_NONE)
        x = lazy_join(graph, (const struct lazy *[]){x, to_variables(graph, args[1], in_rows)}, 2,
                      0, false);
    int64_t count = x->type.shape[1];
    const struct lazy *means =
        lazy_apply_number(graph, OP_DIVIDE, lazy_sum(graph, x, 1 << 1), integer_value(count));
    x = lazy_apply(graph, OP_SUBTRACT, x, means);
    if (lazy_count(x))
        x = lazy_store_with_last(graph, x, in_rows);
    const struct lazy *result =
        lazy_apply_number(graph, OP_DIVIDE, lazy_matmul(graph, x, lazy_move_axis(graph, x, 0, 1)),
                          integer_value(MAX(count - ddof, 0)));
    if (correlates) {
        const struct lazy *deviations =
            lazy_apply(graph, OP_SQRT, lazy_diagonal(graph, result, 0), NULL);
        result = lazy_apply(graph, OP_DIVIDE, result, lazy_insert_axis(graph, deviations, 1));
        result = lazy_apply(graph, OP_DIVIDE, result, deviations);
        result = lazy_apply_number(graph, OP_MAXIMUM, result, integer_value(-1));
        result = lazy_apply_number(graph, OP_MINIMUM, result, integer_value(1));
    }
    return array_value(lazy_count(result) == 1 ? drop_axes(graph, result, 3) : result);
}

#define QUANTILE "x, q, axis=None, *, method=\"linear\", keepdims=False"

const struct function statistics_functions[] = {
    FUNCTION("median", "x, axis=None, *, keepdims=False", "the middle value",
             .build = build_median),
    FUNCTION("quantile", QUANTILE, "the value that a fraction q of x lies below",
             .build = build_quantile, .variant = 1),
    FUNCTION("percentile", QUANTILE, "quantile, with q in percent", .build = build_quantile,
             .variant = 100),
    FUNCTION("cov", "m, y=None, rowvar=True, bias=False, ddof=None", "the covariances of the rows",
             .build = build_covariance),
    FUNCTION("corrcoef", "x, y=None, rowvar=True", "Pearson's correlations of the rows",
             .build = build_covariance, .variant = true),
    {0},
};
