/* The operation table as data, for the planner and for code generators. */
#pragma once

#include "kernels/formula.h"

#include <stddef.h>

enum {
    FIRST_OPERATION = OP_WHERE + 1
};

struct operation {
    const char *name; /* NumPy's */
    enum opcode opcode;
    unsigned arity;
    enum typing typing;
};

/* By opcode, from FIRST_OPERATION on. */
extern const struct operation operations[OPCODE_COUNT];

/* Null if no row has that name. */
const struct operation *operation_find(const char *name, size_t length);
