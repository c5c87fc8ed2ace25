/* Functions of the order of elements: sort, argsort, topk and searchsorted. */
#include "server/plan/language/functions/families.h"

/* Completes `step`, which has its kind, k and direction. Gives each output that is asked for. */
static void order(struct graph *graph, const struct lazy *x, uint32_t axis, struct step *step,
                  const struct lazy **values, const struct lazy **indices) {
    uint32_t last = x->type.rank - 1;
    x = lazy_move_axis(graph, x, axis, last);
    struct array_type type = x->type;
    type.shape[last] = step->order.k;
    const struct lazy **outputs[] = {values, indices};
    struct operand *operands[] = {&step->order.values, &step->order.indices};
    for (size_t i = 0; i < COUNT_OF(outputs); i++, type.dtype = GPUOPS_I64) {
        if (!outputs[i])
            continue;
        *outputs[i] = lazy_move_axis(graph, step_bind_output(graph, operands[i], type), last, axis);
    }
    if (!array_type_count(&type))
        return;
    if (values)
        lazy_inherit_search_mark(graph, x, *values);
    step_bind_input(graph, step, &step->order.input, x);
    step->order.rows = lazy_span(x, 0, last);
    step->order.length = x->type.shape[last];
    step_emit(graph, step);
}

static struct value build_sort(struct graph *graph, const struct value *args, int gives_indices) {
    const struct lazy *x = to_array(graph, args[0]), *result = NULL;
    uint32_t axis = to_axis_or_flatten(graph, args[1], &x);
    struct step step = {STEP_SORT, .order = {.k = x->type.shape[axis]}};
    order(graph, x, axis, &step, gives_indices ? NULL : &result, gives_indices ? &result : NULL);
    return array_value(result);
}

static struct value build_topk(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *values = NULL, *indices = NULL;
    int64_t k = to_integer(graph, args[1], "k");
    uint32_t axis = to_axis_or_flatten(graph, args[2], &x);
    if (k < 0 || k > x->type.shape[axis])
        refuse(graph, "k = %" PRId64 " is out of range for axis %u of shape %s", k, axis,
               SHAPE_OF(x));
    struct step step = {STEP_TOPK,
                        .order = {.k = k, .descending = to_flag(graph, args[3], "largest")}};
    order(graph, x, axis, &step, &values, &indices);
    return pair_value(graph, values, indices);
}

const struct lazy *lazy_searchsorted(struct graph *graph, const struct lazy *sorted,
                                     const struct lazy *values, bool counts_equal) {
    struct array_type type = values->type;
    type.dtype = GPUOPS_I64;
    if (!lazy_count(sorted) || !lazy_count(values))
        return lazy_filled(graph, type, integer_value(0));
    struct step step = {STEP_BISECT, .bisect = {.length = lazy_count(sorted),
                                                .count = lazy_count(values),
                                                .counts_equal = counts_equal}};
    step_bind_input(graph, &step, &step.bisect.sorted, sorted);
    step_bind_input(graph, &step, &step.bisect.values, values);
    const struct lazy *places = step_bind_output(graph, &step.bisect.output, type);
    step_emit(graph, &step);
    return places;
}

static struct value build_searchsorted(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    static const char *const sides[] = {"left", "right", NULL};
    const struct lazy *sorted = to_vector(graph, args[0], "a"), *values = to_array(graph, args[1]);
    bool is_right = to_choice(graph, args[2], "side", sides);
    if (args[3].kind != VALUE_NONE) {
        const struct lazy *sorter = to_vector(graph, args[3], "sorter");
        if (!dtype_is_integer(sorter->type.dtype) || lazy_count(sorter) != lazy_count(sorted))
            refuse(graph, "sorter must be integers of shape %s, not %s", SHAPE_OF(sorted),
                   describe(array_value(sorter)).text);
        sorted = lazy_take(graph, sorted, 0, sorter);
    }
    gpuops_dtype dtype = dtype_promote(sorted->type.dtype, values->type.dtype);
    return array_value(lazy_searchsorted(graph, lazy_cast(graph, sorted, dtype),
                                         lazy_cast(graph, values, dtype), is_right));
}

const struct lazy *lazy_sort(struct graph *graph, const struct lazy *x) {
    return build_sort(graph, (struct value[]){array_value(x), integer_value(-1)}, false).array;
}

const struct lazy *lazy_argsort(struct graph *graph, const struct lazy *x) {
    return build_sort(graph, (struct value[]){array_value(x), integer_value(-1)}, true).array;
}

const struct function ordering_functions[] = {
    FUNCTION("sort", "x, axis=-1, *, kind=None, stable=None", "ascending, with NaN last",
             .build = build_sort),
    FUNCTION("argsort", "x, axis=-1, *, kind=None, stable=None",
             "the indices that sort x; always stable", .build = build_sort, .variant = true),
    FUNCTION("topk", "x, k, axis=-1, largest=True", "(values, indices) of the best k, best first",
             .build = build_topk, .width = 2),
    FUNCTION("searchsorted", "a, v, side=\"left\", sorter=None",
             "where each of v belongs in the sorted vector a", .build = build_searchsorted,
             .free_parameters = PARAMETER(1)),
    {0},
};
