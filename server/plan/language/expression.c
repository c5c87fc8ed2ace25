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

static uint64_t variable_bit(const struct term *term) {
    return term->kind == TERM_VARIABLE ? 1ULL << term->number : 0;
}

uint64_t expression_searched_variables(const struct expression *expression) {
    uint64_t searched = 0, otherwise_used = 0;
    for (size_t i = 0; i < expression->term_count; i++) {
        const struct term *term = expression->terms[i];
        for (uint32_t child = 0; child < term->child_count; child++) {
            bool is_rows = !child && term->function && term->function->searches;
            *(is_rows ? &searched : &otherwise_used) |= variable_bit(term->children[child]);
        }
    }
    for (size_t i = 0; i < expression->result_count; i++)
        otherwise_used |= variable_bit(expression->results[i]);
    return searched & ~otherwise_used;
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
