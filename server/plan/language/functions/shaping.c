/* Functions that rearrange or join arrays. */
#include "server/plan/language/functions/families.h"

static struct value build_reshape(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t asked[GPUOPS_MAX_RANK], shape[GPUOPS_MAX_RANK], *unknown = NULL;
    uint32_t rank = to_integers(graph, args[1], "a length", asked);
    for (uint32_t axis = 0; axis < rank; axis++) {
        if (asked[axis] == -1 && unknown)
            refuse(graph, "shape %s has more than one -1", shape_text(rank, asked).text);
        if (asked[axis] == -1)
            unknown = &shape[axis];
        shape[axis] = asked[axis] == -1 ? 1 : asked[axis];
    }
    struct array_type type = checked_type(graph, x->type.dtype, rank, shape);
    int64_t known = (int64_t)array_type_count(&type);
    if (unknown ? !known || lazy_count(x) % known : known != lazy_count(x))
        refuse(graph, "shape %s cannot become %s", SHAPE_OF(x), shape_text(rank, asked).text);
    if (unknown)
        *unknown = lazy_count(x) / known;
    return array_value(lazy_reshape(graph, x, rank, shape));
}

static struct value build_ravel(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    return array_value(lazy_flatten(graph, to_array(graph, args[0])));
}

static struct value build_transpose(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t rank = x->type.rank, axes[GPUOPS_MAX_RANK];
    int64_t named[GPUOPS_MAX_RANK];
    bool reverses = args[1].kind == VALUE_NONE;
    if (!reverses && (to_integers(graph, args[1], "axis", named) != rank ||
                      to_axes(graph, args[1], x) != (1U << rank) - 1))
        refuse(graph, "axes must name each axis of shape %s once", SHAPE_OF(x));
    for (uint32_t axis = 0; axis < rank; axis++)
        axes[axis] = reverses ? rank - 1 - axis : checked_axis(graph, named[axis], x, 0);
    return array_value(lazy_permute(graph, x, axes));
}

static struct value build_move(struct graph *graph, const struct value *args, int swaps) {
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t from = to_axis(graph, args[1], x), to = to_axis(graph, args[2], x);
    x = lazy_move_axis(graph, x, from, to);
    if (swaps && from != to)
        x = lazy_move_axis(graph, x, from < to ? to - 1 : to + 1, from);
    return array_value(x);
}

static struct value build_flip(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes = to_axes(graph, args[1], x);
    struct view view = {0};
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        bool flips = axes >> axis & 1;
        view.start[axis] = flips ? x->type.shape[axis] - 1 : 0;
        view_add_axis(graph, &view, x->type.shape[axis], axis, flips ? -1 : 1);
    }
    return array_value(lazy_view(graph, x, &view));
}

static struct value build_squeeze(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axes = to_axes(graph, args[1], x);
    struct view view = {0};
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        bool is_named = axes >> axis & 1, is_single = x->type.shape[axis] == 1;
        if (is_named && !is_single && args[1].kind != VALUE_NONE)
            refuse(graph, "axis %u of shape %s does not have length 1", axis, SHAPE_OF(x));
        if (!is_named || !is_single)
            view_add_axis(graph, &view, x->type.shape[axis], axis, 1);
    }
    return array_value(lazy_view(graph, x, &view));
}

static struct value build_expand_dims(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axis = checked_axis(graph, to_integer(graph, args[1], "axis"), x, 1);
    return array_value(lazy_insert_axis(graph, x, axis));
}

static struct value build_broadcast_to(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = to_integers(graph, args[1], "a length", shape);
    return array_value(lazy_broadcast(graph, to_array(graph, args[0]), rank, shape));
}

static struct value build_join(struct graph *graph, const struct value *args, int stacks) {
    if (!value_is_sequence(args[0]) || !args[0].sequence->count)
        refuse(graph, "needs a tuple or list of arrays, such as (a, b), not %s",
               describe(args[0]).text);
    bool flattens = args[1].kind == VALUE_NONE && !stacks;
    int64_t axis = flattens ? 0 : to_integer(graph, args[1], "axis");
    const struct sequence *items = args[0].sequence;
    const struct lazy **parts = workspace_alloc(&graph->space, items->count * sizeof *parts);
    for (size_t i = 0; i < items->count; i++) {
        parts[i] = to_array(graph, items->items[i]);
        if (flattens)
            parts[i] = lazy_flatten(graph, parts[i]);
    }
    return array_value(
        lazy_join(graph, parts, items->count, checked_axis(graph, axis, parts[0], stacks), stacks));
}

static const struct lazy *rolled(struct graph *graph, const struct lazy *x, uint32_t axis,
                                 int64_t shift) {
    int64_t stay = x->type.shape[axis] - shift;
    const struct lazy *parts[] = {lazy_slice(graph, x, axis, stay, shift),
                                  lazy_slice(graph, x, axis, 0, stay)};
    return shift ? lazy_join(graph, parts, 2, axis, false) : x;
}

static struct value build_roll(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *whole = to_array(graph, args[0]);
    bool flattens = args[2].kind == VALUE_NONE;
    int64_t axes[GPUOPS_MAX_RANK] = {0}, totals[GPUOPS_MAX_RANK] = {0};
    size_t axis_count = flattens ? 1 : to_integers(graph, args[2], "axis", axes);
    size_t shift_count = value_is_sequence(args[1]) ? args[1].sequence->count : 1;
    if (shift_count != axis_count && shift_count != 1 && axis_count != 1)
        refuse(graph, "%zu shifts do not match %zu axes", shift_count, axis_count);
    const struct lazy *x = flattens ? lazy_flatten(graph, whole) : whole;
    for (size_t i = 0; i < (axis_count == 1 ? shift_count : axis_count); i++) {
        uint32_t axis = checked_axis(graph, axes[axis_count == 1 ? 0 : i], x, 0);
        struct value shift = value_is_sequence(args[1])
                                 ? args[1].sequence->items[shift_count == 1 ? 0 : i]
                                 : args[1];
        int64_t length = MAX(x->type.shape[axis], 1);
        totals[axis] =
            (totals[axis] + length + (int64_t)(to_wide_integer(graph, shift, "shift") % length)) %
            length;
    }
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        x = rolled(graph, x, axis, totals[axis]);
    return array_value(lazy_reshape(graph, x, whole->type.rank, whole->type.shape));
}

const struct lazy *lazy_diagonal(struct graph *graph, const struct lazy *x, int64_t offset) {
    struct array_type type = x->type;
    uint32_t axis = type.rank - 2;
    int64_t rows = type.shape[axis], columns = type.shape[axis + 1];
    int64_t length = MAX(MIN(rows + MIN(offset, 0), columns - MAX(offset, 0)), 0);
    int64_t start = !length ? 0 : offset < 0 ? -offset * columns : offset;
    type.shape[axis] = rows * columns;
    x = lazy_reshape(graph, x, axis + 1, type.shape);
    return lazy_stepped_slice(graph, x, axis, start, length, columns + 1);
}

static struct value build_diagonal(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t offset = to_integer(graph, args[1], "offset");
    uint32_t first = to_axis(graph, args[2], x), second = to_axis(graph, args[3], x),
             last = x->type.rank - 1;
    if (first == second)
        refuse(graph, "axis %u of shape %s is named twice", first, SHAPE_OF(x));
    x = lazy_move_axis(graph, x, first, last);
    return array_value(
        lazy_diagonal(graph, lazy_move_axis(graph, x, second - (second > first), last), offset));
}

const struct function shaping_functions[] = {
    FUNCTION("reshape", "x, shape", "the same elements in another shape; one length may be -1",
             .build = build_reshape, .takes_bare_tuple = true),
    FUNCTION("ravel", "x", "the elements as a vector", .build = build_ravel),
    FUNCTION("transpose", "x, axes=None", "reorders the axes; x.T reverses them",
             .build = build_transpose, .takes_bare_tuple = true),
    FUNCTION("swapaxes", "x, axis1, axis2", "exchanges two axes", .build = build_move,
             .variant = true),
    FUNCTION("moveaxis", "x, source, destination", "moves one axis", .build = build_move),
    FUNCTION("flip", "x, axis=None", "reverses the elements along axes", .build = build_flip),
    FUNCTION("roll", "x, shift, axis=None",
             "moves the elements along axes, from the end round to the start", .build = build_roll),
    FUNCTION("diagonal", "x, offset=0, axis1=0, axis2=1",
             "the elements [i, i + offset], as the last axis", .build = build_diagonal),
    FUNCTION("squeeze", "x, axis=None", "drops axes of length 1", .build = build_squeeze),
    FUNCTION("expand_dims", "x, axis", "adds an axis of length 1", .build = build_expand_dims),
    FUNCTION("broadcast_to", "x, shape", "repeats x to fill a shape", .build = build_broadcast_to),
    FUNCTION("concatenate", "arrays, axis=0", "joins arrays along an axis", .build = build_join),
    FUNCTION("stack", "arrays, axis=0", "joins arrays along a new axis", .build = build_join,
             .variant = true),
    {0},
};
