/* Random numbers. Element i follows from the seed and the counter offset + i alone, so it is
 * elementwise work, and the same wherever it runs. */
#include "server/plan/language/functions/families.h"

#include <math.h>

struct stream {
    const struct lazy *key, *counters; /* u64 */
};

static const struct lazy *to_word(struct graph *graph, struct value value, const char *what) {
    bool is_scalar = value.kind == VALUE_ARRAY && !value.array->type.rank &&
                     dtype_is_integer(value.array->type.dtype);
    if (value.kind != VALUE_INTEGER && !is_scalar)
        refuse(graph, "%s must be an integer, not %s", what, describe(value).text);
    return to_array_of(graph, value, GPUOPS_U64);
}

static struct stream stream_of(struct graph *graph, struct value seed, struct value lengths,
                               struct value offset) {
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = lengths.kind == VALUE_NONE ? 0 : to_integers(graph, lengths, "a length", shape);
    struct array_type type = checked_type(graph, GPUOPS_U64, rank, shape);
    const struct lazy *places =
        lazy_reshape(graph, lazy_iota(graph, (int64_t)array_type_count(&type)), rank, shape);
    const struct lazy *key = to_word(graph, seed, "seed"),
                      *first = to_word(graph, offset, "offset");
    return (struct stream){key,
                           lazy_apply(graph, OP_ADD, lazy_cast(graph, places, GPUOPS_U64), first)};
}

static const struct lazy *first_bits(struct graph *graph, struct stream stream) {
    return lazy_apply(graph, OP_THREEFRY, stream.key, stream.counters);
}

/* Another 64 bits for each element, from the far half of the counters. */
static const struct lazy *second_bits(struct graph *graph, struct stream stream) {
    stream.counters =
        lazy_apply_number(graph, OP_BITWISE_XOR, stream.counters, integer_value((wide_int)1 << 63));
    return first_bits(graph, stream);
}

static gpuops_dtype to_float_dtype(struct graph *graph, struct value value) {
    gpuops_dtype dtype = to_dtype(graph, value, GPUOPS_F64);
    if (!dtype_is_float(dtype))
        refuse(graph, "dtype must be a float, not %s", dtype_name(dtype));
    return dtype;
}

/* From as many bits as the dtype holds exactly, so that nothing rounds up to 1. */
static struct value build_uniform(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    static const int digits[] = {
        [GPUOPS_F16] = 11, [GPUOPS_BF16] = 8, [GPUOPS_F32] = 24, [GPUOPS_F64] = 53};
    gpuops_dtype dtype = to_float_dtype(graph, args[2]);
    const struct lazy *bits = first_bits(graph, stream_of(graph, args[0], args[1], args[3]));
    bits = lazy_apply_number(graph, OP_RIGHT_SHIFT, bits, integer_value(64 - digits[dtype]));
    return array_value(lazy_apply_number(graph, OP_MULTIPLY, lazy_cast(graph, bits, dtype),
                                         real_value(ldexp(1, -digits[dtype]))));
}

/* The Box-Muller transform. */
static struct value build_normal(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    gpuops_dtype dtype = to_float_dtype(graph, args[2]), wide = dtype_class(dtype);
    struct stream stream = stream_of(graph, args[0], args[1], args[3]);
    const struct lazy *nonzero =
        lazy_apply_number(graph, OP_BITWISE_OR, first_bits(graph, stream), integer_value(1));
    const struct lazy *fraction =
        lazy_apply_number(graph, OP_MULTIPLY, lazy_cast(graph, nonzero, wide), real_value(0x1p-64));
    const struct lazy *square = lazy_apply_number(
        graph, OP_MULTIPLY, lazy_apply(graph, OP_LOG, fraction, NULL), integer_value(-2));
    const struct lazy *angle =
        lazy_apply_number(graph, OP_MULTIPLY, lazy_cast(graph, second_bits(graph, stream), wide),
                          real_value(M_PI * 0x1p-63));
    const struct lazy *x = lazy_apply(graph, OP_MULTIPLY, lazy_apply(graph, OP_SQRT, square, NULL),
                                      lazy_apply(graph, OP_COS, angle, NULL));
    return array_value(lazy_cast(graph, x, dtype));
}

/* The high 64 bits of x * factor, from products of halves. */
static const struct lazy *high_product(struct graph *graph, const struct lazy *x, uint64_t factor) {
    const struct lazy *half = lazy_constant(graph, GPUOPS_U64, integer_value(32));
    const struct lazy *mask = lazy_constant(graph, GPUOPS_U64, integer_value(UINT32_MAX));
    const struct lazy *small = lazy_constant(graph, GPUOPS_U64, integer_value(factor & UINT32_MAX));
    const struct lazy *large = lazy_constant(graph, GPUOPS_U64, integer_value(factor >> 32));
    const struct lazy *low = lazy_apply(graph, OP_BITWISE_AND, x, mask),
                      *high = lazy_apply(graph, OP_RIGHT_SHIFT, x, half);
    const struct lazy *carry =
        lazy_apply(graph, OP_RIGHT_SHIFT, lazy_apply(graph, OP_MULTIPLY, low, small), half);
    const struct lazy *middle =
        lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, high, small), carry);
    const struct lazy *other = lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, low, large),
                                          lazy_apply(graph, OP_BITWISE_AND, middle, mask));
    carry = lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_RIGHT_SHIFT, middle, half),
                       lazy_apply(graph, OP_RIGHT_SHIFT, other, half));
    return lazy_apply(graph, OP_ADD, lazy_apply(graph, OP_MULTIPLY, high, large), carry);
}

/* `count` times a fraction of 128 bits, rounded down. With only 64, some results of a large count
 * would be up to twice as likely as others. */
static const struct lazy *bits_below(struct graph *graph, struct stream stream, uint64_t count) {
    const struct lazy *bits = first_bits(graph, stream);
    const struct lazy *low = lazy_apply_number(graph, OP_MULTIPLY, bits, integer_value(count));
    const struct lazy *sum =
        lazy_apply(graph, OP_ADD, low, high_product(graph, second_bits(graph, stream), count));
    const struct lazy *carry = lazy_cast(graph, lazy_apply(graph, OP_LESS, sum, low), GPUOPS_U64);
    return lazy_apply(graph, OP_ADD, high_product(graph, bits, count), carry);
}

static struct value build_integers(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    wide_int low = to_wide_integer(graph, args[1], "low"),
             high = to_wide_integer(graph, args[2], "high");
    gpuops_dtype dtype = to_dtype(graph, args[4], GPUOPS_I64);
    if (dtype_is_float(dtype))
        refuse(graph, "dtype must be an integer or bool, not %s", dtype_name(dtype));
    if (low >= high)
        refuse(graph, "low must be below high");
    if (low < dtype_lowest(dtype) || high - 1 > dtype_highest(dtype))
        refuse(graph, "%s is out of range for %s", low < dtype_lowest(dtype) ? "low" : "high",
               dtype_name(dtype));
    struct stream stream = stream_of(graph, args[0], args[3], args[5]);
    const struct lazy *x = high - low > UINT64_MAX
                               ? first_bits(graph, stream)
                               : bits_below(graph, stream, (uint64_t)(high - low));
    return array_value(
        lazy_cast(graph, lazy_apply_number(graph, OP_ADD, x, integer_value((uint64_t)low)), dtype));
}

static struct value build_permutation(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    bool is_count =
        value_is_weak(args[1]) || (args[1].kind == VALUE_ARRAY && !args[1].array->type.rank);
    const struct lazy *x = is_count ? NULL : to_array(graph, args[1]);
    uint32_t axis = x ? to_axis(graph, args[2], x) : 0;
    struct stream stream =
        stream_of(graph, args[0], x ? integer_value(x->type.shape[axis]) : args[1], args[3]);
    const struct lazy *order = lazy_argsort(graph, first_bits(graph, stream));
    return array_value(x ? lazy_take(graph, x, axis, order) : order);
}

#define FLOATS "seed, shape=None, dtype=None, *, offset=0"

const struct function random_functions[] = {
    FUNCTION("uniform", FLOATS, "random floats from 0 up to 1", .build = build_uniform,
             .free_parameters = PARAMETER(0) | PARAMETER(3)),
    FUNCTION("normal", FLOATS, "random floats with a mean of 0 and a variance of 1",
             .build = build_normal, .free_parameters = PARAMETER(0) | PARAMETER(3)),
    FUNCTION("integers", "seed, low, high, shape=None, dtype=None, *, offset=0",
             "random integers from low up to high", .build = build_integers,
             .free_parameters = PARAMETER(0) | PARAMETER(5)),
    FUNCTION("permutation", "seed, x, axis=0, *, offset=0",
             "an array, or arange(x), in random order", .build = build_permutation,
             .free_parameters = PARAMETER(0) | PARAMETER(3)),
    {0},
};
