/* Folds operators on weak scalars, as Python would before NumPy sees them. */
#include "server/plan/language/types.h"

#include "kernels/scalar.h"

#include <math.h>

enum {
    WIDE_BITS = 127
};

bool weak_to_bits(const struct value *weak, gpuops_dtype dtype, uint64_t *bits) {
    double real = weak_real(*weak);
    if (dtype_is_float(dtype)) {
        *bits = scalar_cast(dtype, GPUOPS_F64, scalar_f64(real)).u;
        return true;
    }
    if (dtype == GPUOPS_BOOL) {
        *bits = real != 0;
        return true;
    }
    if (!(fabs(real) < 0x1p100))
        return false;
    wide_int integer = weak->kind == VALUE_REAL ? (wide_int)real : weak->integer;
    *bits = (uint64_t)integer;
    return integer >= dtype_lowest(dtype) && integer <= dtype_highest(dtype);
}

static _Noreturn void too_large(struct workspace *space) {
    workspace_fail(space, GPUOPS_LIMIT, "an integer has at most %d bits; write a float", WIDE_BITS);
}

static wide_int subtract(struct workspace *space, wide_int a, wide_int b) {
    if (__builtin_sub_overflow(a, b, &a))
        too_large(space);
    return a;
}

static wide_int multiply(struct workspace *space, wide_int a, wide_int b) {
    if (__builtin_mul_overflow(a, b, &a))
        too_large(space);
    return a;
}

static wide_int power(struct workspace *space, wide_int base, wide_int exponent) {
    wide_int result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result = multiply(space, result, base);
        if (exponent > 1)
            base = multiply(space, base, base);
    }
    return result;
}

static wide_int operate_on_integers(struct workspace *space, enum opcode opcode, wide_int a,
                                    wide_int b) {
    if ((opcode == OP_LEFT_SHIFT || opcode == OP_RIGHT_SHIFT) && b < 0)
        workspace_fail(space, GPUOPS_INVALID, "a shift count is negative");
    switch (opcode) {
    case OP_ADD:
        if (__builtin_add_overflow(a, b, &a))
            too_large(space);
        return a;
    case OP_SUBTRACT:
        return subtract(space, a, b);
    case OP_MULTIPLY:
        return multiply(space, a, b);
    case OP_FLOOR_DIVIDE:
        return b == -1 ? subtract(space, 0, a) : a / b - (a % b && (a < 0) != (b < 0));
    case OP_REMAINDER:
        return b == -1 ? 0 : a % b + (a % b && (a < 0) != (b < 0) ? b : 0);
    case OP_POWER:
        return power(space, a, b);
    case OP_NEGATIVE:
        return subtract(space, 0, a);
    case OP_LEFT_SHIFT:
        return a ? multiply(space, a, power(space, 2, b)) : 0;
    case OP_RIGHT_SHIFT:
        return a >> (b < WIDE_BITS ? b : WIDE_BITS);
    case OP_BITWISE_AND:
        return a & b;
    case OP_BITWISE_OR:
        return a | b;
    case OP_BITWISE_XOR:
        return a ^ b;
    default:
        return ~a;
    }
}

static double operate_on_reals(struct workspace *space, enum opcode opcode, double a, double b) {
    switch (opcode) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_FLOOR_DIVIDE:
        return floor_divide(a, b);
    case OP_REMAINDER:
        return modulo(a, b);
    case OP_NEGATIVE:
        return -a;
    case OP_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            workspace_fail(space, GPUOPS_INVALID, "%g to the power %g is no finite real", a, b);
        return pow(a, b);
    default:
        workspace_fail(space, GPUOPS_INVALID, "takes integers and bools, not a float");
    }
}

static bool compare(enum opcode opcode, struct value a, struct value b) {
    double x = weak_real(a), y = weak_real(b);
    /* Where rounding an integer hid the difference, the float is a whole number too. */
    if (x == y && fabs(x) >= 0x1p53 && fabs(x) < 0x1p127) {
        wide_int i = a.kind == VALUE_REAL ? (wide_int)x : a.integer;
        wide_int j = b.kind == VALUE_REAL ? (wide_int)y : b.integer;
        x = i > j;
        y = i < j;
    }
    switch (opcode) {
    case OP_EQUAL:
        return x == y;
    case OP_NOT_EQUAL:
        return x != y;
    case OP_LESS:
        return x < y;
    case OP_LESS_EQUAL:
        return x <= y;
    case OP_GREATER:
        return x > y;
    default:
        return x >= y;
    }
}

struct value weak_operate(struct workspace *space, enum opcode opcode, struct value a,
                          struct value b) {
    if (operations[opcode].typing == TYPING_PREDICATE)
        return truth_value(compare(opcode, a, b));
    if ((opcode == OP_DIVIDE || opcode == OP_FLOOR_DIVIDE || opcode == OP_REMAINDER) &&
        weak_real(b) == 0)
        workspace_fail(space, GPUOPS_INVALID, "division of a plain number by zero");
    if (a.kind == VALUE_REAL || b.kind == VALUE_REAL || opcode == OP_DIVIDE ||
        (opcode == OP_POWER && b.integer < 0))
        return real_value(operate_on_reals(space, opcode, weak_real(a), weak_real(b)));
    wide_int result = operate_on_integers(space, opcode, a.integer, b.integer);
    bool stays_truth =
        operations[opcode].typing == TYPING_BITS && a.kind == VALUE_TRUTH && b.kind == VALUE_TRUTH;
    return stays_truth ? truth_value(result != 0) : integer_value(result);
}
