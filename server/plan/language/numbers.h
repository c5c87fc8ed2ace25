/* Free numbers: the weak scalars of a request that its plan does not depend on.
 *
 * While planning, arithmetic on them and their conversions to constants are recorded. Each run
 * repeats that record on its own arguments, and steps read the constants among their buffers. Any
 * other use of a number must go through numbers_specialise, which makes the plan depend on it. */
#pragma once

#include "server/plan/language/expr.h"
#include "server/plan/language/value.h"
#include "server/plan/language/workspace.h"

enum number_source {
    NUMBER_ARGUMENT,  /* variable `a` */
    NUMBER_LITERAL,   /* `value` */
    NUMBER_OPERATION, /* on numbers `a` and `b`; the result must be of the kind of `value` */
    NUMBER_ROW_COUNT, /* of all its `variables`, which must agree, for a buffer */
    NUMBER_CONSTANT,  /* number `a` in `dtype`, for a buffer */
};

struct number {
    uint8_t source, opcode, dtype, a, b;
    uint64_t variables; /* a bit for each that it follows from */
    struct value value; /* in the request that was planned */
};

/* The record of one planning. A free value's `number` is its place here, counted from 1. */
struct numbers {
    struct number *all; /* has room for MAX_NUMBERS */
    size_t count;
    uint64_t specialised;
};

struct value numbers_add_argument(struct numbers *numbers, const struct plan_request *request,
                                  uint32_t variable);
/* weak_operate, with a free result if an operand is free. */
struct value numbers_operate(struct numbers *numbers, struct workspace *space, enum opcode opcode,
                             struct value a, struct value b);
/* Gives the place, from 0, of a free value's constant, or -1 if the constant is fixed. */
int numbers_add_constant(struct numbers *numbers, struct value weak, gpuops_dtype dtype);
/* Likewise for the row count that these free variables share. */
int numbers_add_row_count(struct numbers *numbers, uint64_t variables);
/* The free variables that are arrays. */
uint64_t free_arrays(const struct plan_request *request);
/* At the end: the plan depends on the row count of each free array that has none recorded. */
void numbers_fix_other_row_counts(struct numbers *numbers, const struct plan_request *request);
/* The same value, no longer free: the plan then depends on it. */
struct value numbers_specialise(struct numbers *numbers, struct value value);

/* Numbers have their buffers after the most that any plan has otherwise. */
static inline uint32_t number_buffer(size_t variable_count, size_t place) {
    return (uint32_t)(variable_count + MAX_RESULTS + 1 + place);
}
