/* Subscripts and take. Integers, slices and new axes make a view; arrays of indices and masks then
 * become one gather. */
#include "server/plan/language/functions/selection.h"

struct range {
    int64_t start, step, length;
};

static int64_t slice_bound(struct graph *graph, struct value bound, int64_t length, int64_t step,
                           int64_t fallback) {
    if (bound.kind == VALUE_NONE)
        return fallback;
    int64_t index = to_integer(graph, bound, "a slice's bound");
    return index < 0 ? MAX(index + length, step < 0 ? -1 : 0) : MIN(index, length - (step < 0));
}

static struct range slice_range(struct graph *graph, struct value slice, int64_t length) {
    const struct value *parts = slice.sequence->items;
    int64_t step = parts[2].kind == VALUE_NONE ? 1 : to_integer(graph, parts[2], "a slice's step");
    if (!step)
        refuse(graph, "a slice's step cannot be zero");
    int64_t start = slice_bound(graph, parts[0], length, step, step < 0 ? length - 1 : 0);
    int64_t stop = slice_bound(graph, parts[1], length, step, step < 0 ? -1 : length);
    int64_t distance = step < 0 ? start - stop : stop - start;
    return (struct range){start, step, distance > 0 ? (distance - 1) / labs(step) + 1 : 0};
}

static struct value subscript_sequence(struct graph *graph, struct value whole,
                                       struct value index) {
    int64_t count = (int64_t)whole.sequence->count;
    if (index.kind == VALUE_SLICE) {
        struct range range = slice_range(graph, index, count);
        struct value part = sequence_new(graph, whole.kind, (size_t)range.length);
        for (int64_t i = 0; i < range.length; i++)
            part.sequence->items[i] = whole.sequence->items[range.start + i * range.step];
        return part;
    }
    int64_t at = to_integer(graph, index, "an index into a tuple or list");
    if (at < -count || at >= count)
        refuse(graph, "index %" PRId64 " is out of range for %s", at, describe(whole).text);
    return whole.sequence->items[at < 0 ? at + count : at];
}

const struct lazy *lazy_take(struct graph *graph, const struct lazy *table, uint32_t axis,
                             const struct lazy *indices) {
    bool is_from_search = lazy_is_from_search(graph, indices);
    indices = lazy_restore_padding(graph, indices);
    /* A huge u64 must not wrap into a valid negative index. */
    if (indices->type.dtype == GPUOPS_U64)
        indices = lazy_apply_number(graph, OP_MINIMUM, indices, integer_value(INT64_MAX));
    if (indices->type.dtype == GPUOPS_U64 || indices->type.dtype == GPUOPS_BOOL)
        indices = lazy_cast(graph, indices, GPUOPS_I64);
    int64_t shape[2 * GPUOPS_MAX_RANK];
    size_t rank = 0;
    for (uint32_t old = 0; old < table->type.rank; old++) {
        for (uint32_t i = 0; old == axis && i < indices->type.rank; i++)
            shape[rank++] = indices->type.shape[i];
        if (old != axis)
            shape[rank++] = table->type.shape[old];
    }
    struct array_type type = checked_type(graph, table->type.dtype, rank, shape);
    if (!array_type_count(&type))
        return lazy_new(graph, type, NULL);
    if (!table->type.shape[axis])
        refuse(graph, "every index is out of range for axis %u of shape %s", axis, SHAPE_OF(table));
    struct step step = {STEP_GATHER,
                        .gather = {.outer = lazy_span(table, 0, axis),
                                   .length = table->type.shape[axis],
                                   .inner = lazy_span(table, axis + 1, table->type.rank),
                                   .count = lazy_count(indices),
                                   .refuses_negative = is_from_search}};
    step_bind_input(graph, &step, &step.gather.table, table);
    if (step.gather.outer > 1) /* then each index is read many times */
        indices = lazy_store(graph, indices, DEVICE_MEMORY);
    step_bind_input(graph, &step, &step.gather.indices, indices);
    const struct lazy *result = step_bind_output(graph, &step.gather.output, type);
    lazy_inherit_search_mark(graph, table, result);
    step_emit(graph, &step);
    return result;
}

static const struct lazy *to_indices(struct graph *graph, struct value value) {
    const struct lazy *indices = to_array(graph, value);
    if (value_is_sequence(value) && !value.sequence->count)
        return lazy_cast(graph, indices, GPUOPS_I64);
    if (dtype_is_float(indices->type.dtype))
        refuse(graph, "an index must be of integers or bools, not %s", describe(value).text);
    return indices;
}

static bool is_mask(const struct lazy *array) {
    return array->type.dtype == GPUOPS_BOOL;
}

static bool is_index_array(struct value item) {
    return item.kind != VALUE_INTEGER && item.kind != VALUE_SLICE && item.kind != VALUE_NONE &&
           item.kind != VALUE_ELLIPSIS;
}

/* How many axes of `x` an ellipsis stands for. */
static uint32_t unnamed_axes(struct graph *graph, const struct lazy *x, const struct value *items,
                             size_t count) {
    size_t named = 0, ellipses = 0;
    for (size_t i = 0; i < count; i++) {
        const struct lazy *array = is_index_array(items[i]) ? to_indices(graph, items[i]) : NULL;
        if (items[i].kind == VALUE_ELLIPSIS)
            ellipses++;
        else if (items[i].kind != VALUE_NONE)
            named += array && is_mask(array) ? array->type.rank : 1;
    }
    if (ellipses > 1)
        refuse(graph, "an index has at most one '...'");
    if (named > x->type.rank)
        refuse(graph, "%zu indices are too many for shape %s", named, SHAPE_OF(x));
    return x->type.rank - (uint32_t)named;
}

static uint32_t keep_axes(struct graph *graph, struct view *view, const struct lazy *x,
                          uint32_t first, uint32_t count) {
    for (uint32_t axis = first; axis < first + count; axis++)
        view_add_axis(graph, view, x->type.shape[axis], axis, 1);
    return count;
}

/* Gives the number of axes of `x` that it takes. */
static uint32_t add_index_array(struct graph *graph, struct selection *selection,
                                const struct lazy *x, uint32_t axis, const struct lazy *array) {
    uint32_t span = is_mask(array) ? array->type.rank : 1;
    if (is_mask(array) &&
        memcmp(array->type.shape, x->type.shape + axis, span * sizeof(int64_t)) != 0)
        refuse(graph, "a mask of shape %s does not match shape %s at axis %u", SHAPE_OF(array),
               SHAPE_OF(x), axis);
    if (selection->index_array_count == COUNT_OF(selection->index_arrays))
        refuse_past_limit(graph, "an index has at most %d arrays", GPUOPS_MAX_RANK);
    selection->index_arrays[selection->index_array_count++] =
        (struct index_array){array, selection->view.rank, span};
    return keep_axes(graph, &selection->view, x, axis, span);
}

static void select_items(struct graph *graph, struct selection *selection, const struct lazy *x,
                         const struct value *items, size_t count) {
    struct view *view = &selection->view;
    uint32_t axis = 0, unnamed = unnamed_axes(graph, x, items, count);
    /* Beside an array, NumPy takes an integer for one too, when it orders the axes. */
    size_t after_last_pick = 0;
    for (size_t i = 0; i < count; i++) {
        struct value item = items[i];
        if (is_index_array(item) || item.kind == VALUE_INTEGER) {
            selection->is_separated |= after_last_pick && after_last_pick != i;
            after_last_pick = i + 1;
        }
        if (item.kind == VALUE_NONE) {
            view_add_axis(graph, view, 1, 0, 0);
        } else if (item.kind == VALUE_ELLIPSIS) {
            axis += keep_axes(graph, view, x, axis, unnamed);
        } else if (item.kind == VALUE_SLICE) {
            struct range range = slice_range(graph, item, x->type.shape[axis]);
            view->start[axis] = range.start;
            view_add_axis(graph, view, range.length, axis++, range.step);
        } else if (item.kind == VALUE_INTEGER) {
            int64_t index = to_integer(graph, item, "an index"), length = x->type.shape[axis];
            if (index < -length || index >= length)
                refuse(graph, "index %" PRId64 " is out of range for axis %u of shape %s", index,
                       axis, SHAPE_OF(x));
            view->start[axis++] = index < 0 ? index + length : index;
        } else {
            axis += add_index_array(graph, selection, x, axis, to_indices(graph, item));
        }
    }
    keep_axes(graph, view, x, axis, x->type.rank - axis);
}

struct selection selection_of(struct graph *graph, const struct lazy *x, struct value index) {
    struct selection selection = {0};
    if (index.kind == VALUE_TUPLE)
        select_items(graph, &selection, x, index.sequence->items, index.sequence->count);
    else
        select_items(graph, &selection, x, &index, 1);
    return selection;
}

const struct lazy *picked_positions(struct graph *graph, const struct selection *selection,
                                    const struct lazy *x) {
    const struct lazy *arrays[GPUOPS_MAX_RANK], *flat = NULL;
    struct array_type common = {.dtype = GPUOPS_I64};
    for (uint32_t i = 0; i < selection->index_array_count; i++)
        if (is_mask(selection->index_arrays[i].array))
            ask_nonzero_count(graph, selection->index_arrays[i].array);
    for (uint32_t i = 0; i < selection->index_array_count; i++) {
        const struct lazy *array = selection->index_arrays[i].array;
        arrays[i] = is_mask(array) ? lazy_flatnonzero(graph, array) : array;
        common = broadcast_type(graph, &common, &arrays[i]->type);
    }
    if (!array_type_count(&common))
        return lazy_new(graph, common, NULL);
    for (uint32_t i = 0; i < selection->index_array_count; i++) {
        const struct index_array *index_array = &selection->index_arrays[i];
        int64_t length = lazy_span(x, index_array->axis, index_array->axis + index_array->span);
        const struct lazy *positions = arrays[i];
        /* A look-up in an iota wraps a negative index, and checks it against its own axis. */
        if (!is_mask(index_array->array) && selection->index_array_count > 1)
            positions = lazy_take(graph, lazy_iota(graph, length), 0, positions);
        flat = flat ? lazy_apply(graph, OP_ADD, positions,
                                 lazy_apply_number(graph, OP_MULTIPLY, flat, integer_value(length)))
                    : positions;
    }
    return flat;
}

struct picked_axes join_picked_axes(struct graph *graph, const struct selection *selection,
                                    const struct lazy *x) {
    uint32_t picked = 0, first = selection->is_separated ? 0 : selection->index_arrays[0].axis;
    for (uint32_t i = 0; i < selection->index_array_count; i++)
        picked |= ((1U << selection->index_arrays[i].span) - 1) << selection->index_arrays[i].axis;
    struct picked_axes axes = {.first = first, .rank = first + 1};
    uint32_t count = 0;
    for (; count < first; count++) {
        axes.order[count] = count;
        axes.shape[count] = x->type.shape[count];
    }
    axes.shape[first] = 1;
    for (uint32_t axis = first; axis < x->type.rank; axis++)
        if (picked >> axis & 1) {
            axes.order[count++] = axis;
            axes.shape[first] *= x->type.shape[axis];
        }
    for (uint32_t axis = first; axis < x->type.rank; axis++)
        if (!(picked >> axis & 1)) {
            axes.order[count++] = axis;
            axes.shape[axes.rank++] = x->type.shape[axis];
        }
    axes.permuted = lazy_permute(graph, x, axes.order);
    return axes;
}

struct value subscript(struct graph *graph, struct value whole, struct value index) {
    if (value_is_sequence(whole))
        return subscript_sequence(graph, whole, index);
    const struct lazy *x = to_array(graph, whole);
    struct selection selection = selection_of(graph, x, index);
    x = lazy_view(graph, x, &selection.view);
    if (!selection.index_array_count)
        return array_value(x);
    const struct lazy *positions = picked_positions(graph, &selection, x);
    struct picked_axes axes = join_picked_axes(graph, &selection, x);
    x = lazy_reshape(graph, axes.permuted, axes.rank, axes.shape);
    return array_value(lazy_take(graph, x, axes.first, positions));
}

/* As lazy_take, but a negative index gives `fill`. */
static const struct lazy *gather_or_fill(struct graph *graph, const struct lazy *table,
                                         uint32_t axis, const struct lazy *indices,
                                         struct value fill) {
    indices = lazy_restore_padding(graph, indices);
    if (!dtype_is_signed(indices->type.dtype))
        refuse(graph, "fill stands for negative indices, which %s cannot hold",
               dtype_name(indices->type.dtype));
    if (fill.kind == VALUE_ARRAY && fill.array->type.rank)
        refuse(graph, "fill must be a number, not %s", describe(fill).text);
    gpuops_dtype dtype = common_dtype((struct value[]){array_value(table), fill}, 2);
    const struct lazy *filler = to_array_of(graph, fill, dtype);
    const struct lazy *is_missing = lazy_apply_number(graph, OP_LESS, indices, integer_value(0));
    if (!table->type.shape[axis]) {
        probe_check(graph, lazy_apply(graph, OP_LOGICAL_NOT, is_missing, NULL),
                    "an index is out of range for an axis of length 0");
        struct array_type type = table->type;
        type.shape[axis] = 1;
        table = lazy_filled(graph, type, integer_value(0));
    }
    const struct lazy *picked = lazy_take(
        graph, table, axis, lazy_apply_number(graph, OP_MAXIMUM, indices, integer_value(0)));
    for (uint32_t later = axis + 1; later < table->type.rank; later++)
        is_missing = lazy_insert_axis(graph, is_missing, is_missing->type.rank);
    picked = lazy_where(graph, is_missing, filler, lazy_cast(graph, picked, dtype));
    /* A negative fill counts as a search's padding too. */
    if (fill.kind == VALUE_INTEGER && fill.integer < 0 && lazy_count(picked) &&
        lazy_is_from_search(graph, indices)) {
        picked = lazy_store(graph, picked, ANY_MEMORY);
        lazy_mark_from_search(graph, picked);
    }
    return picked;
}

static struct value build_take(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axis = to_axis_or_flatten(graph, args[2], &x);
    const struct lazy *indices = to_indices(graph, args[1]);
    if (args[3].kind == VALUE_NONE)
        return array_value(lazy_take(graph, x, axis, indices));
    return array_value(gather_or_fill(graph, x, axis, indices, to_operand(graph, args[3])));
}

static struct value build_take_along_axis(struct graph *graph, const struct value *args,
                                          int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *indices = to_indices(graph, args[1]);
    uint32_t along = to_axis_or_flatten(graph, args[2], &x), rank = x->type.rank;
    if (indices->type.rank != rank || is_mask(indices))
        refuse(graph, "needs integers with as many axes as shape %s, not %s", SHAPE_OF(x),
               describe(array_value(indices)).text);
    struct value index = sequence_new(graph, VALUE_TUPLE, rank);
    for (uint32_t axis = 0; axis < rank; axis++) {
        const struct lazy *item = axis == along ? indices : lazy_iota(graph, x->type.shape[axis]);
        while (item->type.rank < rank - axis)
            item = lazy_insert_axis(graph, item, 1);
        index.sequence->items[axis] = array_value(item);
    }
    return subscript(graph, array_value(x), index);
}

const struct function indexing_functions[] = {
    FUNCTION("take", "x, indices, axis=None, *, fill=None",
             "the elements at some indices of an axis; fill replaces those at negative ones",
             .build = build_take),
    FUNCTION("take_along_axis", "x, indices, axis=-1",
             "applies indices such as argsort's or topk's", .build = build_take_along_axis),
    {0},
};
