/* Functions that make an array from numbers. */
#include "server/plan/language/functions/families.h"

#include <math.h>

static struct value build_full(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = to_integers(graph, args[0], "a length", shape);
    gpuops_dtype dtype = to_dtype(graph, args[2], 0);
    const struct lazy *filler =
        dtype ? to_array_of(graph, args[1], dtype) : to_array(graph, args[1]);
    return array_value(lazy_broadcast(graph, filler, rank, shape));
}

static struct value build_full_like(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct array_type *type = &to_array(graph, args[0])->type;
    const struct lazy *filler = to_array_of(graph, args[1], to_dtype(graph, args[2], type->dtype));
    return array_value(lazy_broadcast(graph, filler, type->rank, type->shape));
}

static struct value to_number(struct graph *graph, struct value value, const char *what) {
    if (value.kind == VALUE_REAL || value.kind == VALUE_INTEGER)
        return value;
    if (value.kind == VALUE_ARRAY && !dtype_is_integer(value.array->type.dtype))
        refuse(graph, "%s must be a plain number, not %s", what, describe(value).text);
    return integer_value(to_wide_integer(graph, value, what));
}

/* With a fraction, NumPy rounds the step and the length follows the unrounded one. */
static struct value whole_number(struct graph *graph, struct value number, const char *what) {
    if (number.kind != VALUE_REAL)
        return number;
    if (!(fabs(number.real) <= 0x1p64) || number.real != floor(number.real))
        refuse(graph, "%s must be a whole number for an integer dtype, not %g", what, number.real);
    return integer_value((wide_int)number.real);
}

static int64_t arange_length(struct graph *graph, struct value start, struct value stop,
                             struct value step, enum opcode division) {
    struct value behind = weak_operate(&graph->space, OP_SUBTRACT, start, stop);
    double length = -floor(weak_real(weak_operate(&graph->space, division, behind, step)));
    if (!(length <= (double)MAX_ARRAY_BYTES))
        refuse_past_limit(graph, "cannot make %g elements", length);
    /* The quotient may round to 0. */
    bool has_first = weak_real(step) > 0 ? weak_real(behind) < 0 : weak_real(behind) > 0;
    return (int64_t)fmax(length, has_first);
}

static bool fits_i64(wide_int integer) {
    return integer >= INT64_MIN && integer <= INT64_MAX;
}

static struct value build_arange(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct workspace *space = &graph->space;
    bool has_start = args[1].kind != VALUE_NONE, has_step = args[2].kind != VALUE_NONE;
    struct value start = has_start ? to_number(graph, args[0], "start") : integer_value(0);
    struct value stop = to_number(graph, args[has_start], "stop");
    struct value step = has_step ? to_number(graph, args[2], "step") : integer_value(1);
    if (weak_real(step) == 0)
        refuse(graph, "step cannot be zero");
    gpuops_dtype asked = to_dtype(graph, args[3], 0);
    gpuops_dtype dtype = common_dtype((struct value[]){start, stop, step}, 3);
    enum opcode division = dtype == GPUOPS_F64 ? OP_DIVIDE : OP_FLOOR_DIVIDE;
    if (asked && dtype_is_integer(asked)) {
        start = whole_number(graph, start, "start");
        step = whole_number(graph, step, "step");
        dtype = start.integer > INT64_MAX && step.integer > 0 ? GPUOPS_U64 : GPUOPS_I64;
    }
    int64_t length = arange_length(graph, start, stop, step, division);
    /* Only an integer dtype that was asked for may wrap. */
    if (dtype == GPUOPS_I64 && length && (!asked || dtype_is_float(asked)) &&
        !(fits_i64(start.integer) && fits_i64(step.integer) &&
          fits_i64(start.integer + (length - 1) * step.integer))) {
        if (!asked)
            refuse(graph, "the values are out of range for i64; give a dtype");
        dtype = GPUOPS_F64;
    }

    const struct lazy *x = lazy_cast(graph, lazy_iota(graph, length), dtype);
    /* NumPy steps by the difference of the first two elements, as they round. */
    step = length > 1
               ? weak_operate(space, OP_SUBTRACT, weak_operate(space, OP_ADD, start, step), start)
               : integer_value(0);
    if (has_step || (has_start && dtype == GPUOPS_F64))
        x = lazy_apply_number(graph, OP_MULTIPLY, x, step);
    if (has_start)
        x = lazy_apply_number(graph, OP_ADD, x, start);
    return array_value(lazy_cast(graph, x, asked ? asked : dtype));
}

const struct lazy *lazy_linspace(struct graph *graph, const struct lazy *start,
                                 const struct lazy *stop, int64_t count, bool endpoint) {
    int64_t steps = MAX(count - endpoint, 1);
    const struct lazy *iota = lazy_iota(graph, count);
    gpuops_dtype dtype = start->type.dtype;
    /* Where the distance between the ends overflows, all is computed at half its size. */
    const struct lazy *overflows =
        lazy_apply(graph, OP_ISINF, lazy_apply(graph, OP_SUBTRACT, stop, start), NULL);
    const struct lazy *scale =
        lazy_where(graph, overflows, lazy_constant(graph, dtype, real_value(0.5)),
                   lazy_constant(graph, dtype, real_value(1)));
    const struct lazy *low = lazy_apply(graph, OP_MULTIPLY, start, scale);
    const struct lazy *distance =
        lazy_apply(graph, OP_SUBTRACT, lazy_apply(graph, OP_MULTIPLY, stop, scale), low);
    const struct lazy *step = lazy_apply_number(graph, OP_DIVIDE, distance, integer_value(steps));
    const struct lazy *x = lazy_apply(graph, OP_MULTIPLY, lazy_cast(graph, iota, dtype), step);
    x = lazy_apply(graph, OP_ADD, x, low);
    x = lazy_where(graph, overflows, lazy_apply(graph, OP_ADD, x, x), x);
    return lazy_where(graph, lazy_apply_number(graph, OP_EQUAL, iota, integer_value(steps)), stop,
                      x);
}

static void check_exact_in_f64(struct graph *graph, struct value end) {
    static const char message[] = "f64 cannot hold integers beyond 2 ** 53; write start + "
                                  "linspace(0, stop - start, num, dtype=i64)";
    const wide_int limit = (wide_int)1 << 53;
    if (end.kind == VALUE_INTEGER && (end.integer > limit || end.integer < -limit))
        refuse(graph, "%s", message);
    if (end.kind != VALUE_ARRAY || dtype_is_float(end.array->type.dtype) ||
        dtype_size(end.array->type.dtype) < 8)
        return;
    const struct lazy *size =
        lazy_apply(graph, OP_ABS, lazy_cast(graph, end.array, GPUOPS_F64), NULL);
    probe_check(graph, lazy_apply_number(graph, OP_GREATER_EQUAL, size, integer_value(limit)),
                message);
}

static struct value build_linspace(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct value ends[2];
    for (int i = 0; i < 2; i++) {
        ends[i] = to_operand(graph, args[i]);
        if (ends[i].kind == VALUE_ARRAY && ends[i].array->type.rank)
            refuse(graph, "an end must be a number, not %s", describe(ends[i]).text);
    }
    int64_t count = to_integer(graph, args[2], "num");
    gpuops_dtype working = dtype_as_float(common_dtype(ends, 2));
    gpuops_dtype dtype = to_dtype(graph, args[4], working);
    for (int i = 0; i < 2 && dtype_is_integer(dtype); i++)
        check_exact_in_f64(graph, ends[i]);
    if (dtype_size(working) == 2)
        working = GPUOPS_F64;
    const struct lazy *start = to_array_of(graph, ends[0], working);
    const struct lazy *x = lazy_linspace(graph, start, to_array_of(graph, ends[1], working), count,
                                         to_flag(graph, args[3], "endpoint"));
    if (dtype_is_integer(dtype))
        x = lazy_apply(graph, OP_FLOOR, x, NULL);
    return array_value(lazy_cast(graph, x, dtype));
}

const struct function creation_functions[] = {
    FUNCTION("arange", "start, stop=None, step=None, dtype=None",
             "evenly spaced values up to stop; arange(n) counts from 0", .build = build_arange),
    FUNCTION("linspace", "start, stop, num=50, endpoint=True, *, dtype=None",
             "num evenly spaced values", .build = build_linspace),
    FUNCTION("full", "shape, fill_value, dtype=None", "an array of one value", .build = build_full,
             .free_parameters = PARAMETER(1)),
    FUNCTION("full_like", "x, fill_value, dtype=None", "full, with the shape and dtype of x",
             .build = build_full_like, .free_parameters = PARAMETER(1)),
    {0},
};
