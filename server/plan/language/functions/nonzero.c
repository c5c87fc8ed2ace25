/* The positions of the elements that are not zero, for nonzero and for indexing by a mask. */
#include "server/plan/language/functions/families.h"

size_t ask_nonzero_count(struct graph *graph, const struct lazy *x) {
    return probe_ask(graph, lazy_total(graph, lazy_cast(graph, x, GPUOPS_BOOL)));
}

const struct lazy *lazy_flatnonzero(struct graph *graph, const struct lazy *x) {
    const struct lazy *mask = lazy_cast(graph, x, GPUOPS_BOOL);
    const struct lazy *positions = derived_find(mask, DERIVED_POSITIONS, 0);
    if (positions)
        return positions;
    int64_t length = lazy_count(mask);
    int64_t count = length ? probe_answer(graph, ask_nonzero_count(graph, mask)) : 0;
    return lazy_true_positions(graph, mask, MAX(MIN(count, length), 0));
}

const struct lazy *lazy_true_positions(struct graph *graph, const struct lazy *mask,
                                       int64_t count) {
    const struct lazy *positions = derived_find(mask, DERIVED_POSITIONS, 0);
    if (positions)
        return positions;
    int64_t length = lazy_count(mask);
    positions = lazy_output(graph, checked_type(graph, GPUOPS_I64, 1, &count));
    if (!count)
        return positions;
    struct step step = {STEP_NONZERO, .nonzero = {.output = operand_of(graph, positions->node),
                                                  .length = length,
                                                  .count = count}};
    step_bind_input(graph, &step, &step.nonzero.mask, mask);
    step_emit(graph, &step);
    return derived_add(graph, mask, DERIVED_POSITIONS, 0, positions);
}

static struct value build_nonzero(struct graph *graph, const struct value *args, int is_flat) {
    const struct lazy *x = to_array(graph, args[0]);
    if (!is_flat && !x->type.rank)
        refuse(graph, "needs at least one axis, but the shape is ()");
    const struct lazy *rest = lazy_flatnonzero(graph, x);
    if (is_flat)
        return array_value(rest);
    struct value indices = sequence_new(graph, VALUE_TUPLE, x->type.rank);
    for (uint32_t axis = x->type.rank - 1; axis > 0; axis--) {
        struct value length = integer_value(x->type.shape[axis]);
        indices.sequence->items[axis] =
            array_value(lazy_apply_number(graph, OP_REMAINDER, rest, length));
        rest = lazy_apply_number(graph, OP_FLOOR_DIVIDE, rest, length);
    }
    indices.sequence->items[0] = array_value(rest);
    return indices;
}

const struct function nonzero_functions[] = {
    FUNCTION("nonzero", "x", "for each axis, the indices of the elements that are not zero",
             .build = build_nonzero),
    FUNCTION("flatnonzero", "x", "the same, in the flattened array", .build = build_nonzero,
             .variant = true),
    {0},
};
