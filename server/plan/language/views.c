/* Slices, transposes, broadcasts and reshapes, made by changing the strides of an array's loads. */
#include "server/plan/language/graph.h"

#include <string.h>

/* Fills in the zeroed strides of `moved`, and adds to its offset. False if none can express it. */
typedef bool restride(const struct array_type *from, const int64_t *strides, const struct view *to,
                      struct node *moved);

/* Applies the view to each load of `x`. Null if the strides of one cannot express it. */
static const struct lazy *push_to_loads(struct graph *graph, const struct lazy *x,
                                        const struct view *view, restride *move) {
    struct array_type type = checked_type(graph, x->type.dtype, view->rank, view->shape);
    if (!array_type_count(&type))
        return lazy_new(graph, type, NULL);
    if (derived_find(x, DERIVED_BIASED, 0))
        x = lazy_store(graph, x, ANY_MEMORY);
    struct schedule schedule;
    struct node *images[FORMULA_MAX_LENGTH], *image = NULL;
    schedule_nodes(graph, node_prefer_stored(x->node, &x->type), &schedule);
    for (unsigned place = 0; place < schedule.count; place++) {
        const struct scheduled *entry = &schedule.entries[place];
        const struct node *node = entry->node;
        struct node moved = {.opcode = node->opcode,
                             .dtype = node->dtype,
                             .source = node->source,
                             .datum = node->datum};
        if (node->opcode == OP_INPUT &&
            !move(&x->type, load_strides(node, x->type.rank), view, &moved))
            return NULL;
        for (unsigned i = 0; i < 3 && node->operands[i]; i++)
            moved.operands[i] = images[entry->operands[i]];
        image = node->operands[0] ? node_fuse(graph, &type, &moved) : node_intern(graph, &moved);
        images[place] = image;
    }
    return lazy_new(graph, type, image);
}

static bool follow_view(const struct array_type *from, const int64_t *strides,
                        const struct view *to, struct node *moved) {
    for (uint32_t axis = 0; axis < from->rank; axis++)
        moved->datum += to->start[axis] * strides[axis];
    for (uint32_t axis = 0; axis < to->rank; axis++)
        if (to->shape[axis] > 1 && to->step[axis])
            moved->stride[GPUOPS_MAX_RANK - to->rank + axis] =
                to->step[axis] * strides[to->from[axis]];
    return true;
}

/* From the last axis on, each new axis must lie within a run of old ones that could merge. */
static bool follow_reshape(const struct array_type *from, const int64_t *strides,
                           const struct view *to, struct node *moved) {
    uint32_t old = from->rank;
    int64_t left_in_run = 1, stride = 0;
    for (uint32_t axis = to->rank; axis--;) {
        int64_t length = to->shape[axis];
        if (length == 1)
            continue;
        while (left_in_run % length && old) {
            if (from->shape[--old] == 1)
                continue;
            if (left_in_run == 1)
                stride = strides[old];
            else if (strides[old] != stride * left_in_run)
                return false;
            left_in_run *= from->shape[old];
        }
        moved->stride[GPUOPS_MAX_RANK - to->rank + axis] = stride;
        stride *= length;
        left_in_run /= length;
    }
    return true;
}

void view_add_axis(struct graph *graph, struct view *view, int64_t length, uint32_t from,
                   int64_t step) {
    if (view->rank == GPUOPS_MAX_RANK)
        refuse_past_limit(graph, "an array has at most %d axes", GPUOPS_MAX_RANK);
    view->shape[view->rank] = length;
    view->from[view->rank] = from;
    view->step[view->rank++] = step;
}

const struct lazy *lazy_view(struct graph *graph, const struct lazy *x, const struct view *view) {
    return push_to_loads(graph, x, view, follow_view);
}

const struct lazy *lazy_permute(struct graph *graph, const struct lazy *x, const uint32_t *axes) {
    struct view view = {0};
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        view_add_axis(graph, &view, x->type.shape[axes[axis]], axes[axis], 1);
    return lazy_view(graph, x, &view);
}

const struct lazy *lazy_move_axis(struct graph *graph, const struct lazy *x, uint32_t from,
                                  uint32_t to) {
    if (from == to)
        return x;
    uint32_t axes[GPUOPS_MAX_RANK], next = 0;
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        next += next == from;
        axes[axis] = axis == to ? from : next++;
    }
    return lazy_permute(graph, x, axes);
}

const struct lazy *lazy_store_with_last(struct graph *graph, const struct lazy *x, uint32_t axis) {
    uint32_t last = x->type.rank - 1;
    const struct lazy *moved = lazy_move_axis(graph, x, axis, last);
    const struct lazy *stored =
        lazy_move_axis(graph, lazy_store(graph, moved, DEVICE_MEMORY), last, axis);
    note_permuted_store(graph, x, stored);
    return stored;
}

const struct lazy *lazy_insert_axis(struct graph *graph, const struct lazy *x, uint32_t axis) {
    struct view view = {0};
    for (uint32_t old = 0; old <= x->type.rank; old++) {
        if (old == axis)
            view_add_axis(graph, &view, 1, 0, 0);
        if (old < x->type.rank)
            view_add_axis(graph, &view, x->type.shape[old], old, 1);
    }
    return lazy_view(graph, x, &view);
}

const struct lazy *lazy_slice(struct graph *graph, const struct lazy *x, uint32_t axis,
                              int64_t start, int64_t length) {
    return lazy_stepped_slice(graph, x, axis, start, length, 1);
}

const struct lazy *lazy_stepped_slice(struct graph *graph, const struct lazy *x, uint32_t axis,
                                      int64_t start, int64_t length, int64_t step) {
    struct view view = {0};
    for (uint32_t old = 0; old < x->type.rank; old++)
        view_add_axis(graph, &view, old == axis ? length : x->type.shape[old], old, 1);
    view.start[axis] = start;
    view.step[axis] = step;
    return lazy_view(graph, x, &view);
}

const struct lazy *lazy_reshape(struct graph *graph, const struct lazy *x, size_t rank,
                                const int64_t *shape) {
    if (rank == x->type.rank && !memcmp(shape, x->type.shape, rank * sizeof *shape))
        return x;
    struct view view = {0};
    for (size_t axis = 0; axis < rank; axis++)
        view_add_axis(graph, &view, shape[axis], 0, 0);
    const struct lazy *reshaped = push_to_loads(graph, x, &view, follow_reshape);
    return reshaped ? reshaped
                    : push_to_loads(graph, lazy_store(graph, x, ANY_MEMORY), &view, follow_reshape);
}

const struct lazy *lazy_flatten(struct graph *graph, const struct lazy *x) {
    return lazy_reshape(graph, x, 1, (int64_t[]){lazy_count(x)});
}

const struct lazy *lazy_broadcast(struct graph *graph, const struct lazy *x, size_t rank,
                                  const int64_t *shape) {
    struct array_type type = checked_type(graph, x->type.dtype, rank, shape);
    struct array_type common = broadcast_type(graph, &x->type, &type);
    if (!array_type_equal(&common, &type))
        refuse(graph, "shape %s does not broadcast to %s", SHAPE_OF(x),
               shape_text(rank, shape).text);
    return lazy_new(graph, type, x->node);
}
