/* A formula as the interpreter reads it: each instruction is one word, fetched with one load. */
#pragma once

#include "kernels/cuda/formula/work.h"

struct __attribute__((aligned(16))) word {
    uint64_t value; /* a constant's number; in express its bits, or an operand's address */
    union {
        int16_t stride[2]; /* of an input in express: along a row, and between rows */
        uint32_t flags;    /* of any other instruction */
    };
    uint32_t code;
};

/* Where each field of `code` starts; all but the opcode have four bits. They are an instruction's,
 * except that an operation of the table has its result's dtype in C. */
enum {
    CODE_DTYPE = 8,
    CODE_TARGET = 12,
    CODE_A = 16,
    CODE_B = 20,
    CODE_C = 24,
};

/* An operation of the table takes an operand from a register, unless one of these says otherwise.
 * Most results are used at once and most constants once, so few words touch a register. */
enum word_flag {
    A_IS_PREVIOUS = 1, /* the result of the word before */
    B_IS_PREVIOUS = 2,
    A_IS_CONSTANT = 4, /* this word's own */
    B_IS_CONSTANT = 8,
};

/* The target of a word whose result goes to no register. */
enum {
    NO_TARGET = 15
};

/* What precedes the instructions. */
struct summary {
    uint32_t length : 7;
    uint32_t second_input : 7; /* the instruction that loads it, or 0 */
    uint32_t dtype : 4;
};

struct program {
    struct summary summary;
    struct word words[FORMULA_MAX_LENGTH];
};

/* The shared memory that one register takes in each thread. */
enum {
    REGISTER_BYTES = PACK_LENGTH * sizeof(uint64_t)
};
