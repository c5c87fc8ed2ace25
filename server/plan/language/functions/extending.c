/* Functions that make an array larger, or cut it in parts: pad, tile, repeat and split. */
#include "server/plan/language/functions/families.h"

/* A sum of a few of these cannot overflow. */
#define MAX_MARGIN ((int64_t)MAX_ARRAY_BYTES)

static int64_t to_margin(struct graph *graph, struct value value) {
    int64_t margin = to_integer(graph, value, "padding");
    if (margin < -MAX_MARGIN || margin > MAX_MARGIN)
        refuse_past_limit(graph, "padding of %" PRId64 " is too large", margin);
    return margin;
}

static struct margin to_pair(struct graph *graph, struct value value) {
    if (!value_is_sequence(value))
        return (struct margin){to_margin(graph, value), to_margin(graph, value), 0};
    const struct sequence *pair = value.sequence;
    if (pair->count < 1 || pair->count > 2)
        refuse(graph, "an axis is padded by a number or (before, after), not %s",
               describe(value).text);
    return (struct margin){to_margin(graph, pair->items[0]),
                           to_margin(graph, pair->items[pair->count - 1]), 0};
}

void to_margins(struct graph *graph, struct value value, uint32_t count, struct margin *margins) {
    size_t given = value_is_sequence(value) ? value.sequence->count : 1;
    if (given != count && given != 1)
        refuse(graph, "padding must be given for %u axes, not %zu", count, given);
    for (uint32_t axis = 0; axis < count; axis++)
        margins[axis] =
            to_pair(graph, value_is_sequence(value) ? value.sequence->items[axis % given] : value);
}

const struct lazy *lazy_pad(struct graph *graph, const struct lazy *x, const struct margin *margins,
                            const struct lazy *fill) {
    struct array_type type = x->type;
    struct view inside = {0}, kept = {0};
    bool grows = false;
    for (uint32_t axis = 0; axis < type.rank; axis++) {
        struct margin margin = margins[axis];
        int64_t length = type.shape[axis], step = margin.between + 1;
        if (length > MAX_MARGIN / step)
            refuse_past_limit(graph, "the padded array is too large");
        int64_t spread = length ? (length - 1) * step + 1 : 0;
        if (spread + margin.before + margin.after < 0)
            refuse(graph, "padding crops more than axis %u has", axis);
        inside.start[axis] = MAX(margin.before, 0);
        kept.start[axis] = MAX(-margin.before, 0);
        view_add_axis(graph, &inside, length, axis, step);
        view_add_axis(graph, &kept, spread + margin.before + margin.after, axis, 1);
        type.shape[axis] = spread + MAX(margin.before, 0) + MAX(margin.after, 0);
        grows |= type.shape[axis] > length;
    }
    if (grows) {
        const struct lazy *whole = lazy_output(graph, type);
        if (lazy_count(whole))
            lazy_write(graph, lazy_broadcast(graph, fill, type.rank, type.shape), whole);
        if (lazy_count(x))
            lazy_write(graph, x, lazy_view(graph, whole, &inside));
        x = whole;
    }
    return lazy_view(graph, x, &kept);
}

enum pad_mode {
    PAD_CONSTANT,
    PAD_EDGE,
    PAD_WRAP,
    PAD_REFLECT,
    PAD_SYMMETRIC,
};

/* For each place of a padded axis, the element that it repeats. */
static const struct lazy *repeated_indices(struct graph *graph, int64_t length,
                                           struct margin margin, enum pad_mode mode) {
    const struct lazy *at = lazy_iota(graph, length + margin.before + margin.after);
    at = lazy_apply_number(graph, OP_SUBTRACT, at, integer_value(margin.before));
    if (mode == PAD_EDGE || length == 1)
        return lazy_apply_number(graph, OP_MINIMUM, lazy_apply(graph, OP_RELU, at, NULL),
                                 integer_value(length - 1));
    if (mode == PAD_WRAP)
        return lazy_apply_number(graph, OP_REMAINDER, at, integer_value(length));
    int64_t period = 2 * (length - (mode == PAD_REFLECT));
    at = lazy_apply_number(graph, OP_REMAINDER, at, integer_value(period));
    const struct lazy *mirror =
        lazy_constant(graph, GPUOPS_I64, integer_value(period - (mode == PAD_SYMMETRIC)));
    return lazy_apply(graph, OP_MINIMUM, at, lazy_apply(graph, OP_SUBTRACT, mirror, at));
}

static struct value build_pad(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    static const char *const modes[] = {"constant", "edge", "wrap", "reflect", "symmetric", NULL};
    const struct lazy *x = to_array(graph, args[0]);
    enum pad_mode mode = (enum pad_mode)to_choice(graph, args[2], "mode", modes);
    struct margin margins[GPUOPS_MAX_RANK];
    /* To NumPy, two plain numbers are (before, after) of every axis. */
    bool is_pair = value_is_sequence(args[1]) && args[1].sequence->count == 2 &&
                   !value_is_sequence(args[1].sequence->items[0]);
    if (!is_pair)
        to_margins(graph, args[1], x->type.rank, margins);
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        if (is_pair)
            margins[axis] = to_pair(graph, args[1]);
        if (margins[axis].before < 0 || margins[axis].after < 0)
            refuse(graph, "pad_width cannot be negative; a slice crops");
    }
    const struct lazy *fill = to_array_of(graph, args[3], x->type.dtype);
    if (fill->type.rank)
        refuse(graph, "constant_values must be one number, not %s", describe(args[3]).text);
    if (mode == PAD_CONSTANT)
        return array_value(lazy_pad(graph, x, margins, fill));
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        if (!margins[axis].before && !margins[axis].after)
            continue;
        if (!x->type.shape[axis])
            refuse(graph, "axis %u of shape %s has nothing to repeat", axis, SHAPE_OF(x));
        x = lazy_take(graph, x, axis,
                      repeated_indices(graph, x->type.shape[axis], margins[axis], mode));
    }
    return array_value(x);
}

static struct value build_tile(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t times[GPUOPS_MAX_RANK];
    uint32_t count = to_integers(graph, args[1], "reps", times);
    while (x->type.rank < count)
        x = lazy_insert_axis(graph, x, 0);
    struct view view = {0};
    struct array_type type = x->type;
    uint32_t first = type.rank - count;
    for (uint32_t axis = 0; axis < type.rank; axis++) {
        if (axis >= first && times[axis - first] != 1)
            view_add_axis(graph, &view, times[axis - first], 0, 0);
        if (type.shape[axis] != 1)
            view_add_axis(graph, &view, type.shape[axis], axis, 1);
    }
    /* This refuses a count that is negative or too large. */
    const struct lazy *copies = lazy_view(graph, x, &view);
    for (uint32_t axis = first; axis < type.rank; axis++)
        if (__builtin_mul_overflow(type.shape[axis], times[axis - first], &type.shape[axis]))
            refuse_past_limit(graph, "the tiled array is too large");
    return array_value(lazy_reshape(graph, copies, type.rank, type.shape));
}

static const struct lazy *repeat_evenly(struct graph *graph, const struct lazy *x, uint32_t axis,
                                        int64_t times) {
    struct array_type type = x->type;
    if (times < 0)
        refuse(graph, "repeats cannot be negative");
    if (__builtin_mul_overflow(type.shape[axis], times, &type.shape[axis]))
        refuse_past_limit(graph, "the repeated array is too large");
    x = lazy_insert_axis(graph, x, axis + 1);
    struct array_type spread = x->type;
    spread.shape[axis + 1] = times;
    return lazy_reshape(graph, lazy_broadcast(graph, x, spread.rank, spread.shape), type.rank,
                        type.shape);
}

static struct value build_repeat(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axis = to_axis_or_flatten(graph, args[2], &x);
    if (value_is_weak(args[1]))
        return array_value(repeat_evenly(graph, x, axis, to_integer(graph, args[1], "repeats")));
    const struct lazy *repeats = to_array(graph, args[1]);
    if (dtype_is_float(repeats->type.dtype) && lazy_count(repeats))
        refuse(graph, "repeats must be integers, not %s", describe(array_value(repeats)).text);
    repeats = lazy_broadcast(graph, repeats, 1, &x->type.shape[axis]);
    if (!lazy_count(repeats))
        return array_value(x);
    /* In f64, a total that is too large does not wrap. */
    const struct lazy *reals = lazy_cast(graph, repeats, GPUOPS_F64);
    probe_check(graph, lazy_apply_number(graph, OP_LESS, reals, integer_value(0)),
                "repeats cannot be negative");
    const struct lazy *places =
        lazy_iota(graph, probe_answer(graph, probe_ask(graph, lazy_total(graph, reals))));
    const struct lazy *ends = lazy_cumsum(graph, lazy_cast(graph, repeats, GPUOPS_I64), 0);
    return array_value(lazy_take(graph, x, axis, lazy_searchsorted(graph, ends, places, true)));
}

static int64_t to_cut(struct graph *graph, struct value value, int64_t length) {
    int64_t cut = to_integer(graph, value, "an index");
    return cut < 0 ? MAX(cut + length, 0) : MIN(cut, length);
}

static struct value build_split(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    uint32_t axis = to_axis(graph, args[2], x);
    const struct sequence *cuts = value_is_sequence(args[1]) ? args[1].sequence : NULL;
    int64_t length = x->type.shape[axis], start = 0;
    int64_t count = cuts ? (int64_t)cuts->count + 1 : to_integer(graph, args[1], "sections");
    if (count > MAX_PLAN_STEPS)
        refuse_past_limit(graph, "gives at most %d parts, not %" PRId64, MAX_PLAN_STEPS, count);
    if (!cuts && (count < 1 || length % count))
        refuse(graph, "axis %u of shape %s does not split in %" PRId64 " equal parts", axis,
               SHAPE_OF(x), count);
    /* One step computes all the parts, where each would otherwise need its own. */
    if (x->node->opcode != OP_INPUT && lazy_count(x) && count > 1)
        x = lazy_store(graph, x, ANY_MEMORY);
    struct value parts = sequence_new(graph, VALUE_TUPLE, (size_t)count);
    for (int64_t i = 0; i < count; i++) {
        int64_t end = i == count - 1 ? length
                      : cuts         ? to_cut(graph, cuts->items[i], length)
                                     : start + length / count;
        parts.sequence->items[i] =
            array_value(lazy_slice(graph, x, axis, start, MAX(end - start, 0)));
        start = end;
    }
    return parts;
}

const struct function extending_functions[] = {
    FUNCTION("pad", "x, pad_width, mode=\"constant\", *, constant_values=0",
             "adds margins: constant, edge, wrap, reflect or symmetric", .build = build_pad),
    FUNCTION("tile", "x, reps", "copies of x side by side", .build = build_tile),
    FUNCTION("repeat", "x, repeats, axis=None", "each element several times in a row",
             .build = build_repeat),
    FUNCTION("split", "x, indices_or_sections, axis=0",
             "a tuple of equal parts, or of the parts between indices", .build = build_split),
    {0},
};
