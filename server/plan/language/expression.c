/* What a caller may ask of a parsed expression. */
#include "proto/util.h"
#include "server/plan/language/function.h"
#include "server/plan/language/lexer.h"
#include "server/plan/language/syntax.h"

#include <math.h>

const double *named_constant(const char *name, size_t length) {
    static const struct {
        const char *name;
        double value;
    } constants[] = {{"pi", M_PI}, {"e", M_E}, {"nan", NAN}, {"inf", INFINITY}};
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (word_is((struct word){name, (int)length}, constants[i].name))
            return &constants[i].value;
    return NULL;
}

void expression_free(struct expression *expression) {
    if (!expression)
        return;
    /* The expression lies in its own arena. */
    struct arena arena = expression->arena;
    arena_free(&arena);
}

size_t expression_variable_count(const struct expression *expression) {
    return expression->variable_count;
}

size_t expression_required_count(const struct expression *expression) {
    return expression->required_count;
}

size_t expression_named_count(const struct expression *expression) {
    return expression->named_count;
}

size_t expression_member_parent(const struct expression *expression, size_t index) {
    return expression->parents[index];
}

bool expression_has_calls(const struct expression *expression) {
    return expression->has_calls;
}

const char *expression_variable(const struct expression *expression, size_t index) {
    return expression->variables[index];
}

bool expression_variable_default(const struct expression *expression, size_t index,
                                 struct argument *argument) {
    const char *name = expression->variables[index];
    const double *constant = named_constant(name, strlen(name));
    if (constant)
        *argument = (struct argument){.kind = ARGUMENT_FLOAT, .real = *constant};
    return constant;
}

/* x[:, ...] */
static bool keeps_all_rows(const struct term *term) {
    const struct term *index = term->kind == TERM_INDEX ? term->children[1] : NULL;
    if (!index || index->kind != TERM_SEQUENCE || index->number != VALUE_TUPLE ||
        index->child_count != 2)
        return false;
    const struct term *rows = index->children[0];
    bool keeps = rows->kind == TERM_SEQUENCE && rows->number == VALUE_SLICE;
    for (uint32_t i = 0; keeps && i < rows->child_count; i++)
        keeps = rows->children[i]->kind == TERM_LITERAL &&
                rows->children[i]->literal.kind == VALUE_NONE;
    return keeps;
}

/* Whether the child's row count matters to the term only as its own row count. */
static bool passes_rows_on(const struct term *term, uint32_t child) {
    if (term->function)
        return term->function->elementwise_parameters >> child & 1;
    return term->kind == TERM_OPERATOR || term->kind == TERM_PRECEDENCE ||
           (!child && keeps_all_rows(term));
}

uint64_t expression_searched_variables(const struct expression *expression) {
    enum {
        SEARCHED = 1,
        OTHERWISE_USED = 2
    };
    uint8_t *uses = calloc(expression->term_count + 1, 1);
    if (!uses)
        return 0;
    for (size_t i = 0; i < expression->result_count; i++)
        uses[expression->results[i]->index] = OTHERWISE_USED;
    uint64_t searched = 0;
    for (size_t i = expression->term_count; i--;) {
        const struct term *term = expression->terms[i];
        if (term->kind == TERM_VARIABLE && uses[i] == SEARCHED)
            searched |= 1ULL << term->number;
        for (uint32_t child = 0; child < term->child_count; child++)
            uses[term->children[child]->index] |=
                term->function && term->function->searched_parameters >> child & 1 ? SEARCHED
                : passes_rows_on(term, child)                                      ? uses[i]
                                                                                   : OTHERWISE_USED;
    }
    free(uses);
    return searched;
}

bool expression_check_spare(const struct expression *expression, const char *name,
                            struct error *error) {
    for (size_t i = 0; i < expression->named_count; i++)
        if (!strcmp(expression->variables[i], name))
            return true;
    for (size_t i = 0; i < expression->default_count; i++)
        if (word_is(expression->defaults[i].parameter, name))
            return fail(error, GPUOPS_INVALID,
                        "the expression does not read '%s'; write %s(..., %s=%s) in its text", name,
                        expression->defaults[i].function, name, name);
    return true;
}

size_t expression_result_count(const struct expression *expression) {
    return expression->result_count;
}
