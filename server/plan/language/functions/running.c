/* Running sums and products, and the differences of neighbours. */
#include "server/plan/language/functions/families.h"

const struct lazy *lazy_cumsum(struct graph *graph, const struct lazy *x, uint32_t axis) {
    struct step step = {STEP_SCAN, .scan = {.outer = lazy_span(x, 0, axis),
                                            .length = x->type.shape[axis],
                                            .inner = lazy_span(x, axis + 1, x->type.rank)}};
    step_bind_input(graph, &step, &step.scan.input, x);
    const struct lazy *sums = step_bind_output(graph, &step.scan.output, x->type);
    step_emit(graph, &step);
    return sums;
}

/* The running products of neighbouring pairs are every second result, and give the others. So the
 * work is linear, in four steps for each halving. */
static const struct lazy *products_by_pairs(struct graph *graph, const struct lazy *x,
                                            uint32_t axis) {
    int64_t length = x->type.shape[axis], pairs = length / 2, later = (length - 1) / 2;
    if (length == 1)
        return x;
    x = lazy_store(graph, x, ANY_MEMORY);
    const struct lazy *paired =
        lazy_apply(graph, OP_MULTIPLY, lazy_stepped_slice(graph, x, axis, 0, pairs, 2),
                   lazy_stepped_slice(graph, x, axis, 1, pairs, 2));
    const struct lazy *odd = products_by_pairs(graph, paired, axis);
    const struct lazy *even = lazy_apply(graph, OP_MULTIPLY, lazy_slice(graph, odd, axis, 0, later),
                                         lazy_stepped_slice(graph, x, axis, 2, later, 2));
    const struct lazy *result = lazy_output(graph, x->type);
    lazy_write(graph, lazy_slice(graph, x, axis, 0, 1), lazy_slice(graph, result, axis, 0, 1));
    lazy_write(graph, odd, lazy_stepped_slice(graph, result, axis, 1, pairs, 2));
    if (later)
        lazy_write(graph, even, lazy_stepped_slice(graph, result, axis, 2, later, 2));
    return result;
}

/* x * 2 ** exponents, for whole exponents. It takes three factors to cover the range of f64 from
 * end to end. */
static const struct lazy *scaled(struct graph *graph, const struct lazy *x,
                                 const struct lazy *exponents) {
    exponents = lazy_apply_number(graph, OP_MAXIMUM, exponents, integer_value(-3000));
    exponents = lazy_apply_number(graph, OP_MINIMUM, exponents, integer_value(3000));
    const struct lazy *third = lazy_apply(
        graph, OP_TRUNC, lazy_apply_number(graph, OP_DIVIDE, exponents, integer_value(3)), NULL);
    const struct lazy *factor = lazy_apply(graph, OP_EXP2, third, NULL);
    const struct lazy *rest =
        lazy_apply(graph, OP_SUBTRACT, exponents,
                   lazy_apply_number(graph, OP_MULTIPLY, third, integer_value(2)));
    x = lazy_apply(graph, OP_MULTIPLY, lazy_apply(graph, OP_MULTIPLY, x, factor), factor);
    return lazy_apply(graph, OP_MULTIPLY, x, lazy_apply(graph, OP_EXP2, rest, NULL));
}

/* The product of a run in the middle may overflow where no running product does, as in
 * 0, 1, 2, ... So each element is first scaled by the power of 2 that keeps its running product
 * near 1, which loses nothing. */
static const struct lazy *float_products(struct graph *graph, const struct lazy *x, uint32_t axis) {
    x = lazy_store(graph, lazy_cast(graph, x, GPUOPS_F64), DEVICE_MEMORY);
    const struct lazy *logs = lazy_apply(graph, OP_LOG2, lazy_apply(graph, OP_ABS, x, NULL), NULL);
    const struct lazy *zero = lazy_constant(graph, GPUOPS_F64, integer_value(0));
    logs = lazy_where(graph, lazy_apply(graph, OP_ISFINITE, logs, NULL), logs, zero);
    const struct lazy *exponents = lazy_apply(graph, OP_RINT, lazy_cumsum(graph, logs, axis), NULL);
    struct array_type first = x->type;
    first.shape[axis] = 1;
    const struct lazy *earlier[] = {lazy_broadcast(graph, zero, first.rank, first.shape),
                                    lazy_slice(graph, exponents, axis, 0, x->type.shape[axis] - 1)};
    const struct lazy *changes =
        lazy_apply(graph, OP_SUBTRACT, lazy_join(graph, earlier, 2, axis, false), exponents);
    return scaled(graph, products_by_pairs(graph, scaled(graph, x, changes), axis), exponents);
}

static struct value build_running(struct graph *graph, const struct value *args, int multiplies) {
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axis = to_axis_or_flatten(graph, args[1], &x);
    gpuops_dtype own = x->type.dtype;
    gpuops_dtype dtype = to_dtype(graph, args[2], dtype_is_float(own) ? own : dtype_class(own));
    x = lazy_cast(graph, x, dtype);
    if (!lazy_count(x))
        return array_value(x);
    if (multiplies)
        x = dtype_is_float(dtype) ? float_products(graph, x, axis)
                                  : products_by_pairs(graph, x, axis);
    else
        x = lazy_cumsum(
            graph, lazy_cast(graph, x, dtype_size(dtype) < 4 ? dtype_class(dtype) : dtype), axis);
    return array_value(lazy_cast(graph, x, dtype));
}

static struct value build_diff(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t times = to_integer(graph, args[1], "n");
    uint32_t axis = to_axis(graph, args[2], x);
    if (times < 0)
        refuse(graph, "n cannot be negative");
    for (; times && x->type.shape[axis]; times--) {
        int64_t length = x->type.shape[axis] - 1;
        const struct lazy *later = lazy_slice(graph, x, axis, 1, length);
        x = lazy_apply(graph, x->type.dtype == GPUOPS_BOOL ? OP_NOT_EQUAL : OP_SUBTRACT, later,
                       lazy_slice(graph, x, axis, 0, length));
    }
    return array_value(x);
}

const struct function running_functions[] = {
    FUNCTION("cumsum", "x, axis=None, dtype=None", "the running sum", .build = build_running),
    FUNCTION("cumprod", "x, axis=None, dtype=None", "the running product", .build = build_running,
             .variant = true),
    FUNCTION("diff", "x, n=1, axis=-1", "the differences of neighbours", .build = build_diff),
    {0},
};
