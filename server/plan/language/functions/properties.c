/* Functions that give an array's shape or dtype, or check them. */
#include "server/plan/language/functions/families.h"

/* Converts to any float, but to an integer dtype only if that holds every value of x's. */
static struct value build_expect(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    const char *name = args[3].kind == VALUE_TEXT ? args[3].text : "the array";
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = to_integers(graph, args[1], "a length", shape);
    bool matches = rank == x->type.rank;
    for (uint32_t axis = 0; matches && axis < rank; axis++)
        matches = shape[axis] == -1 || shape[axis] == x->type.shape[axis];
    if (!matches)
        refuse(graph, "%.64s must have shape %s, not %s", name, shape_text(rank, shape).text,
               SHAPE_OF(x));
    gpuops_dtype own = x->type.dtype, dtype = to_dtype(graph, args[2], own);
    if (!dtype_is_float(dtype) && dtype_promote(own, dtype) != dtype)
        refuse(graph, "%.64s must be %s, not %s", name, dtype_name(dtype), dtype_name(own));
    return array_value(lazy_cast(graph, x, dtype));
}

enum property {
    PROPERTY_SHAPE,
    PROPERTY_RANK,
    PROPERTY_SIZE,
    PROPERTY_LENGTH,
    PROPERTY_DTYPE,
};

static struct value build_property(struct graph *graph, const struct value *args, int property) {
    if (property == PROPERTY_LENGTH)
        return integer_value(length_of(graph, args[0]));
    const struct lazy *x = to_array(graph, args[0]);
    if (property == PROPERTY_DTYPE)
        return (struct value){.kind = VALUE_DTYPE, .dtype = x->type.dtype};
    if (property != PROPERTY_SHAPE)
        return integer_value(property == PROPERTY_RANK ? x->type.rank : lazy_count(x));
    struct value shape = sequence_new(graph, VALUE_TUPLE, x->type.rank);
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        shape.sequence->items[axis] = integer_value(x->type.shape[axis]);
    return shape;
}

const struct function property_functions[] = {
    FUNCTION("expect", "x, shape, dtype=None, name=None",
             "x in that dtype, or an error unless it has the shape; -1 is any length",
             .build = build_expect),
    FUNCTION("shape", "x", "the lengths of the axes; also x.shape", .build = build_property,
             .variant = PROPERTY_SHAPE),
    FUNCTION("ndim", "x", "the number of axes; also x.ndim", .build = build_property,
             .variant = PROPERTY_RANK),
    FUNCTION("size", "x", "the number of elements; also x.size", .build = build_property,
             .variant = PROPERTY_SIZE),
    FUNCTION("len", "x", "the length of the first axis", .build = build_property,
             .variant = PROPERTY_LENGTH),
    FUNCTION("result_type", "x", "the dtype; also x.dtype", .build = build_property,
             .variant = PROPERTY_DTYPE),
    {0},
};
