/* The operation table as data. */
#include "kernels/operations.h"

const struct operation operations[OPCODE_COUNT] = {
#define OPERATION(code, name, arity, typing, ...) \
    [OP_##code] = {name, OP_##code, arity, TYPING_##typing},
#include "kernels/operations.def"
#undef OPERATION
};
