/* assign: the array that x would be after NumPy's x[index] = values. */
#include "server/plan/language/functions/selection.h"

enum {
    /* A smaller array is copied whole, since that takes less time than more steps would. */
    BORDERS_MIN_BYTES = 1 << 20
};

/* As NumPy does with the leading axes of length 1 that the target lacks. */
static const struct lazy *without_extra_axes(struct graph *graph, const struct lazy *values,
                                             uint32_t rank) {
    while (values->type.rank > rank && values->type.shape[0] == 1)
        values = lazy_reshape(graph, values, values->type.rank - 1, values->type.shape + 1);
    return values;
}

/* One mask, with the same values for all that it picks, is a `where`. Null for any other index. */
static const struct lazy *assign_by_mask(struct graph *graph, const struct selection *selection,
                                         const struct lazy *view, const struct lazy *values) {
    const struct lazy *mask = selection->index_arrays[0].array;
    if (selection->index_array_count > 1 || mask->type.dtype != GPUOPS_BOOL)
        return NULL;
    struct picked_axes axes = join_picked_axes(graph, selection, view);
    uint32_t later = axes.rank - axes.first - 1;
    values = without_extra_axes(graph, values, axes.rank);
    if (values->type.rank > later && values->type.shape[values->type.rank - later - 1] != 1)
        return NULL;
    axes.shape[axes.first] = 1;
    values = lazy_broadcast(graph, values, axes.rank, axes.shape);
    struct array_type spread = axes.permuted->type;
    for (uint32_t axis = 0; axis < mask->type.rank; axis++)
        spread.shape[axes.first + axis] = 1;
    for (; later; later--)
        mask = lazy_insert_axis(graph, mask, mask->type.rank);
    return lazy_where(graph, mask, lazy_reshape(graph, values, spread.rank, spread.shape),
                      axes.permuted);
}

/* The view, with values at the elements that its arrays of indices and its masks pick. */
static const struct lazy *assign_picked(struct graph *graph, const struct selection *selection,
                                        const struct lazy *view, const struct lazy *values) {
    const struct lazy *changed = assign_by_mask(graph, selection, view, values);
    struct picked_axes axes = join_picked_axes(graph, selection, view);
    if (!changed) {
        const struct lazy *positions = picked_positions(graph, selection, view);
        values = without_extra_axes(graph, values, axes.rank - 1 + positions->type.rank);
        changed = lazy_scatter(graph, lazy_reshape(graph, axes.permuted, axes.rank, axes.shape),
                               axes.first, positions, values, (struct value){.kind = VALUE_NONE});
        changed = lazy_reshape(graph, changed, view->type.rank, axes.permuted->type.shape);
    }
    uint32_t back[GPUOPS_MAX_RANK];
    for (uint32_t axis = 0; axis < view->type.rank; axis++)
        back[axes.order[axis]] = axis;
    return lazy_permute(graph, changed, back);
}

/* The view's elements with all the axes of `x`, in ascending order, as a step's output needs them.
 * `values` has the view's shape, and is rearranged likewise. */
static struct view block_of(struct graph *graph, const struct lazy *x, const struct view *view,
                            const struct lazy **values) {
    struct view block = {0}, rearranged = {0};
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        block.start[axis] = view->start[axis];
        view_add_axis(graph, &block, 1, axis, 1);
        view_add_axis(graph, &rearranged, 1, 0, 0);
    }
    for (uint32_t own = 0; own < view->rank; own++) {
        int64_t last = view->shape[own] - 1, step = view->step[own];
        uint32_t axis = view->from[own];
        if (!last)
            continue;
        block.shape[axis] = rearranged.shape[axis] = last + 1;
        block.step[axis] = labs(step);
        rearranged.from[axis] = own;
        rearranged.step[axis] = step < 0 ? -1 : 1;
        if (step < 0) {
            block.start[axis] += last * step;
            rearranged.start[own] = last;
        }
    }
    *values = lazy_view(graph, *values, &rearranged);
    return block;
}

/* Copies what lies before and after a block with no gaps, along each axis. */
static void copy_borders(struct graph *graph, const struct lazy *x, const struct lazy *result,
                         const struct view *block) {
    for (uint32_t axis = 0; axis < block->rank; axis++) {
        int64_t start = block->start[axis], end = start + block->shape[axis];
        const int64_t borders[][2] = {{0, start}, {end, x->type.shape[axis] - end}};
        for (size_t i = 0; i < COUNT_OF(borders); i++)
            if (borders[i][1])
                lazy_write(graph, lazy_slice(graph, x, axis, borders[i][0], borders[i][1]),
                           lazy_slice(graph, result, axis, borders[i][0], borders[i][1]));
        x = lazy_slice(graph, x, axis, start, end - start);
        result = lazy_slice(graph, result, axis, start, end - start);
    }
}

static const struct lazy *assign_view(struct graph *graph, const struct lazy *x,
                                      const struct view *view, const struct lazy *values) {
    if (!lazy_count(values))
        return x;
    struct view block = block_of(graph, x, view, &values);
    if (lazy_count(values) == lazy_count(x))
        return values;
    bool copies_borders =
        lazy_count(values) > lazy_count(x) / 4 && array_type_bytes(&x->type) >= BORDERS_MIN_BYTES;
    for (uint32_t axis = 0; axis < block.rank; axis++)
        copies_borders &= block.step[axis] == 1;
    const struct lazy *result = lazy_output(graph, x->type);
    if (copies_borders)
        copy_borders(graph, x, result, &block);
    else
        lazy_write(graph, x, result);
    lazy_write(graph, values, lazy_view(graph, result, &block));
    return result;
}

static struct value build_assign(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    struct selection selection = selection_of(graph, x, args[1]);
    const struct view *view = &selection.view;
    const struct lazy *values = to_array_of(graph, args[2], x->type.dtype);
    if (selection.index_array_count)
        values = assign_picked(graph, &selection, lazy_view(graph, x, view), values);
    else
        values = lazy_broadcast(graph, without_extra_axes(graph, values, view->rank), view->rank,
                                view->shape);
    return array_value(assign_view(graph, x, view, values));
}

const struct function assignment_functions[] = {
    FUNCTION("assign", "x, index, values",
             "a copy of x after x[index] = values; s_[1:, ::2] makes an index",
             .build = build_assign, .free_parameters = PARAMETER(2)),
    {0},
};
