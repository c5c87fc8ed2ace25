/* Functions that count into bins: bincount and histogram. */
#include "server/plan/language/functions/families.h"

#include "kernels/scalar.h"

#include <math.h>

/* Null for none. */
static const struct lazy *to_weights(struct graph *graph, struct value value,
                                     const struct lazy *x) {
    if (value.kind == VALUE_NONE)
        return NULL;
    const struct lazy *weights = to_array(graph, value);
    struct array_type type = weights->type;
    type.dtype = x->type.dtype;
    if (!array_type_equal(&type, &x->type))
        refuse(graph, "weights of shape %s do not match shape %s", SHAPE_OF(weights), SHAPE_OF(x));
    return weights;
}

/* `edges` and `weights` may be null. */
static const struct lazy *count_into_bins(struct graph *graph, const struct lazy *x, int64_t bins,
                                          const struct lazy *edges, const struct lazy *weights) {
    struct array_type type = checked_type(graph, weights ? GPUOPS_F64 : GPUOPS_I64, 1, &bins);
    if (!lazy_count(x) || !bins)
        return lazy_filled(graph, type, integer_value(0));
    struct step step = {STEP_HISTOGRAM, .histogram = {.length = lazy_count(x), .bins = bins}};
    step_bind_input(graph, &step, &step.histogram.input, x);
    if (edges)
        step_bind_input(graph, &step, &step.histogram.edges, edges);
    if (weights)
        step_bind_input(graph, &step, &step.histogram.weights,
                        lazy_cast(graph, weights, GPUOPS_F64));
    const struct lazy *counts = step_bind_output(graph, &step.histogram.output, type);
    step_emit(graph, &step);
    return counts;
}

static const struct lazy *extreme(struct graph *graph, const struct lazy *x, enum reducer reducer) {
    x = lazy_reduce(graph, x, reducer, all_axes(x), x->type.dtype);
    return lazy_reshape(graph, x, 0, x->type.shape);
}

static struct value build_bincount(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    if (x->type.rank != 1 || (dtype_is_float(x->type.dtype) && lazy_count(x)))
        refuse(graph, "needs a vector of integers, not %s", describe(array_value(x)).text);
    const struct lazy *weights = to_weights(graph, args[1], x);
    int64_t bins = to_integer(graph, args[2], "minlength");
    if (bins < 0)
        refuse(graph, "minlength cannot be negative");
    x = lazy_cast(graph, x, GPUOPS_I64);
    if (lazy_count(x)) {
        size_t lowest_probe = probe_ask(graph, extreme(graph, x, REDUCE_MIN));
        int64_t highest = probe_answer(graph, probe_ask(graph, extreme(graph, x, REDUCE_MAX)));
        int64_t lowest = probe_answer(graph, lowest_probe);
        if (lowest < 0)
            refuse(graph, "cannot count a negative value, such as %" PRId64, lowest);
        bins = MAX(bins, MIN(highest, INT64_MAX - 1) + 1);
    }
    return array_value(count_into_bins(graph, x, bins, NULL, weights));
}

static void check_range(struct graph *graph, const struct value *ends) {
    static const char message[] = "the range must be finite and ascending; for data with NaN or "
                                  "infinity, give one";
    if (value_is_weak(ends[0]) && value_is_weak(ends[1])) {
        double low = weak_real(ends[0]), high = weak_real(ends[1]);
        if (!isfinite(low) || !isfinite(high) || low > high)
            refuse(graph, "the range (%g, %g) is not finite and ascending", low, high);
        return;
    }
    const struct lazy *low = to_array_of(graph, ends[0], GPUOPS_F64);
    const struct lazy *width =
        lazy_apply(graph, OP_SUBTRACT, to_array_of(graph, ends[1], GPUOPS_F64), low);
    const struct lazy *is_finite = lazy_apply(graph, OP_ISFINITE, width, NULL);
    const struct lazy *is_sound =
        lazy_apply(graph, OP_BITWISE_AND, is_finite,
                   lazy_apply_number(graph, OP_GREATER_EQUAL, width, real_value(0)));
    probe_check(graph, lazy_apply(graph, OP_LOGICAL_NOT, is_sound, NULL), message);
}

static const struct lazy *neighbours(struct graph *graph, enum opcode opcode,
                                     const struct lazy *edges) {
    int64_t bins = lazy_count(edges) - 1;
    const struct lazy *upper = lazy_slice(graph, edges, 0, 1, bins);
    return lazy_apply(graph, opcode, upper, lazy_slice(graph, edges, 0, 0, bins));
}

static double rounded_to(gpuops_dtype dtype, double value) {
    return scalar_to_double(class_of(dtype), scalar_cast(dtype, GPUOPS_F64, scalar_f64(value)));
}

/* Whether the text alone shows that a bin is some units in the last place wide. */
static bool has_wide_bins(const struct value *ends, int64_t bins, gpuops_dtype dtype) {
    if (!value_is_weak(ends[0]) || !value_is_weak(ends[1]))
        return false;
    double low = weak_real(ends[0]), high = weak_real(ends[1]);
    double largest = rounded_to(dtype, fmax(fabs(low), fabs(high)));
    return rounded_to(dtype, largest + (high - low) / (double)bins / 8) > largest;
}

static void check_computed_edges(struct graph *graph, const struct lazy *edges) {
    static const char message[] = "the dtype cannot hold that many distinct, finite edges in "
                                  "this range; use fewer bins or a wider dtype, or give the edges";
    const struct lazy *is_empty =
        lazy_apply(graph, OP_LOGICAL_NOT, neighbours(graph, OP_GREATER, edges), NULL);
    const struct lazy *is_infinite =
        neighbours(graph, OP_BITWISE_OR, lazy_apply(graph, OP_ISINF, edges, NULL));
    probe_check(graph, lazy_apply(graph, OP_BITWISE_OR, is_empty, is_infinite), message);
}

static const struct lazy *even_edges(struct graph *graph, const struct lazy *x, int64_t bins,
                                     struct value range) {
    if (bins < 1)
        refuse(graph, "bins must be at least 1, not %" PRId64, bins);
    struct value ends[3] = {integer_value(0), integer_value(1), array_value(x)};
    if (range.kind != VALUE_NONE && length_of(graph, range) != 2)
        refuse(graph, "range must be (low, high), not %s", describe(range).text);
    for (int i = 0; i < 2; i++) {
        if (range.kind != VALUE_NONE)
            ends[i] = to_operand(graph, subscript(graph, range, integer_value(i)));
        else if (lazy_count(x))
            ends[i] = array_value(extreme(graph, x, i ? REDUCE_MAX : REDUCE_MIN));
        if (ends[i].kind == VALUE_ARRAY && ends[i].array->type.rank)
            refuse(graph, "an end of the range must be a number, not %s", describe(ends[i]).text);
    }
    check_range(graph, ends);

    gpuops_dtype working = dtype_as_float(common_dtype(ends, 2));
    const struct lazy *low = to_array_of(graph, ends[0], working);
    const struct lazy *high = to_array_of(graph, ends[1], working);
    /* An empty range is widened by a half each way. */
    const struct lazy *margin = lazy_cast(graph, lazy_apply(graph, OP_EQUAL, low, high), working);
    margin = lazy_apply_number(graph, OP_MULTIPLY, margin, real_value(0.5));
    low = lazy_apply(graph, OP_SUBTRACT, low, margin);
    high = lazy_apply(graph, OP_ADD, high, margin);
    gpuops_dtype dtype = dtype_as_float(common_dtype(ends, 3));
    const struct lazy *edges =
        lazy_cast(graph, lazy_linspace(graph, low, high, bins + 1, true), dtype);
    if (!has_wide_bins(ends, bins, dtype)) {
        edges = lazy_store(graph, edges, DEVICE_MEMORY);
        check_computed_edges(graph, edges);
    }
    return edges;
}

/* Integers as `dtype`, which is the edges' class. Those that it cannot hold are outside the edges,
 * and so is its highest value, which stands in for them. */
static const struct lazy *fitted_to_edges(struct graph *graph, const struct lazy *x,
                                          const struct lazy *edges, gpuops_dtype dtype) {
    if (dtype_promote(x->type.dtype, dtype) == dtype)
        return lazy_cast(graph, x, dtype);
    const struct lazy *highest = lazy_constant(graph, dtype, integer_value(dtype_highest(dtype)));
    const struct lazy *is_outside =
        lazy_apply_number(graph, OP_LESS, lazy_cast(graph, x, GPUOPS_I64), integer_value(0));
    const struct lazy *last = lazy_slice(graph, edges, 0, lazy_count(edges) - 1, 1);
    const struct lazy *reaches =
        lazy_apply(graph, OP_EQUAL, lazy_cast(graph, last, dtype), highest);
    probe_check(graph, lazy_apply(graph, OP_BITWISE_AND, is_outside, reaches),
                "no dtype holds both the data and these edges; convert one of them");
    return lazy_where(graph, is_outside, highest, lazy_cast(graph, x, dtype));
}

/* i64 or u64 as i64, in the same order. */
static const struct lazy *signed_keys(struct graph *graph, const struct lazy *x) {
    if (x->type.dtype == GPUOPS_U64)
        x = lazy_apply_number(graph, OP_BITWISE_XOR, x, integer_value((wide_int)1 << 63));
    return lazy_cast(graph, x, GPUOPS_I64);
}

/* Gives both the dtype that the step compares in. Integers stay exact. */
static void make_comparable(struct graph *graph, const struct lazy **x, const struct lazy **edges) {
    gpuops_dtype own = (*x)->type.dtype, other = (*edges)->type.dtype;
    if (dtype_is_float(own) || dtype_is_float(other) ||
        MAX(dtype_size(own), dtype_size(other)) < 8) {
        gpuops_dtype real = dtype_class(dtype_as_float(dtype_promote(own, other)));
        *x = lazy_cast(graph, *x, real);
        *edges = lazy_cast(graph, *edges, real);
        return;
    }
    gpuops_dtype integer = dtype_class(other);
    *x = signed_keys(graph, fitted_to_edges(graph, *x, *edges, integer));
    *edges = signed_keys(graph, lazy_cast(graph, *edges, integer));
}

/* In the weights' dtype. The step adds in f64, so 64-bit integers go through it in parts. */
static const struct lazy *sum_weights_in_bins(struct graph *graph, const struct lazy *x,
                                              const struct lazy *edges,
                                              const struct lazy *weights) {
    enum {
        PART_BITS = 22
    };
    gpuops_dtype dtype = weights->type.dtype;
    int64_t bins = lazy_count(edges) - 1;
    if (dtype_is_float(dtype) || dtype_size(dtype) < 8)
        return lazy_cast(graph, count_into_bins(graph, x, bins, edges, weights), dtype);
    const struct lazy *total = NULL;
    for (int shift = 0; shift < 64; shift += PART_BITS) {
        const struct lazy *part =
            lazy_apply_number(graph, OP_RIGHT_SHIFT, weights, integer_value(shift));
        part = lazy_apply_number(graph, OP_BITWISE_AND, part, integer_value((1 << PART_BITS) - 1));
        part = lazy_cast(graph, count_into_bins(graph, x, bins, edges, part), dtype);
        part = lazy_apply_number(graph, OP_LEFT_SHIFT, part, integer_value(shift));
        total = total ? lazy_apply(graph, OP_ADD, total, part) : part;
    }
    return total;
}

/* As f64. Edges ascend, so u64 holds the difference of any two integers. */
static const struct lazy *bin_widths(struct graph *graph, const struct lazy *edges) {
    edges = lazy_cast(graph, edges, dtype_is_float(edges->type.dtype) ? GPUOPS_F64 : GPUOPS_U64);
    return lazy_cast(graph, neighbours(graph, OP_SUBTRACT, edges), GPUOPS_F64);
}

static struct value build_histogram(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *edges;
    const struct lazy *weights = to_weights(graph, args[4], x);
    if (value_is_sequence(args[1]) || (args[1].kind == VALUE_ARRAY && args[1].array->type.rank)) {
        edges = to_array(graph, args[1]);
        if (edges->type.rank != 1 || !lazy_count(edges))
            refuse(graph, "bins must be a count or a vector of edges, not shape %s",
                   SHAPE_OF(edges));
        const struct lazy *ascends = neighbours(graph, OP_GREATER_EQUAL, edges);
        probe_check(graph, lazy_apply(graph, OP_LOGICAL_NOT, ascends, NULL),
                    "the edges of the bins must ascend");
    } else {
        edges = even_edges(graph, x, to_integer(graph, args[1], "bins"), args[2]);
    }
    const struct lazy *compared = edges;
    make_comparable(graph, &x, &compared);
    bool is_density = args[3].kind != VALUE_NONE && to_flag(graph, args[3], "density");
    const struct lazy *counts =
        weights && !is_density
            ? sum_weights_in_bins(graph, x, compared, weights)
            : count_into_bins(graph, x, lazy_count(edges) - 1, compared, weights);
    if (is_density) {
        counts = lazy_cast(graph, counts, GPUOPS_F64);
        const struct lazy *total = lazy_total(graph, counts);
        counts = lazy_apply(graph, OP_DIVIDE, counts, bin_widths(graph, edges));
        counts = lazy_apply(graph, OP_DIVIDE, counts, total);
    }
    return pair_value(graph, counts, edges);
}

const struct function counting_functions[] = {
    FUNCTION("bincount", "x, weights=None, minlength=0", "how often each integer occurs",
             .build = build_bincount),
    FUNCTION("histogram", "x, bins=10, range=None, density=False, weights=None", "(counts, edges)",
             .build = build_histogram, .width = 2),
    {0},
};
