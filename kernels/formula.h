/* A formula: the elementwise program that all three tiers run, in straight-line register code.
 *
 * Dtypes are storage formats. A register holds a value in its dtype's class: i64 for bool and the
 * signed integers, u64 for the unsigned, f32 (in the low half) for f16, bf16 and f32, and f64. It
 * is rounded or wrapped to its dtype after every instruction.
 *
 * NVRTC compiles this file too, so it includes no system header. */
#pragma once

enum {
    FORMULA_MAX_INPUTS = 8,
    FORMULA_MAX_CONSTANTS = 16,
    FORMULA_MAX_REGISTERS = 12,
    FORMULA_MAX_LENGTH = 64,
};

enum opcode {
    OP_INPUT,    /* input number `a`, which has the instruction's dtype */
    OP_CONSTANT, /* constant number `a` */
    OP_INDEX,    /* the element's position in C order, as i64; in a map only */
    OP_CAST,     /* register `a`, from dtype `b` */
    OP_WHERE,    /* bool register `a` ? register `b` : register `c` */
#define OPERATION(code, ...) OP_##code,
#include "kernels/operations.def"
#undef OPERATION
    OPCODE_COUNT,
};

/* operations.def says what each means. */
enum typing {
    TYPING_SAME,
    TYPING_NUMBER,
    TYPING_COUNTED,
    TYPING_BITS,
    TYPING_SHIFT,
    TYPING_QUOTIENT,
    TYPING_FLOAT,
    TYPING_PREDICATE,
    TYPING_HASH,
};

/* An operation of the table reads registers `a` and, if binary, `b`. They have the instruction's
 * dtype, and so has the result, except that a predicate's is bool. */
struct instruction {
    unsigned char opcode, dtype, target, a, b, c;
};

/* The result is the last instruction's. Unused bytes are zero, so formulas compare as bytes. */
struct formula {
    unsigned char length, input_count, constant_count, result_dtype;
    struct instruction code[FORMULA_MAX_LENGTH];
};
