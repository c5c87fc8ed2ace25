/* Functions of sampled signals: interp, convolve and correlate. */
#include "server/plan/language/functions/families.h"

static const struct lazy *element(struct graph *graph, const struct lazy *vector, int64_t index) {
    return drop_axes(graph, lazy_slice(graph, vector, 0, index, 1), 1);
}

static const struct lazy *unless_nan(struct graph *graph, const struct lazy *x,
                                     const struct lazy *otherwise) {
    return lazy_where(graph, lazy_apply(graph, OP_ISNAN, x, NULL), otherwise, x);
}

/* The line between the two points around each x. There are at least two points. */
static const struct lazy *on_lines(struct graph *graph, const struct lazy *x, const struct lazy *xp,
                                   const struct lazy *fp) {
    int64_t lines = lazy_count(xp) - 1;
    const struct lazy *line =
        lazy_searchsorted(graph, lazy_slice(graph, xp, 0, 1, lines - 1), x, true);
    const struct lazy *xs[2], *ys[2], *from[2];
    for (int end = 0; end < 2; end++) {
        xs[end] = lazy_take(graph, lazy_slice(graph, xp, 0, end, lines), 0, line);
        ys[end] = lazy_take(graph, lazy_slice(graph, fp, 0, end, lines), 0, line);
    }
    const struct lazy *slope =
        lazy_apply(graph, OP_DIVIDE, lazy_apply(graph, OP_SUBTRACT, ys[1], ys[0]),
                   lazy_apply(graph, OP_SUBTRACT, xs[1], xs[0]));
    for (int end = 0; end < 2; end++)
        from[end] = lazy_apply(
            graph, OP_ADD, ys[end],
            lazy_apply(graph, OP_MULTIPLY, slope, lazy_apply(graph, OP_SUBTRACT, x, xs[end])));
    /* As in NumPy, where an infinite end gives NaN, the line is computed from its other end. If
     * that fails too and the ends are equal, their value is the result. */
    const struct lazy *level =
        lazy_where(graph, lazy_apply(graph, OP_EQUAL, ys[0], ys[1]), ys[0], from[1]);
    const struct lazy *y = unless_nan(graph, from[0], unless_nan(graph, from[1], level));
    for (int end = 0; end < 2; end++)
        y = lazy_where(graph, lazy_apply(graph, OP_EQUAL, x, xs[end]), ys[end], y);
    return lazy_where(graph, lazy_apply(graph, OP_ISNAN, x, NULL), x, y);
}

static struct value build_interp(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array_of(graph, args[0], GPUOPS_F64);
    const struct lazy *xp = lazy_cast(graph, to_vector(graph, args[1], "xp"), GPUOPS_F64);
    const struct lazy *fp = lazy_cast(graph, to_vector(graph, args[2], "fp"), GPUOPS_F64);
    int64_t count = lazy_count(xp);
    if (!count || lazy_count(fp) != count)
        refuse(graph, "xp and fp need one length above 0, not shapes %s and %s", SHAPE_OF(xp),
               SHAPE_OF(fp));
    xp = lazy_store(graph, xp, DEVICE_MEMORY);
    fp = lazy_store(graph, fp, DEVICE_MEMORY);
    const struct lazy *y = count > 1 ? on_lines(graph, x, xp, fp) : element(graph, fp, 0);
    for (int end = 0; end < 2; end++) {
        struct value given = args[3 + end];
        const struct lazy *beyond = given.kind == VALUE_NONE
                                        ? element(graph, fp, end * (count - 1))
                                        : to_array_of(graph, given, GPUOPS_F64);
        if (beyond->type.rank)
            refuse(graph, "%s must be one number, not %s", end ? "right" : "left",
                   describe(given).text);
        y = lazy_where(
            graph,
            lazy_apply(graph, end ? OP_GREATER : OP_LESS, x, element(graph, xp, end * (count - 1))),
            beyond, y);
    }
    return array_value(y);
}

/* Each run of `width` elements of the vector, once it has margins of zeroes, as a row. */
static const struct lazy *padded_windows(struct graph *graph, const struct lazy *x,
                                         struct margin margin, int64_t width) {
    x = lazy_pad(graph, x, &margin, lazy_constant(graph, x->type.dtype, integer_value(0)));
    struct view view = {0};
    view_add_axis(graph, &view, lazy_count(x) - width + 1, 0, 1);
    view_add_axis(graph, &view, width, 0, 1);
    return lazy_view(graph, x, &view);
}

enum mode {
    MODE_FULL,
    MODE_SAME,
    MODE_VALID,
};

/* One reduction, with the shorter vector sliding over the longer. */
static struct value build_convolve(struct graph *graph, const struct value *args, int correlates) {
    static const char *const modes[] = {"full", "same", "valid", NULL};
    const struct lazy *a = to_vector(graph, args[0], "a"), *v = to_vector(graph, args[1], "v");
    enum mode mode = (enum mode)to_choice(graph, args[2], "mode", modes);
    if (!lazy_count(a) || !lazy_count(v))
        refuse(graph, "takes no empty vector, as in shapes %s and %s", SHAPE_OF(a), SHAPE_OF(v));
    gpuops_dtype dtype = dtype_promote(a->type.dtype, v->type.dtype), wide = dtype_class(dtype);
    if (correlates)
        v = lazy_stepped_slice(graph, v, 0, lazy_count(v) - 1, lazy_count(v), -1);
    bool swaps = lazy_count(v) > lazy_count(a);
    const struct lazy *longer = lazy_cast(graph, swaps ? v : a, wide),
                      *taps = lazy_cast(graph, swaps ? a : v, wide);
    int64_t width = lazy_count(taps);
    taps = lazy_stepped_slice(graph, taps, 0, width - 1, width, -1);
    struct margin margin = {0};
    if (mode == MODE_FULL)
        margin.before = margin.after = width - 1;
    if (mode == MODE_SAME) {
        margin.before = (width - (correlates && swaps)) / 2;
        margin.after = width - 1 - margin.before;
    }
    const struct lazy *terms =
        lazy_apply(graph, OP_MULTIPLY, padded_windows(graph, longer, margin, width), taps);
    /* An infinite tap over a margin must add nothing. */
    if (dtype_is_float(dtype) && mode != MODE_VALID) {
        const struct lazy *all = lazy_filled(
            graph, checked_type(graph, GPUOPS_BOOL, 1, longer->type.shape), truth_value(true));
        terms = lazy_where(graph, padded_windows(graph, all, margin, width), terms,
                           lazy_constant(graph, wide, integer_value(0)));
    }
    return array_value(
        lazy_cast(graph, drop_axes(graph, lazy_sum(graph, terms, 1 << 1), 1 << 1), dtype));
}

const struct function signal_functions[] = {
    FUNCTION("interp", "x, xp, fp, left=None, right=None",
             "at x, the lines through the points (xp, fp); xp ascends", .build = build_interp,
             .free_parameters = PARAMETER(0) | PARAMETER(3) | PARAMETER(4)),
    FUNCTION("convolve", "a, v, mode=\"full\"",
             "the convolution of two vectors: full, same or valid", .build = build_convolve),
    FUNCTION("correlate", "a, v, mode=\"valid\"", "convolve, with v reversed",
             .build = build_convolve, .variant = true),
    {0},
};
