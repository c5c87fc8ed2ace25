/* The operators, the rows of the operation table, and the elementwise functions made from them. */
#include "server/plan/language/functions/families.h"

#include <float.h>
#include <math.h>

static bool is_comparison(enum opcode opcode) {
    return opcode == OP_EQUAL || opcode == OP_NOT_EQUAL || opcode == OP_LESS ||
           opcode == OP_LESS_EQUAL || opcode == OP_GREATER || opcode == OP_GREATER_EQUAL;
}

static const char *operand_name(struct value operand) {
    static const char *const weak[] = {
        [VALUE_TRUTH] = "bool", [VALUE_INTEGER] = "an integer", [VALUE_REAL] = "a float"};
    return operand.kind == VALUE_ARRAY ? dtype_name(operand.array->type.dtype) : weak[operand.kind];
}

/* The dtype that the operation computes in. */
static gpuops_dtype working_dtype(struct graph *graph, enum opcode opcode,
                                  const struct value *operands) {
    const struct operation *operation = &operations[opcode];
    gpuops_dtype dtype = common_dtype(operands, operation->arity);
    bool is_binary = operation->arity == 2;
    if ((operation->typing == TYPING_BITS || operation->typing == TYPING_SHIFT) &&
        dtype_is_float(dtype))
        refuse(graph, "needs a common integer or bool dtype, but got %s%s%s%s",
               operand_name(operands[0]), is_binary ? " and " : "",
               is_binary ? operand_name(operands[1]) : "",
               operation->typing == TYPING_BITS ? "; comparisons need brackets: (a < b) & c" : "");
    switch (operation->typing) {
    case TYPING_NUMBER:
        if (dtype == GPUOPS_BOOL)
            refuse(graph, "does not take bool; use ^ or ~, or convert with astype");
        return dtype;
    case TYPING_COUNTED:
    case TYPING_SHIFT:
        return dtype == GPUOPS_BOOL ? GPUOPS_I8 : dtype;
    case TYPING_HASH:
        for (unsigned i = 0; i < operation->arity; i++)
            if (dtype_is_float(common_dtype(&operands[i], 1)))
                refuse(graph, "needs integers, not %s", operand_name(operands[i]));
        return GPUOPS_U64;
    case TYPING_QUOTIENT:
        return dtype_as_float(dtype);
    case TYPING_FLOAT:
        /* Each operand counts by itself: i8 with u8 is f16, though they promote to i16. */
        if (is_binary && !dtype_is_float(dtype) && operands[0].kind == VALUE_ARRAY &&
            operands[1].kind == VALUE_ARRAY)
            return MAX(dtype_smallest_float(operands[0].array->type.dtype),
                       dtype_smallest_float(operands[1].array->type.dtype));
        return dtype_smallest_float(dtype);
    default:
        return dtype;
    }
}

/* What a comparison gives when operand `side` is the lower one, or the higher. */
static struct value known_comparison(struct graph *graph, enum opcode opcode, int side,
                                     bool is_lower) {
    struct value difference = integer_value((side == 0) == is_lower ? -1 : 1);
    return weak_operate(&graph->space, opcode, difference, integer_value(0));
}

/* Compares integers that no dtype holds together. Null for all others. */
static const struct lazy *compare_exactly(struct graph *graph, enum opcode opcode,
                                          const struct value *operands) {
    for (int side = 0; side < 2; side++) {
        struct value own = operands[side], other = operands[!side];
        if (other.kind != VALUE_ARRAY || dtype_is_float(other.array->type.dtype))
            continue;
        struct array_type type = other.array->type;
        gpuops_dtype dtype = dtype_promote_weak(type.dtype, VALUE_INTEGER);
        type.dtype = GPUOPS_BOOL;
        /* A free number that is out of range fails as a constant, and is then planned as fixed. */
        if (own.kind == VALUE_INTEGER && !own.number &&
            (own.integer < dtype_lowest(dtype) || own.integer > dtype_highest(dtype)))
            return lazy_filled(graph, type, known_comparison(graph, opcode, side, own.integer < 0));
        if (own.kind != VALUE_ARRAY || !dtype_is_signed(own.array->type.dtype) ||
            dtype != GPUOPS_U64)
            continue;
        const struct lazy *unsigned_result =
            lazy_apply(graph, opcode, lazy_cast(graph, operands[0].array, dtype),
                       lazy_cast(graph, operands[1].array, dtype));
        const struct lazy *is_negative =
            lazy_apply_number(graph, OP_LESS, own.array, integer_value(0));
        return lazy_where(
            graph, is_negative,
            lazy_constant(graph, GPUOPS_BOOL, known_comparison(graph, opcode, side, true)),
            unsigned_result);
    }
    return NULL;
}

static const struct lazy *power(struct graph *graph, const struct lazy *base,
                                struct value exponent) {
    static const char message[] = "an integer cannot have a negative power; convert it to a float";
    gpuops_dtype dtype = base->type.dtype;
    exponent = numbers_specialise(&graph->numbers, exponent);
    double known = value_is_weak(exponent) ? weak_real(exponent) : NAN;
    if (known < 0 && !dtype_is_float(dtype))
        refuse(graph, "%s", message);
    if (known == 2)
        return lazy_apply(graph, OP_MULTIPLY, base, base);
    if (known == 0.5)
        return lazy_apply(graph, OP_SQRT, base, NULL);
    if (known == -1)
        return lazy_apply(graph, OP_DIVIDE, lazy_constant(graph, dtype, integer_value(1)), base);
    const struct lazy *result =
        lazy_apply(graph, OP_POWER, base, to_array_of(graph, exponent, dtype));
    if (exponent.kind == VALUE_ARRAY && dtype_is_signed(exponent.array->type.dtype) &&
        !dtype_is_float(dtype) && lazy_count(result))
        probe_check(graph, lazy_apply_number(graph, OP_LESS, exponent.array, integer_value(0)),
                    message);
    return result;
}

/* A formula computes f16 and bf16 in f32, whose next value would round back. So the f32's step is
 * scaled up to the dtype's. */
static const struct lazy *next_16_bit_float(struct graph *graph, const struct lazy *from,
                                            const struct lazy *to) {
    gpuops_dtype dtype = from->type.dtype;
    bool is_f16 = dtype == GPUOPS_F16;
    const struct lazy *a = lazy_cast(graph, from, GPUOPS_F32);
    const struct lazy *b = lazy_cast(graph, to, GPUOPS_F32);
    const struct lazy *next = lazy_apply(graph, OP_NEXTAFTER, a, b);
    const struct lazy *change = lazy_apply(graph, OP_SUBTRACT, next, a);
    const struct lazy *step =
        lazy_apply_number(graph, OP_MULTIPLY, lazy_apply(graph, OP_ABS, change, NULL),
                          real_value(is_f16 ? 0x1p13 : 0x1p16));
    step = lazy_apply_number(graph, OP_MAXIMUM, step, real_value(is_f16 ? 0x1p-24 : 0));
    const struct lazy *moved =
        lazy_apply(graph, OP_ADD, a, lazy_apply(graph, OP_COPYSIGN, step, change));
    const struct lazy *largest =
        lazy_constant(graph, GPUOPS_F32, real_value(is_f16 ? 0x1.ffcp15 : 0x1.fep127));
    moved = lazy_where(graph, lazy_apply(graph, OP_ISINF, change, NULL), largest, moved);
    moved = lazy_cast(graph, lazy_apply(graph, OP_COPYSIGN, moved, next), dtype);
    return lazy_where(graph, lazy_apply(graph, OP_EQUAL, from, to), to, moved);
}

static struct value build_operation(struct graph *graph, const struct value *args, int variant) {
    enum opcode opcode = (enum opcode)variant;
    bool is_binary = operations[opcode].arity == 2;
    struct value operands[2] = {to_operand(graph, args[0])};
    if (is_binary)
        operands[1] = to_operand(graph, args[1]);
    const struct lazy *exact =
        is_comparison(opcode) ? compare_exactly(graph, opcode, operands) : NULL;
    if (exact)
        return array_value(exact);
    if (opcode == OP_INVERT && common_dtype(operands, 1) == GPUOPS_BOOL)
        opcode = OP_LOGICAL_NOT;
    gpuops_dtype dtype = working_dtype(graph, opcode, operands);
    const struct lazy *a = to_array_of(graph, operands[0], dtype);
    if (opcode == OP_POWER)
        return array_value(power(graph, a, operands[1]));
    if (opcode == OP_NEXTAFTER && dtype_size(dtype) == 2)
        return array_value(next_16_bit_float(graph, a, to_array_of(graph, operands[1], dtype)));
    return array_value(
        lazy_apply(graph, opcode, a, is_binary ? to_array_of(graph, operands[1], dtype) : NULL));
}

static struct value build_square(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    if (x->type.dtype == GPUOPS_BOOL)
        x = lazy_cast(graph, x, GPUOPS_I8);
    return array_value(lazy_apply(graph, OP_MULTIPLY, x, x));
}

/* That of an integer is truncated. */
static struct value build_reciprocal(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    x = lazy_cast(graph, x, x->type.dtype == GPUOPS_BOOL ? GPUOPS_I8 : x->type.dtype);
    const struct lazy *one = lazy_constant(graph, x->type.dtype, integer_value(1));
    if (dtype_is_float(x->type.dtype))
        return array_value(lazy_apply(graph, OP_DIVIDE, one, x));
    const struct lazy *is_unit =
        lazy_apply(graph, OP_EQUAL, lazy_apply(graph, OP_ABS, x, NULL), one);
    return array_value(lazy_apply(graph, OP_MULTIPLY, x, lazy_cast(graph, is_unit, x->type.dtype)));
}

static struct value build_positive(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct value x[2] = {to_operand(graph, args[0])};
    return array_value(to_array_of(graph, x[0], working_dtype(graph, OP_NEGATIVE, x)));
}

/* Whether this is a list, alone or with a plain number. The list is then an array. */
static bool is_list_arithmetic(struct graph *graph, enum opcode opcode, struct value a,
                               struct value b) {
    struct value list = value_is_weak(a) ? b : a, other = value_is_weak(a) ? a : b;
    if (list.kind != VALUE_LIST)
        return false;
    if (opcode == OP_MULTIPLY && list.sequence->count == 1 && other.kind == VALUE_INTEGER)
        refuse(graph, "Python would repeat this list; write array([a]) * n, or full(n, a)");
    return value_is_weak(other) || operations[opcode].arity == 1;
}

struct value apply_operator(struct graph *graph, enum opcode opcode, const struct value *args) {
    struct value a = args[0], b = args[operations[opcode].arity - 1];
    if (value_is_weak(a) && value_is_weak(b))
        return numbers_operate(&graph->numbers, &graph->space, opcode, a, b);
    if (a.kind == VALUE_LIST && b.kind == VALUE_LIST && opcode == OP_ADD)
        refuse(graph, "Python would join these lists; write array(a) + b, or concatenate((a, b))");
    if (opcode == OP_ADD && a.kind == VALUE_TUPLE && b.kind == VALUE_TUPLE) {
        size_t first = a.sequence->count, second = b.sequence->count;
        struct value joined = sequence_new(graph, a.kind, first + second);
        memcpy(joined.sequence->items, a.sequence->items, first * sizeof a);
        memcpy(joined.sequence->items + first, b.sequence->items, second * sizeof b);
        return joined;
    }
    /* Python would repeat or compare a tuple itself, which is rarely what was meant. */
    if (a.kind != VALUE_ARRAY && b.kind != VALUE_ARRAY &&
        !is_list_arithmetic(graph, opcode, a, b)) {
        struct value wrong = value_is_weak(a) ? b : a;
        refuse(graph, "does not take %s%s", describe(wrong).text,
               value_is_sequence(wrong) ? "; make an array with array(...), or pick an item" : "");
    }
    if (opcode == OP_POWER && b.kind == VALUE_INTEGER &&
        numbers_specialise(&graph->numbers, b).integer == 2)
        return build_square(graph, args, 0);
    return build_operation(graph, args, (int)opcode);
}

static struct value build_where(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *condition = to_array_of(graph, args[0], GPUOPS_BOOL);
    struct value choices[2];
    for (int i = 0; i < 2; i++)
        choices[i] = to_operand(graph, args[i + 1]);
    gpuops_dtype dtype = common_dtype(choices, 2);
    const struct lazy *if_true = to_array_of(graph, choices[0], dtype);
    return array_value(
        lazy_where(graph, condition, if_true, to_array_of(graph, choices[1], dtype)));
}

static struct value build_clip(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct value operands[3] = {array_value(to_array(graph, args[0]))};
    for (int i = 1; i < 3; i++)
        operands[i] = args[i].kind == VALUE_NONE ? args[i] : to_operand(graph, args[i]);
    gpuops_dtype dtype = common_dtype(operands, 3);
    const struct lazy *x = lazy_cast(graph, operands[0].array, dtype);
    for (int i = 1; i < 3; i++) {
        struct value bound = operands[i];
        if (bound.kind == VALUE_INTEGER && !bound.number && dtype_is_integer(dtype))
            bound.integer = i == 1 ? MAX(bound.integer, dtype_lowest(dtype))
                                   : MIN(bound.integer, dtype_highest(dtype));
        if (bound.kind != VALUE_NONE)
            x = lazy_apply(graph, i == 1 ? OP_MAXIMUM : OP_MINIMUM, x,
                           to_array_of(graph, bound, dtype));
    }
    return array_value(x);
}

/* To a multiple of 10 ** digits, with ties to even. Floats would lose a 64-bit integer's end. */
static const struct lazy *round_integers(struct graph *graph, const struct lazy *x,
                                         int64_t digits) {
    gpuops_dtype wide = dtype_class(x->type.dtype);
    wide_int unit = 1;
    for (; digits; digits--)
        if ((unit *= 10) > dtype_highest(wide))
            refuse(graph, "decimals is too far below zero for %s", dtype_name(x->type.dtype));
    const struct lazy *whole = lazy_cast(graph, x, wide);
    const struct lazy *units =
        lazy_apply_number(graph, OP_FLOOR_DIVIDE, whole, integer_value(unit));
    const struct lazy *rest = lazy_apply_number(graph, OP_REMAINDER, whole, integer_value(unit));
    rest = lazy_apply(graph, OP_ADD, rest,
                      lazy_apply_number(graph, OP_BITWISE_AND, units, integer_value(1)));
    const struct lazy *goes_up =
        lazy_apply_number(graph, OP_GREATER, rest, integer_value(unit / 2));
    units = lazy_apply(graph, OP_ADD, units, lazy_cast(graph, goes_up, wide));
    return lazy_cast(graph, lazy_apply_number(graph, OP_MULTIPLY, units, integer_value(unit)),
                     x->type.dtype);
}

static struct value build_round(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]);
    int64_t decimals = to_integer(graph, args[1], "decimals");
    gpuops_dtype dtype = x->type.dtype;
    if (dtype_is_integer(dtype) && decimals >= 0)
        return array_value(x);
    if (!decimals)
        return build_operation(graph, (struct value[]){array_value(x)}, OP_RINT);
    if (dtype == GPUOPS_BOOL)
        refuse(graph, "does not take bool with decimals");
    if (dtype_is_integer(dtype))
        return array_value(round_integers(graph, x, -decimals));
    struct value scale = real_value(pow(10, fabs((double)decimals)));
    /* NumPy scales in the dtype itself, so that is kept wherever the dtype holds the scale. */
    bool holds_scale = scale.real <= (dtype == GPUOPS_F16 ? 1e4 : FLT_MAX);
    gpuops_dtype working = holds_scale && dtype != GPUOPS_BF16 ? dtype : GPUOPS_F64;
    if (isinf(scale.real))
        refuse(graph, "decimals must be from %d to %d", -DBL_MAX_10_EXP, DBL_MAX_10_EXP);
    const struct lazy *scaled = lazy_apply_number(graph, decimals > 0 ? OP_MULTIPLY : OP_DIVIDE,
                                                  lazy_cast(graph, x, working), scale);
    const struct lazy *rounded = lazy_apply_number(graph, decimals > 0 ? OP_DIVIDE : OP_MULTIPLY,
                                                   lazy_apply(graph, OP_RINT, scaled, NULL), scale);
    /* What overflows when scaled has no digits left to round. */
    return array_value(lazy_where(graph, lazy_apply(graph, OP_ISINF, scaled, NULL), x,
                                  lazy_cast(graph, rounded, dtype)));
}

static struct value build_astype(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    gpuops_dtype dtype = to_dtype(graph, args[1], 0);
    return array_value(dtype ? to_array_of(graph, args[0], dtype) : to_array(graph, args[0]));
}

#define PARAMETERS_1 "x"
#define PARAMETERS_2 "a, b"

const struct function elementwise_functions[] = {
#define OPERATION(code, name, arity, ...)                                       \
    FUNCTION(name, PARAMETERS_##arity, "elementwise", .build = build_operation, \
             .variant = OP_##code, .free_parameters = PARAMETER(0) | PARAMETER(1)),
#include "kernels/operations.def"
#undef OPERATION
    FUNCTION("square", "x", "elementwise", .build = build_square, .free_parameters = PARAMETER(0)),
    FUNCTION("reciprocal", "x", "elementwise", .build = build_reciprocal,
             .free_parameters = PARAMETER(0)),
    FUNCTION("positive", "x", "elementwise", .build = build_positive,
             .free_parameters = PARAMETER(0)),
    FUNCTION("where", "condition, a, b", "a where the condition holds, else b",
             .build = build_where, .free_parameters = PARAMETER(0) | PARAMETER(1) | PARAMETER(2)),
    FUNCTION("clip", "x, min=None, max=None", "x, kept within bounds", .build = build_clip,
             .free_parameters = PARAMETER(0) | PARAMETER(1) | PARAMETER(2)),
    FUNCTION("round", "x, decimals=0", "rounds, with ties to even", .build = build_round),
    FUNCTION("astype", "x, dtype", "converts to a dtype", .build = build_astype,
             .free_parameters = PARAMETER(0)),
    FUNCTION("array", "x, dtype=None", "an array from a number or a list", .build = build_astype,
             .free_parameters = PARAMETER(0), .elementwise_parameters = PARAMETER(0)),
    {0},
};
