/* softmax, over any axes. */
#include "server/plan/language/functions/families.h"

/* Over any but the last axes, two reductions and a map move less data than transposing twice. */
static const struct lazy *strided_softmax(struct graph *graph, const struct lazy *x,
                                          uint32_t axes) {
    gpuops_dtype dtype = x->type.dtype, wide = dtype_class(dtype);
    x = lazy_cast(graph, x, wide);
    x = lazy_apply(graph, OP_SUBTRACT, x, lazy_reduce(graph, x, REDUCE_MAX, axes, wide));
    x = lazy_apply(graph, OP_EXP, x, NULL);
    x = lazy_apply(graph, OP_DIVIDE, x, lazy_reduce(graph, x, REDUCE_SUM, axes, wide));
    return lazy_cast(graph, x, dtype);
}

static struct value build_softmax(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes = to_axes(graph, args[1], x), first = x->type.rank;
    x = lazy_cast(graph, x, dtype_as_float(x->type.dtype));
    if (!lazy_count(x))
        return array_value(x);
    while (first && axes >> (first - 1) & 1)
        first--;
    if (axes & ((1U << first) - 1))
        return array_value(strided_softmax(graph, x, axes));
    struct step step = {STEP_SOFTMAX, .softmax = {.rows = lazy_span(x, 0, first),
                                                  .length = lazy_span(x, first, x->type.rank)}};
    step_bind_input(graph, &step, &step.softmax.input, x);
    const struct lazy *result = step_bind_output(graph, &step.softmax.output, x->type);
    step_emit(graph, &step);
    return array_value(result);
}

const struct lazy *lazy_softmax(struct graph *graph, const struct lazy *x) {
    return build_softmax(graph, (struct value[]){array_value(x), integer_value(-1)}, 0).array;
}

const struct function softmax_functions[] = {
    FUNCTION("softmax", "x, axis=-1", "exp(x), scaled to a sum of 1", .build = build_softmax),
    {0},
};
