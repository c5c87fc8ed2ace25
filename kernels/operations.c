/* The operation table as data. */
#include "kernels/operations.h"

#include <string.h>

const struct operation operations[OPCODE_COUNT] = {
#define OPERATION(code, name, arity, typing, ...) \
    [OP_##code] = {name, OP_##code, arity, TYPING_##typing},
#include "kernels/operations.def"
#undef OPERATION
};

const struct operation *operation_find(const char *name, size_t length) {
    for (size_t i = FIRST_OPERATION; i < OPCODE_COUNT; i++)
        if (strlen(operations[i].name) == length && !memcmp(operations[i].name, name, length))
            return &operations[i];
    return NULL;
}
