/* Copies the terms of an expression, and those of each function that it calls, into one list. */
#include "server/plan/language/inlining.h"

#include "server/plan/language/spelling.h"

struct inliner {
    struct workspace *space;
    const struct argument *arguments;
    struct expression *inlined;
    const struct term **copies; /* for each of the caller's terms */
};

#define refuse_term(inliner, term, ...) \
    ((inliner)->space->at = (term)->at, \
     workspace_fail((inliner)->space, GPUOPS_INVALID, __VA_ARGS__))

static bool is_collection(const struct inliner *inliner, const struct term *term) {
    return term->kind == TERM_VARIABLE && inliner->arguments[term->number].part == PART_COLLECTION;
}

static const struct bundle *function_of(const struct inliner *inliner, const struct term *call) {
    const struct term *variable = call->children[0];
    const struct bundle *bundle = inliner->arguments[variable->number].bundle;
    if (!bundle || !bundle->body)
        refuse_term(inliner, call, "call: '%s' is %s, not a named function", variable->literal.text,
                    bundle                             ? "a bundle with no expression"
                    : is_collection(inliner, variable) ? "a collection"
                                                       : "an array or a number");
    return bundle;
}

/* `copies` has those of the term's children. */
static struct term *copy_term(struct inliner *inliner, const struct term *term,
                              const struct term *const *copies) {
    struct term *copy =
        workspace_alloc(inliner->space, sizeof *copy + term->child_count * sizeof *copy->children);
    *copy = *term;
    copy->children = (const struct term **)(copy + 1);
    for (uint32_t i = 0; i < term->child_count; i++)
        copy->children[i] = copies[term->children[i]->index];
    copy->index = (uint32_t)inliner->inlined->term_count++;
    return inliner->inlined->terms[copy->index] = copy;
}

static size_t find_keyword(const struct inliner *inliner, const struct term *call,
                           const struct bundle *function, const char *keyword) {
    size_t index = bundle_find_parameter(function, keyword);
    if (index < function->parameter_count)
        return index;
    struct spelling spelling = spelling_start(keyword, strlen(keyword));
    for (size_t i = 0; i < function->parameter_count; i++)
        spelling_offer(&spelling, function->parameters[i]);
    refuse_term(inliner, call, "call: the function has no parameter '%.200s'%s", keyword,
                spelling_hint(&spelling).text);
}

static void bind_parameters(const struct inliner *inliner, const struct term *call,
                            const struct bundle *function, const struct term **bound) {
    size_t given = call->child_count / 2;
    for (size_t i = 0; i < given; i++) {
        struct value keyword = call->children[1 + 2 * i]->literal;
        size_t index =
            keyword.kind == VALUE_TEXT ? find_keyword(inliner, call, function, keyword.text) : i;
        if (index >= function->parameter_count)
            refuse_term(inliner, call, "call: the function takes %zu argument%s, not %zu",
                        function->parameter_count, function->parameter_count == 1 ? "" : "s",
                        given);
        if (bound[index])
            refuse_term(inliner, call, "call: the function is given '%.200s' twice",
                        function->parameters[index]);
        bound[index] = inliner->copies[call->children[2 + 2 * i]->index];
        if (is_collection(inliner, bound[index]))
            refuse_term(inliner, call,
                        "call: the argument '%.100s' cannot be a collection; pass one of its "
                        "columns in an expression, as in call(f, c[\"name\"])",
                        function->parameters[index]);
    }
    for (size_t i = 0; i < function->parameter_count; i++)
        if (!bound[i])
            refuse_term(inliner, call, "call: the function needs its argument '%.200s'",
                        function->parameters[i]);
}

/* Gives the one result, or a tuple of them. */
static const struct term *inline_call(struct inliner *inliner, const struct term *call) {
    const struct bundle *function = function_of(inliner, call);
    const struct expression *body = function->body;
    const struct term *bound[MAX_FUNCTION_PARAMETERS] = {0};
    bind_parameters(inliner, call, function, bound);
    const struct term **copies = workspace_alloc(inliner->space, body->term_count * sizeof *copies);
    for (size_t i = 0; i < body->term_count; i++) {
        const struct term *term = body->terms[i];
        if (term->kind == TERM_VARIABLE) {
            copies[i] = bound[term->number];
            continue;
        }
        struct term *copy = copy_term(inliner, term, copies);
        copy->at.in_function = true;
        if (term->kind == TERM_MEMBER)
            copy->width = call->children[0]->number;
        copies[i] = copy;
    }
    if (body->result_count == 1)
        return copies[body->results[0]->index];
    struct term tuple = {.kind = TERM_SEQUENCE,
                         .number = VALUE_TUPLE,
                         .children = (const struct term **)body->results,
                         .child_count = (uint32_t)body->result_count,
                         .at = call->at};
    return copy_term(inliner, &tuple, copies);
}

/* The text fixes a request's count of results, and a function that was replaced may have another.
 * So a lone result is not unpacked into its rows, nor are several stacked into one. */
static void check_result_count(const struct inliner *inliner, const struct term *term,
                               size_t expected) {
    if (term->kind != TERM_INVOCATION)
        return;
    size_t count = function_of(inliner, term)->body->result_count;
    if (count != expected)
        refuse_term(inliner, term, "call: the function gives %zu result%s, not %zu%s", count,
                    count == 1 ? "" : "s", expected,
                    expected == 1 ? "; unpack them, as in a, b = call(f, x); a, b" : "");
}

static size_t count_terms(const struct inliner *inliner, const struct expression *expression) {
    size_t count = 0;
    for (size_t i = 0; i < expression->term_count; i++) {
        const struct term *term = expression->terms[i];
        if (term->kind == TERM_UNPACK)
            check_result_count(inliner, term->children[0], term->width);
        if (term->kind != TERM_INVOCATION)
            continue;
        count += function_of(inliner, term)->body->term_count;
        inliner->space->at = term->at;
        if (count > MAX_FUNCTION_TERMS)
            workspace_fail(inliner->space, GPUOPS_LIMIT,
                           "call: the functions of one expression may have %d terms in all",
                           MAX_FUNCTION_TERMS);
    }
    for (size_t i = 0; i < expression->result_count; i++)
        check_result_count(inliner, expression->results[i], 1);
    return expression->term_count + count;
}

const struct expression *inline_functions(struct workspace *space,
                                          const struct expression *expression,
                                          const struct argument *arguments) {
    struct expression *inlined = workspace_alloc(space, sizeof *inlined);
    struct inliner inliner = {space, arguments, inlined, NULL};
    *inlined = *expression;
    inlined->terms =
        workspace_alloc(space, count_terms(&inliner, expression) * sizeof *inlined->terms);
    inlined->term_count = 0;
    inliner.copies = workspace_alloc(space, expression->term_count * sizeof *inliner.copies);
    for (size_t i = 0; i < expression->term_count; i++) {
        const struct term *term = expression->terms[i];
        inliner.copies[i] = term->kind == TERM_INVOCATION
                                ? inline_call(&inliner, term)
                                : copy_term(&inliner, term, inliner.copies);
    }
    for (size_t i = 0; i < expression->result_count; i++)
        inlined->results[i] = inliner.copies[expression->results[i]->index];
    return inlined;
}
