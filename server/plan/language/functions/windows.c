/* Convolution and pooling. Both slide a window over an image of shape (batch, channels, ...).
 *
 * The windows are a view of the padded image. Pooling reduces that view, and a convolution stores
 * it as a matrix and multiplies. Whatever they store has its channels last, so the rows of that
 * matrix are copied in long runs, and one layer's result suits the next. */
#include "server/plan/language/functions/families.h"

#include <math.h>

enum {
    MAX_SPATIAL_RANK = 3,
    MAX_SPACING = 1 << 16, /* of a stride or a dilation */
};

struct window {
    uint32_t rank;
    int64_t size[MAX_SPATIAL_RANK], stride[MAX_SPATIAL_RANK], dilation[MAX_SPATIAL_RANK];
    struct margin margins[MAX_SPATIAL_RANK + 2]; /* for (batch, ..., channels) */
};

/* From the window's first element to just past its last. */
static int64_t extent(const struct window *window, uint32_t axis) {
    return (window->size[axis] - 1) * window->dilation[axis] + 1;
}

static void to_spatial(struct graph *graph, struct value value, const char *what, uint32_t rank,
                       int64_t least, int64_t most, int64_t *numbers) {
    int64_t given[GPUOPS_MAX_RANK];
    uint32_t count = to_integers(graph, value, what, given);
    if (count != 1 && count != rank)
        refuse(graph, "%s must be given for %u axes, not %u", what, rank, count);
    for (uint32_t axis = 0; axis < rank; axis++) {
        numbers[axis] = given[axis % count];
        if (numbers[axis] < least || numbers[axis] > most)
            refuse(graph, "%s must be from %" PRId64 " to %" PRId64 ", not %" PRId64, what, least,
                   most, numbers[axis]);
    }
}

static const struct lazy *to_image(struct graph *graph, struct value value) {
    const struct lazy *x = to_array(graph, value);
    if (x->type.rank < 3 || x->type.rank > MAX_SPATIAL_RANK + 2)
        refuse(graph, "needs the shape (batch, channels) and 1 to %d more axes, not %s",
               MAX_SPATIAL_RANK, SHAPE_OF(x));
    return x;
}

/* `options` are stride, padding and dilation. The window has its rank and size. */
static void read_options(struct graph *graph, struct window *window, const struct lazy *x,
                         const struct value *options) {
    static const char *const paddings[] = {"same", "same_lower", NULL};
    to_spatial(graph, options[0], "stride", window->rank, 1, MAX_SPACING, window->stride);
    to_spatial(graph, options[2], "dilation", window->rank, 1, MAX_SPACING, window->dilation);
    if (options[1].kind != VALUE_TEXT) {
        to_margins(graph, options[1], window->rank, window->margins + 1);
        return;
    }
    int is_lower = to_choice(graph, options[1], "padding", paddings);
    for (uint32_t axis = 0; axis < window->rank; axis++) {
        int64_t length = x->type.shape[axis + 2];
        int64_t stride = window->stride[axis];
        int64_t last_start = ((length + stride - 1) / stride - 1) * stride;
        int64_t total = MAX(last_start + extent(window, axis) - length, 0);
        int64_t before = (total + is_lower) / 2;
        window->margins[axis + 1] = (struct margin){before, total - before, 0};
    }
}

/* From (batch, channels, ...) to (batch, places..., window..., channels). */
static const struct lazy *slide(struct graph *graph, const struct lazy *x,
                                const struct window *window, struct value fill) {
    uint32_t rank = window->rank;
    bool is_padded = false;
    for (uint32_t axis = 1; axis <= rank; axis++) {
        struct margin margin = window->margins[axis];
        is_padded |= margin.before || margin.after || margin.between;
    }
    if (!is_padded && lazy_count(x))
        x = lazy_store_with_last(graph, x, 1);
    x = lazy_pad(graph, lazy_move_axis(graph, x, 1, rank + 1), window->margins,
                 lazy_constant(graph, x->type.dtype, fill));
    struct view view = {0};
    view_add_axis(graph, &view, x->type.shape[0], 0, 1);
    for (uint32_t axis = 0; axis < rank; axis++) {
        int64_t length = x->type.shape[axis + 1], stride = window->stride[axis];
        if (length < extent(window, axis))
            refuse(graph,
                   "a window of %" PRId64 " does not fit axis %u, of %" PRId64 " with padding",
                   extent(window, axis), axis + 2, length);
        view_add_axis(graph, &view, (length - extent(window, axis)) / stride + 1, axis + 1, stride);
    }
    for (uint32_t axis = 0; axis < rank; axis++)
        view_add_axis(graph, &view, window->size[axis], axis + 1, window->dilation[axis]);
    view_add_axis(graph, &view, x->type.shape[rank + 1], rank + 1, 1);
    return lazy_view(graph, x, &view);
}

/* From any shape that starts with (batch, places...) to (batch, channels, places...). */
static const struct lazy *as_image(struct graph *graph, const struct lazy *x,
                                   const struct lazy *windows, uint32_t rank, int64_t channels) {
    struct array_type type = windows->type;
    type.shape[rank + 1] = channels;
    return lazy_move_axis(graph, lazy_reshape(graph, x, rank + 2, type.shape), rank + 1, 1);
}

/* With one input channel for each output, the products are too thin for a matrix product. */
static const struct lazy *convolve_channels(struct graph *graph, const struct lazy *windows,
                                            const struct lazy *weights, uint32_t rank) {
    gpuops_dtype dtype = windows->type.dtype, wide = dtype_class(dtype);
    weights = lazy_move_axis(graph, weights, 0, rank + 1);
    weights = lazy_reshape(graph, weights, rank + 1, weights->type.shape + 1);
    const struct lazy *terms = lazy_apply(graph, OP_MULTIPLY, lazy_cast(graph, windows, wide),
                                          lazy_cast(graph, weights, wide));
    return lazy_reduce(graph, terms, REDUCE_SUM, ((1U << rank) - 1) << (rank + 1), dtype);
}

/* Gives (places, groups, outputs of a group). */
static const struct lazy *convolve_groups(struct graph *graph, const struct lazy *windows,
                                          const struct lazy *weights, uint32_t rank,
                                          int64_t groups) {
    int64_t places = lazy_span(windows, 0, rank + 1), depth = lazy_span(weights, 1, rank + 2);
    int64_t outputs = weights->type.shape[0] / groups;
    struct array_type type = windows->type;
    type.shape[type.rank - 1] = groups;
    type.shape[type.rank] = weights->type.shape[1];
    windows = lazy_reshape(graph, windows, type.rank + 1, type.shape);
    windows = lazy_move_axis(graph, windows, type.rank - 1, 0);
    windows = lazy_reshape(graph, windows, 3, (int64_t[]){groups, places, depth});
    weights = lazy_move_axis(graph, weights, 1, rank + 1);
    weights = lazy_reshape(graph, weights, 3, (int64_t[]){groups, outputs, depth});
    return lazy_move_axis(graph, lazy_matmul(graph, windows, lazy_move_axis(graph, weights, 1, 2)),
                          0, 1);
}

static struct value convolve(struct graph *graph, const struct lazy *x, const struct lazy *weights,
                             struct value bias, const struct window *window, int64_t groups) {
    uint32_t rank = window->rank;
    int64_t outputs = weights->type.shape[0];
    gpuops_dtype dtype = dtype_promote(x->type.dtype, weights->type.dtype);
    if (dtype == GPUOPS_BOOL)
        refuse(graph, "does not take bool; convert with astype");
    weights = lazy_cast(graph, weights, dtype);
    const struct lazy *windows = slide(graph, lazy_cast(graph, x, dtype), window, integer_value(0));
    bool is_depthwise = weights->type.shape[1] == 1 && outputs == groups && lazy_count(windows);
    x = is_depthwise ? convolve_channels(graph, windows, weights, rank)
                     : convolve_groups(graph, windows, weights, rank, groups);
    x = as_image(graph, x, windows, rank, outputs);
    if (bias.kind == VALUE_NONE)
        return array_value(x);
    const struct lazy *added = to_array(graph, bias);
    if (added->type.rank != 1 || added->type.shape[0] != outputs)
        refuse(graph, "bias must have shape (%" PRId64 ",), not %s", outputs, SHAPE_OF(added));
    /* With the channels last, the bias can join the product. */
    struct value terms[] = {array_value(lazy_move_axis(graph, x, 1, rank + 1)), array_value(added)};
    return array_value(
        lazy_move_axis(graph, apply_operator(graph, OP_ADD, terms).array, rank + 1, 1));
}

/* From (inputs, outputs of a group, ...) to (outputs, inputs of a group, ...), back to front. */
static const struct lazy *transposed_weights(struct graph *graph, const struct lazy *weights,
                                             int64_t groups) {
    struct array_type type = weights->type;
    int64_t inputs = type.shape[0] / groups;
    struct view view = {0};
    view_add_axis(graph, &view, groups, 0, inputs);
    view_add_axis(graph, &view, type.shape[1], 1, 1);
    view_add_axis(graph, &view, inputs, 0, 1);
    for (uint32_t axis = 2; axis < type.rank; axis++) {
        view.start[axis] = type.shape[axis] - 1;
        view_add_axis(graph, &view, type.shape[axis], axis, -1);
    }
    type.shape[0] = groups * type.shape[1];
    type.shape[1] = inputs;
    return lazy_reshape(graph, lazy_view(graph, weights, &view), type.rank, type.shape);
}

static struct value build_conv(struct graph *graph, const struct value *args, int is_transposed) {
    const struct lazy *x = to_image(graph, args[0]), *weights = to_array(graph, args[1]);
    int64_t groups = to_integer(graph, args[6], "groups"), channels = x->type.shape[1];
    const int64_t *shape = weights->type.shape;
    if (weights->type.rank != x->type.rank || !lazy_count(weights) || groups < 1 ||
        shape[0] % groups || channels % groups ||
        (is_transposed ? shape[0] != channels : shape[1] != channels / groups))
        refuse(graph, "weights of shape %s in %" PRId64 " groups do not match shape %s",
               SHAPE_OF(weights), groups, SHAPE_OF(x));
    struct window window = {.rank = x->type.rank - 2};
    memcpy(window.size, shape + 2, window.rank * sizeof *shape);
    if (is_transposed && args[4].kind == VALUE_TEXT)
        refuse(graph, "padding must be numbers, not a string");
    read_options(graph, &window, x, args + 3);
    if (!is_transposed)
        return convolve(graph, x, weights, args[2], &window, groups);
    /* It is the convolution of an image that has zeroes between its elements. */
    for (uint32_t axis = 0; axis < window.rank; axis++) {
        struct margin *margin = &window.margins[axis + 1];
        int64_t full = extent(&window, axis) - 1;
        *margin =
            (struct margin){full - margin->before, full - margin->after, window.stride[axis] - 1};
        window.stride[axis] = 1;
    }
    return convolve(graph, x, transposed_weights(graph, weights, groups), args[2], &window, groups);
}

/* Pads the ends so that a last window fits, if it starts before the padding. */
static void round_up_places(struct window *window, const struct lazy *x) {
    for (uint32_t axis = 0; axis < window->rank; axis++) {
        struct margin *margin = &window->margins[axis + 1];
        int64_t end = margin->before + x->type.shape[axis + 2], stride = window->stride[axis];
        int64_t room = end + margin->after - extent(window, axis);
        int64_t missing = (stride - room % stride) % stride;
        if (room + missing < end)
            margin->after += missing;
    }
}

/* How many elements of each window lie from `first` up to `end` of the padded axis. */
static const struct lazy *count_inside(struct graph *graph, const struct window *window,
                                       uint32_t axis, int64_t places, int64_t first, int64_t end) {
    const struct lazy *starts = lazy_apply_number(graph, OP_MULTIPLY, lazy_iota(graph, places),
                                                  integer_value(window->stride[axis]));
    const struct lazy *steps =
        lazy_apply_number(graph, OP_MULTIPLY, lazy_iota(graph, window->size[axis]),
                          integer_value(window->dilation[axis]));
    const struct lazy *at = lazy_apply(graph, OP_ADD, lazy_insert_axis(graph, starts, 1), steps);
    const struct lazy *is_inside = lazy_apply(
        graph, OP_BITWISE_AND, lazy_apply_number(graph, OP_GREATER_EQUAL, at, integer_value(first)),
        lazy_apply_number(graph, OP_LESS, at, integer_value(end)));
    const struct lazy *count = lazy_reduce(graph, is_inside, REDUCE_SUM, 2, GPUOPS_I64);
    int64_t shape[] = {places, 1, 1};
    return lazy_reshape(graph, count, window->rank - axis, shape);
}

static struct value build_pool(struct graph *graph, const struct value *args, int averages) {
    const struct lazy *x = to_image(graph, args[0]);
    uint32_t rank = x->type.rank - 2;
    struct window asked = {.rank = rank};
    to_spatial(graph, args[1], "size", rank, 1, INT32_MAX, asked.size);
    read_options(
        graph, &asked, x,
        (struct value[]){args[2].kind == VALUE_NONE ? args[1] : args[2], args[3], args[4]});
    struct window window = asked;
    if (to_flag(graph, args[5], "ceil_mode"))
        round_up_places(&window, x);
    gpuops_dtype dtype = averages ? dtype_as_float(x->type.dtype) : x->type.dtype;
    struct value fill = averages || dtype == GPUOPS_BOOL ? integer_value(0)
                        : dtype_is_float(dtype)          ? real_value(-INFINITY)
                                                         : integer_value(dtype_lowest(dtype));
    const struct lazy *windows = slide(graph, lazy_cast(graph, x, dtype), &window, fill);
    int64_t channels = x->type.shape[1];
    if (!lazy_count(windows))
        return array_value(as_image(graph, windows, windows, rank, channels));
    gpuops_dtype wide = averages ? dtype_class(dtype) : dtype;
    const struct lazy *pooled = lazy_reduce(graph, windows, averages ? REDUCE_SUM : REDUCE_MAX,
                                            ((1U << rank) - 1) << (rank + 1), wide);
    pooled = as_image(graph, pooled, windows, rank, channels);
    for (uint32_t axis = 0; averages && axis < rank; axis++) {
        struct margin margin = asked.margins[axis + 1], used = window.margins[axis + 1];
        bool counts_padding = to_flag(graph, args[6], "count_padding");
        int64_t first = counts_padding ? 0 : margin.before;
        int64_t after = counts_padding ? margin.after : 0;
        const struct lazy *count =
            first <= 0 && used.after <= after
                ? lazy_constant(graph, GPUOPS_I64, integer_value(window.size[axis]))
                : count_inside(graph, &window, axis, pooled->type.shape[axis + 2], first,
                               margin.before + x->type.shape[axis + 2] + after);
        pooled = lazy_apply(graph, OP_DIVIDE, pooled, lazy_cast(graph, count, wide));
    }
    return array_value(lazy_cast(graph, pooled, dtype));
}

#define CONVOLVING "x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1"
#define POOLING "x, size, stride=None, padding=0, *, dilation=1, ceil_mode=False"

const struct function window_functions[] = {
    FUNCTION("conv", CONVOLVING, "the convolution of neural networks, over 1 to 3 axes",
             .build = build_conv),
    FUNCTION("conv_transpose", CONVOLVING, "the transpose of conv, which enlarges",
             .build = build_conv, .variant = true),
    FUNCTION("max_pool", POOLING, "the greatest element of each window", .build = build_pool),
    FUNCTION("avg_pool", POOLING ", count_padding=True", "the mean of each window",
             .build = build_pool, .variant = true),
    {0},
};
