/* Functions that make an array from numbers. */
#include "server/expr/functions/families.h"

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
    return integer_value(to_integer(graph, value, what));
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
    gpuops_dtype dtype = common_dtype((struct value[]){start, stop, step}, 3);
    struct value behind = weak_operate(space, OP_SUBTRACT, start, stop);
    enum opcode division = dtype == GPUOPS_F64 ? OP_DIVIDE : OP_FLOOR_DIVIDE;
    double length = -floor(weak_real(weak_operate(space, division, behind, step)));
    if (!(length <= (double)MAX_ARRAY_BYTES))
        refuse_past_limit(graph, "cannot make %g elements", length);

    const struct lazy *x = lazy_cast(graph, lazy_ramp(graph, (int64_t)fmax(length, 0)), dtype);
    /* NumPy steps by the difference of the first two elements, as they round. */
    step = weak_operate(space, OP_SUBTRACT, weak_operate(space, OP_ADD, start, step), start);
    if (has_step || (has_start && dtype == GPUOPS_F64))
        x = lazy_apply_number(graph, OP_MULTIPLY, x, step);
    if (has_start)
        x = lazy_apply_number(graph, OP_ADD, x, start);
    return array_value(lazy_cast(graph, x, to_dtype(graph, args[3], dtype)));
}

const struct lazy *lazy_linspace(struct graph *graph, const struct lazy *start,
                                 const struct lazy *stop, int64_t count, bool endpoint) {
    int64_t steps = MAX(count - endpoint, 1);
    const struct lazy *ramp = lazy_ramp(graph, count);
    const struct lazy *step = lazy_apply_number(
        graph, OP_DIVIDE, lazy_apply(graph, OP_SUBTRACT, stop, start), integer_value(steps));
    const struct lazy *x = lazy_cast(graph, ramp, start->type.dtype);
    x = lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, x, step), start);
    return lazy_where(graph, lazy_apply_number(graph, OP_EQUAL, ramp, integer_value(steps)), stop,
                      x);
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
    gpuops_dtype working = dtype_promote_weak(common_dtype(ends, 2), VALUE_REAL);
    gpuops_dtype dtype = to_dtype(graph, args[4], working);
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
    FUNCTION("full", "shape, fill_value, dtype=None", "an array of one value", .build = build_full),
    FUNCTION("full_like", "x, fill_value, dtype=None", "full, with the shape and dtype of x",
             .build = build_full_like),
    {0},
};
