/* A parsed expression: a list of terms, each after those that it uses.
 *
 * Assignments, keywords, defaults and composite functions are all resolved by the parser, and
 * equal terms are one term. So planning is a loop, however long a chain the text holds. */
#pragma once

#include "server/plan/language/expr.h"
#include "server/plan/language/lexer.h"
#include "server/plan/language/value.h"
#include "server/plan/language/workspace.h"

enum term_kind {
    TERM_LITERAL,
    TERM_VARIABLE, /* `number` is its index */
    TERM_OPERATOR, /* `number` is an opcode */
    TERM_CALL,     /* a child for each parameter */
    TERM_SEQUENCE, /* `number` is the kind of value: a tuple, a list or a slice */
    TERM_INDEX,    /* children[0][children[1]] */
    TERM_UNPACK,   /* item `number` of a child that must have `width` of them */
    /* Checks a bare & | or ^ beside a comparison. The children are its operands, then the
     * comparison's, and `literal` is the text with brackets. */
    TERM_PRECEDENCE,
    /* call(f, ...). The children are the variable f, and then each argument's keyword (or None)
     * and value. */
    TERM_INVOCATION,
    /* In a function: member `number` of its bundle, which once inlined is variable `width`. */
    TERM_MEMBER,
};

struct term {
    enum term_kind kind;
    uint32_t number, width, child_count;
    const struct term **children;
    const struct function *function;
    struct value literal;
    struct position at;
    uint32_t index;
    struct term *next_in_bucket;
};

struct expression {
    struct arena arena;
    struct term **terms;
    size_t term_count, variable_count, required_count, named_count, result_count;
    bool has_calls;
    uint8_t parents[MAX_ARGUMENTS]; /* of the variables that are members */
    const char *variables[MAX_ARGUMENTS];
    const struct term *results[MAX_RESULTS];
    struct default_taken {
        struct word parameter;
        const char *function;
    } * defaults; /* what the caller's calls leave out; each name once */
    size_t default_count;
};

/* The value of pi, e, nan or inf; null for another name. */
const double *named_constant(const char *name, size_t length);
