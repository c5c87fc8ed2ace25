/* Binds a call's arguments to the parameters that the function's signature names. */
#include "server/plan/language/function.h"
#include "server/plan/language/parser.h"
#include "server/plan/language/spelling.h"
#include "server/plan/language/types.h"

struct parameter {
    struct word name, fallback;
};

struct call {
    const struct function *function;
    struct position at;
    uint32_t count, positional_count;
    struct parameter parameters[MAX_PARAMETERS];
    const struct term *arguments[MAX_PARAMETERS];
};

/* Signatures are ours, and simple: "f(a, b=None, *, c=1)". */
static struct call call_start(const struct function *function, struct position at) {
    struct call call = {.function = function, .at = at, .positional_count = MAX_PARAMETERS};
    for (const char *next = strchr(function->signature, '('); *next != ')';) {
        next += strspn(next, "(, ");
        int length = (int)strcspn(next, ",)"), name_length = (int)strcspn(next, "=,)");
        struct parameter parameter = {.name = {next, name_length}};
        if (name_length < length)
            parameter.fallback = (struct word){next + name_length + 1, length - name_length - 1};
        if (*next == '*')
            call.positional_count = call.count;
        else
            call.parameters[call.count++] = parameter;
        next += length;
    }
    if (call.positional_count > call.count)
        call.positional_count = call.count;
    return call;
}

static void note_default(struct parser *parser, const struct function *function,
                         struct word parameter) {
    struct expression *expression = parser->expression;
    for (size_t i = 0; i < expression->default_count; i++)
        if (word_equal(expression->defaults[i].parameter, parameter))
            return;
    expression->defaults = workspace_grow(&parser->space, expression->defaults,
                                          expression->default_count, sizeof *expression->defaults);
    expression->defaults[expression->default_count++] =
        (struct default_taken){parameter, function->name};
}

static const struct term *call_finish(struct parser *parser, struct call *call) {
    const struct function *function = call->function;
    for (uint32_t i = 0; i < call->count; i++) {
        const struct parameter *parameter = &call->parameters[i];
        if (call->arguments[i])
            continue;
        if (!parameter->fallback.length)
            refuse_at(parser, call->at, "%s needs its argument '%.*s'", function->signature,
                      parameter->name.length, parameter->name.start);
        if (!parser->scope)
            note_default(parser, function, parameter->name);
        call->arguments[i] = parse_built_in(parser, parameter->fallback, call->at);
    }
    if (!function->text)
        return term_add(parser, (struct term){.kind = TERM_CALL,
                                              .function = function,
                                              .children = call->arguments,
                                              .child_count = call->count,
                                              .at = call->at});
    unsigned outer = parser->scope;
    parser->scope = ++parser->scope_count;
    for (uint32_t i = 0; i < call->count; i++)
        scope_bind(parser, call->parameters[i].name, call->arguments[i]);
    const struct term *term = parse_built_in(parser, word_of(function->text), call->at);
    parser->scope = outer;
    return term;
}

static uint32_t find_keyword(struct parser *parser, const struct call *call,
                             const struct token *keyword) {
    struct word word = keyword->word;
    for (uint32_t i = 0; i < call->count; i++) {
        if (!word_equal(call->parameters[i].name, word))
            continue;
        if (call->arguments[i])
            refuse_at(parser, keyword->at, "%s is given '%.*s' twice", call->function->signature,
                      word.length, word.start);
        return i;
    }
    struct spelling spelling = spelling_start(word.start, (size_t)word.length);
    for (uint32_t i = 0; i < call->count; i++)
        spelling_offer_part(&spelling, call->parameters[i].name.start,
                            (size_t)call->parameters[i].name.length);
    refuse_at(parser, keyword->at, "%s has no parameter '%.*s'%s", call->function->signature,
              word.length, word.start, spelling_hint(&spelling).text);
}

static bool accept_name(struct lexer *lexer, const char *name) {
    if (lexer->token.kind != TOKEN_NAME || !word_is(lexer->token.word, name))
        return false;
    lexer_advance(lexer);
    return true;
}

/* Passes `s_` or `np.s_`, if a subscript follows. */
static bool accept_index_maker(struct parser *parser) {
    struct lexer ahead = parser->lexer;
    if ((accept_name(&ahead, "np") || accept_name(&ahead, "numpy")) && !lexer_accept(&ahead, "."))
        return false;
    if (!accept_name(&ahead, "s_") || !lexer_at(&ahead, "["))
        return false;
    parser->lexer = ahead;
    return true;
}

/* A lone name is a dtype where one is wanted, and a variable anywhere else. So is s_[...] an index
 * only where one is wanted. */
static const struct term *parse_argument(struct parser *parser, struct word parameter) {
    if (word_is(parameter, "index") && accept_index_maker(parser))
        return parse_index(parser);
    struct token name = parser->lexer.token;
    if (!word_is(parameter, "dtype") || name.kind != TOKEN_NAME || word_is(name.word, "None"))
        return parse_expression(parser);
    struct lexer ahead = parser->lexer;
    lexer_advance(&ahead);
    if ((!lexer_at(&ahead, ",") && !lexer_at(&ahead, ")")) ||
        (scope_find(parser, name.word) && !dtype_named(name.word.start, (size_t)name.word.length)))
        return parse_expression(parser);
    parser->space.at = name.at;
    struct value dtype = {.kind = VALUE_DTYPE};
    dtype.dtype = dtype_required(&parser->space, name.word.start, (size_t)name.word.length);
    parser->lexer = ahead;
    return term_literal(parser, dtype, name.at);
}

/* The methods reshape and transpose also take their tuple without its brackets. */
static const struct term *parse_bare_tuple(struct parser *parser, const struct term *first) {
    const struct term *items[GPUOPS_MAX_RANK] = {first};
    uint32_t count = 1;
    while (count < GPUOPS_MAX_RANK && lexer_accept(&parser->lexer, ",") &&
           !lexer_at(&parser->lexer, ")"))
        items[count++] = parse_expression(parser);
    return count == 1 ? first
                      : term_add(parser, (struct term){.kind = TERM_SEQUENCE,
                                                       .number = VALUE_TUPLE,
                                                       .children = items,
                                                       .child_count = count,
                                                       .at = first->at});
}

static void parse_arguments(struct parser *parser, struct call *call, bool is_method) {
    struct lexer *lexer = &parser->lexer;
    uint32_t next = is_method;
    bool after_keyword = false;
    parse_open(parser);
    while (!lexer_at(lexer, ")") && lexer->token.kind != TOKEN_END) {
        struct token first = lexer->token;
        struct lexer ahead = *lexer;
        lexer_advance(&ahead);
        uint32_t index = next++;
        if (first.kind == TOKEN_NAME && lexer_accept(&ahead, "=")) {
            index = find_keyword(parser, call, &first);
            after_keyword = true;
            *lexer = ahead;
        } else if (after_keyword) {
            refuse_at(parser, first.at, "an argument with no keyword follows one that has one");
        } else if (index >= call->positional_count) {
            refuse_at(parser, first.at, "too many arguments for %s", call->function->signature);
        }
        call->arguments[index] = parse_argument(parser, call->parameters[index].name);
        if (is_method && call->function->takes_bare_tuple)
            call->arguments[index] = parse_bare_tuple(parser, call->arguments[index]);
        if (!lexer_accept(lexer, ","))
            break;
    }
    parse_close(parser, ")");
}

/* Passes `name =` or `"any text" =`, and gives that text; or gives None. */
static struct value parse_any_keyword(struct parser *parser) {
    struct token first = parser->lexer.token;
    struct lexer ahead = parser->lexer;
    lexer_advance(&ahead);
    bool is_text = first.kind == TOKEN_LITERAL && first.literal.kind == VALUE_TEXT;
    if ((first.kind != TOKEN_NAME && !is_text) || !lexer_accept(&ahead, "="))
        return (struct value){.kind = VALUE_NONE};
    parser->lexer = ahead;
    return is_text ? first.literal
                   : (struct value){.kind = VALUE_TEXT,
                                    .text = workspace_text(&parser->space, first.word.start,
                                                           (size_t)first.word.length)};
}

/* call(f, ...), whose parameters are known only when f is given. */
static const struct term *parse_invocation(struct parser *parser, struct position at,
                                           const struct term *self) {
    if (parser->function)
        refuse_at(parser, at, "a function cannot call another");
    struct lexer *lexer = &parser->lexer;
    const struct term *children[1 + 2 * MAX_FUNCTION_PARAMETERS];
    uint32_t count = 0;
    parse_open(parser);
    children[count++] = self ? self : parse_expression(parser);
    if (children[0]->kind != TERM_VARIABLE)
        refuse_at(parser, at,
                  "call's first argument is a variable, whose value is a named function");
    bool after_keyword = false;
    for (bool more = self || lexer_accept(lexer, ","); more && !lexer_at(lexer, ")");
         more = lexer_accept(lexer, ",")) {
        parser->space.at = lexer->token.at;
        if (count == COUNT_OF(children))
            refuse_past_limit(parser, "a function takes at most %d arguments",
                              MAX_FUNCTION_PARAMETERS);
        struct value keyword = parse_any_keyword(parser);
        if (after_keyword && keyword.kind == VALUE_NONE)
            refuse(parser, "an argument with no keyword follows one that has one");
        after_keyword = keyword.kind == VALUE_TEXT;
        children[count++] = term_literal(parser, keyword, at);
        children[count++] = parse_expression(parser);
    }
    parse_close(parser, ")");
    parser->expression->has_calls = true;
    return term_add(
        parser, (struct term){
                    .kind = TERM_INVOCATION, .children = children, .child_count = count, .at = at});
}

const struct term *parse_call(struct parser *parser, const struct token *name,
                              const struct term *self) {
    struct word word = name->word;
    if (word_is(word, "call"))
        return parse_invocation(parser, name->at, self);
    gpuops_dtype conversion = self ? 0 : dtype_named(word.start, (size_t)word.length);
    const struct function *function = function_find(conversion ? word_of("astype") : word);
    if (!function && function_is_unsupported(word))
        refuse_at(parser, name->at, "NumPy's '%.*s' is not supported", word.length, word.start);
    if (!function)
        refuse_at(parser, name->at, "unknown function '%.*s'%s", word.length, word.start,
                  function_hint(word).text);
    struct call call = call_start(function, name->at);
    call.arguments[0] = self;
    if (conversion) {
        struct value dtype = {.kind = VALUE_DTYPE, .dtype = conversion};
        call.arguments[1] = term_literal(parser, dtype, name->at);
        call.positional_count = 1;
    }
    parse_arguments(parser, &call, self != NULL);
    return call_finish(parser, &call);
}

const struct term *implied_call(struct parser *parser, const char *name, const struct term *first,
                                const struct term *second, struct position at) {
    struct call call = call_start(function_find(word_of(name)), at);
    call.arguments[0] = first;
    call.arguments[1] = second;
    return call_finish(parser, &call);
}
