/* What a subscript selects, for reading it (indexing.c) and for assigning to it (assignment.c). */
#pragma once

#include "server/plan/language/functions/families.h"

/* NumPy's advanced index: integers or a mask in a subscript. It picks from `span` axes of the
 * view, starting at `axis`. */
struct index_array {
    const struct lazy *array;
    uint32_t axis, span;
};

struct selection {
    struct view view;
    struct index_array index_arrays[GPUOPS_MAX_RANK];
    uint32_t index_array_count;
    bool is_separated; /* something stands between the arrays, so their axes come first */
};

struct selection selection_of(struct graph *graph, const struct lazy *x, struct value index);

/* The selection's view, with the picked axes together. */
struct picked_axes {
    uint32_t first;                  /* of the picked axes */
    uint32_t order[GPUOPS_MAX_RANK]; /* the permutation of the view's axes */
    const struct lazy *permuted;
    uint32_t rank; /* once they have merged into one */
    int64_t shape[GPUOPS_MAX_RANK + 1];
};
/* `x` is the view, and there is an array in the index. */
struct picked_axes join_picked_axes(struct graph *graph, const struct selection *selection,
                                    const struct lazy *x);
/* Positions in the picked axes of the view `x`, taken as one axis. A mask costs a probe. */
const struct lazy *picked_positions(struct graph *graph, const struct selection *selection,
                                    const struct lazy *x);
