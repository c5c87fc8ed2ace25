/* Values between an array's elements: each is a weighted sum of its neighbours along one axis. */
#include "server/plan/language/functions/families.h"

#include <math.h>

enum method {
    METHOD_NEAREST,
    METHOD_LINEAR,
    METHOD_CUBIC,
};

static const char *const methods[] = {"nearest", "linear", "cubic", NULL};

/* PyTorch's coefficients: OpenCV's, and with antialiasing Pillow's. */
#define DEFAULT_CUBIC (-0.75)
#define ANTIALIASED_CUBIC (-0.5)
#define MAX_STRETCH 1e9

struct filter {
    enum method method;
    double stretch; /* widens it, to smooth what is made smaller */
    double cubic;   /* the coefficient of Keys's kernel, its slope at 1 */
    bool skips_outside;
};

static const struct lazy *with(struct graph *graph, const struct lazy *x, enum opcode opcode,
                               double number) {
    return lazy_apply_number(graph, opcode, x, real_value(number));
}

/* The coefficients start with that of the third power. */
static const struct lazy *polynomial(struct graph *graph, const struct lazy *x,
                                     const double *coefficients) {
    const struct lazy *sum = lazy_constant(graph, x->type.dtype, real_value(coefficients[0]));
    for (int i = 1; i < 4; i++)
        sum = with(graph, lazy_apply(graph, OP_MULTIPLY, sum, x), OP_ADD, coefficients[i]);
    return sum;
}

static const struct lazy *filter_weights(struct graph *graph, const struct lazy *distance,
                                         const struct filter *filter) {
    distance = with(graph, lazy_apply(graph, OP_ABS, distance, NULL), OP_DIVIDE, filter->stretch);
    if (filter->method == METHOD_LINEAR)
        return with(graph, with(graph, with(graph, distance, OP_MINIMUM, 1), OP_MULTIPLY, -1),
                    OP_ADD, 1);
    double a = filter->cubic;
    distance = with(graph, distance, OP_MINIMUM, 2);
    const struct lazy *near = polynomial(graph, distance, (double[]){a + 2, -a - 3, 0, 1});
    const struct lazy *far = polynomial(graph, distance, (double[]){a, -5 * a, 8 * a, -4 * a});
    return lazy_where(graph, with(graph, distance, OP_LESS, 1), near, far);
}

/* `positions` is a vector of f64. */
static const struct lazy *interpolate(struct graph *graph, const struct lazy *x, uint32_t axis,
                                      const struct lazy *positions, const struct filter *filter) {
    double last = (double)x->type.shape[axis] - 1;
    if (filter->method == METHOD_NEAREST) {
        positions = lazy_apply(graph, OP_FLOOR, with(graph, positions, OP_ADD, 0.5), NULL);
        positions = with(graph, with(graph, positions, OP_MAXIMUM, 0), OP_MINIMUM, last);
        return lazy_take(graph, x, axis, lazy_cast(graph, positions, GPUOPS_I64));
    }
    gpuops_dtype dtype = dtype_as_float(x->type.dtype), wide = dtype_class(dtype);
    int64_t reach = (int64_t)ceil((filter->method == METHOD_CUBIC ? 2 : 1) * filter->stretch);
    /* Neighbours make a new axis, before that of the positions. */
    const struct lazy *offsets = lazy_cast(graph, lazy_iota(graph, 2 * reach), GPUOPS_F64);
    offsets = lazy_insert_axis(graph, with(graph, offsets, OP_ADD, (double)(1 - reach)), 1);
    const struct lazy *at =
        lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_FLOOR, positions, NULL), offsets);
    const struct lazy *inside = with(graph, with(graph, at, OP_MAXIMUM, 0), OP_MINIMUM, last);
    const struct lazy *neighbours = lazy_take(graph, x, axis, lazy_cast(graph, inside, GPUOPS_I64));
    struct array_type type = x->type;
    type.dtype = dtype;
    type.shape[axis] = lazy_count(positions);
    if (!lazy_count(neighbours))
        return lazy_new(graph, type, NULL);
    const struct lazy *weights =
        filter_weights(graph, lazy_apply(graph, OP_SUBTRACT, at, positions), filter);
    if (filter->skips_outside)
        weights = lazy_apply(graph, OP_MULTIPLY, weights,
                             lazy_cast(graph, lazy_apply(graph, OP_EQUAL, at, inside), GPUOPS_F64));
    weights = lazy_apply(graph, OP_DIVIDE, weights,
                         lazy_reduce(graph, weights, REDUCE_SUM, 1, GPUOPS_F64));
    weights = lazy_store(graph, lazy_cast(graph, weights, wide), ANY_MEMORY);
    while (weights->type.rank < neighbours->type.rank - axis)
        weights = lazy_insert_axis(graph, weights, 2);
    const struct lazy *terms =
        lazy_apply(graph, OP_MULTIPLY, lazy_cast(graph, neighbours, wide), weights);
    return lazy_reshape(graph, lazy_reduce(graph, terms, REDUCE_SUM, 1U << axis, dtype), type.rank,
                        type.shape);
}

static struct value build_interpolate(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    const struct lazy *positions = to_array_of(graph, args[1], GPUOPS_F64);
    if (positions->type.rank != 1)
        refuse(graph, "positions must be a vector, not shape %s", SHAPE_OF(positions));
    struct filter filter = {.method = (enum method)to_choice(graph, args[3], "method", methods),
                            .stretch = to_real(graph, args[4], "stretch"),
                            .cubic = to_real(graph, args[5], "cubic"),
                            .skips_outside = to_flag(graph, args[6], "skip_outside")};
    if (!(filter.stretch >= 1 && filter.stretch <= MAX_STRETCH))
        refuse(graph, "stretch must be from 1 to %g, not %g", MAX_STRETCH, filter.stretch);
    return array_value(interpolate(graph, x, to_axis(graph, args[2], x), positions, &filter));
}

static struct value build_resize(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t count = to_integers(graph, args[1], "a length", shape);
    if (count > x->type.rank)
        refuse(graph, "%u lengths are too many for shape %s", count, SHAPE_OF(x));
    bool antialias = to_flag(graph, args[3], "antialias");
    struct filter filter = {.method = (enum method)to_choice(graph, args[2], "method", methods),
                            .cubic = antialias ? ANTIALIASED_CUBIC : DEFAULT_CUBIC,
                            .skips_outside = antialias};
    if (filter.method != METHOD_NEAREST)
        x = lazy_cast(graph, x, dtype_as_float(x->type.dtype));
    for (uint32_t i = 0; i < count; i++) {
        uint32_t axis = x->type.rank - count + i;
        if (shape[i] == x->type.shape[axis])
            continue;
        /* The centres of the new elements. Dividing last keeps a tie exact. */
        double length = (double)x->type.shape[axis], wanted = (double)MAX(shape[i], 1);
        const struct lazy *positions = lazy_cast(graph, lazy_iota(graph, shape[i]), GPUOPS_F64);
        positions = with(graph, with(graph, positions, OP_ADD, 0.5), OP_MULTIPLY, length);
        positions = with(graph, with(graph, positions, OP_DIVIDE, wanted), OP_SUBTRACT, 0.5);
        filter.stretch = antialias ? fmax(length / wanted, 1) : 1;
        x = interpolate(graph, x, axis, positions, &filter);
    }
    return array_value(x);
}

const struct function interpolation_functions[] = {
    FUNCTION("interpolate",
             "x, positions, axis, method, *, stretch=1, cubic=-0.75, skip_outside=False",
             "the values at fractional indices of an axis", .build = build_interpolate),
    FUNCTION("resize", "x, shape, method, *, antialias=False",
             "resamples the last axes, as an image: nearest, linear or cubic",
             .build = build_resize),
    {0},
};
