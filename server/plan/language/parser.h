/* What the parser's files share: terms.c keeps terms and names, parser.c has the grammar of
 * expressions, calls.c binds arguments to parameters, and statements.c reads a whole text. */
#pragma once

#include "server/plan/language/lexer.h"
#include "server/plan/language/syntax.h"

struct binding {
    struct word name;
    const struct term *term;
    unsigned scope;
    struct binding *next_in_bucket;
    bool is_read; /* this name, whatever it was bound to then */
};

struct parser {
    struct workspace space;
    struct lexer lexer;
    struct expression *expression;
    unsigned scope, scope_count; /* 0 is the caller's text; each call of a composite has its own */
    struct binding **bindings;   /* both are hash tables of `bucket_count` */
    struct term **buckets;
    size_t bucket_count;
    struct term *variables[MAX_ARGUMENTS];
    unsigned depth;
    const struct bundle *function; /* whose body this is, or null */
};

#define refuse_at(parser, position, ...) \
    ((parser)->space.at = (position), refuse(parser, __VA_ARGS__))

/* The one term that equals `term`, whose children it copies. */
const struct term *term_add(struct parser *parser, struct term term);
const struct term *term_literal(struct parser *parser, struct value literal, struct position at);
/* Item `number` of the `width` that `whole` must have. */
const struct term *term_item(struct parser *parser, const struct term *whole, uint32_t number,
                             uint32_t width, struct position at);
/* What the name is bound to, or else the caller's variable. */
const struct term *term_named(struct parser *parser, const struct token *name);
/* In a function: parameters["name"], or else arrays["name"]. */
const struct term *term_of_function(struct parser *parser, bool is_parameter, const char *name,
                                    struct position at);
struct binding *scope_find(const struct parser *parser, struct word name);
void scope_bind(struct parser *parser, struct word name, const struct term *term);
/* Flattens tuples into the results, and numbers the variables. */
void terms_finish(struct parser *parser, const struct term *result);

/* The operators & | and ^ of one expression that no brackets enclose. */
struct bare_operators {
    struct bare_operator {
        const struct term *term;
        const char *symbol;
        struct position at;
    } * all;
    size_t count;
    const char *start; /* of the expression */
};
/* Whether brackets are missing depends on dtypes, so this adds terms for the planner to check. */
void add_precedence_checks(struct parser *parser, const struct bare_operators *bare,
                           const char *symbol, const struct term *const *compared);

_Noreturn void refuse_unexpected(struct parser *parser, const char *expected);
/* True, False or None. For any other name, its kind is VALUE_UNKNOWN. */
struct value keyword_value(struct word name);
const struct term *parse_expression(struct parser *parser);
/* Expressions between commas, or a single one. */
const struct term *parse_tuple(struct parser *parser);
/* At a subscript's bracket. */
const struct term *parse_index(struct parser *parser);
/* Parses a composite's text or a default, in the parser's scope, as if it all stood at one
 * position. */
const struct term *parse_built_in(struct parser *parser, struct word text, struct position at);
void parse_open(struct parser *parser);
void parse_close(struct parser *parser, const char *bracket);

/* At the bracket after a function's name. `self` is the value before a method's dot, or null. */
const struct term *parse_call(struct parser *parser, const struct token *name,
                              const struct term *self);
/* A call that the text spells otherwise, such as a @ b or x.T. `second` may be null. */
const struct term *implied_call(struct parser *parser, const char *name, const struct term *first,
                                const struct term *second, struct position at);
