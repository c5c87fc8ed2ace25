/* The operation table as data, for the planner and for code generators. */
#pragma once

#include "kernels/formula.h"

struct operation {
    const char *name; /* NumPy's */
    enum opcode opcode;
    unsigned arity;
    enum typing typing;
};

/* By opcode. All zero for those that have no row, such as OP_INPUT. */
extern const struct operation operations[OPCODE_COUNT];
