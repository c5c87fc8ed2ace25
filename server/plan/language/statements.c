/* Parses a whole text: its assignments, and the statement that gives the results. */
#include "proto/util.h"
#include "server/plan/language/parser.h"

enum {
    PARSE_MEMORY_BYTES = 8 << 20,
    FUNCTION_MEMORY_BYTES = 40 << 20,
};

struct targets {
    struct token names[MAX_RESULTS];
    uint32_t count;
    bool unpacks;
};

/* Passes "a =", "a, b =" or "(a, b) =". False, with nothing passed, if that is not what follows. */
static bool parse_targets(struct parser *parser, struct targets *targets) {
    struct lexer ahead = parser->lexer;
    bool bracketed = lexer_accept(&ahead, "("), more = true;
    targets->count = 0;
    targets->unpacks = false;
    while (more && ahead.token.kind == TOKEN_NAME && !keyword_value(ahead.token.word).kind &&
           targets->count < COUNT_OF(targets->names)) {
        targets->names[targets->count++] = ahead.token;
        lexer_advance(&ahead);
        more = lexer_accept(&ahead, ",");
        targets->unpacks |= more;
    }
    if (!targets->count || (bracketed && !lexer_accept(&ahead, ")")) || !lexer_accept(&ahead, "="))
        return false;
    parser->lexer = ahead;
    return true;
}

/* Gives the statement's value, or null for an assignment. */
static const struct term *parse_statement(struct parser *parser) {
    struct targets targets;
    bool assigns = parse_targets(parser, &targets);
    const struct term *value = parse_tuple(parser);
    if (parser->lexer.token.kind != TOKEN_BREAK && parser->lexer.token.kind != TOKEN_END)
        refuse_unexpected(parser, "an operator");
    for (uint32_t i = 0; assigns && i < targets.count; i++) {
        const struct token *name = &targets.names[i];
        scope_bind(parser, name->word,
                   targets.unpacks ? term_item(parser, value, i, targets.count, name->at) : value);
    }
    return assigns ? NULL : value;
}

/* A statement that follows a value must read that value, as `_`. */
static const struct term *parse_after_value(struct parser *parser, const struct term *previous) {
    struct position at = parser->lexer.token.at;
    scope_bind(parser, word_of("_"), previous);
    struct binding *binding = scope_find(parser, word_of("_"));
    binding->is_read = false;
    const struct term *value = parse_statement(parser);
    if (!binding->is_read)
        refuse_at(parser, at, "only the last statement gives results; put commas between several");
    return value;
}

static void parse_text(struct parser *parser, struct word text) {
    struct lexer *lexer = &parser->lexer;
    parser->expression = workspace_alloc(&parser->space, sizeof *parser->expression);
    parser->bucket_count = (size_t)text.length / 2 + 1;
    parser->buckets = workspace_alloc(&parser->space, parser->bucket_count * sizeof(void *));
    parser->bindings = workspace_alloc(&parser->space, parser->bucket_count * sizeof(void *));
    *lexer = lexer_start(&parser->space, text, (struct position){0});
    const struct term *result = NULL;
    while (lexer->token.kind != TOKEN_END) {
        if (lexer->token.kind == TOKEN_BREAK)
            lexer_advance(lexer);
        else
            result = result ? parse_after_value(parser, result) : parse_statement(parser);
    }
    if (!result)
        refuse_unexpected(parser, "a result");
    terms_finish(parser, result);
}

static bool try_to_parse(struct parser *parser, struct word text) {
    if (setjmp(parser->space.escape))
        return false;
    parse_text(parser, text);
    return true;
}

static bool parse(const struct bundle *function, const char *text, size_t length,
                  struct expression **expression, struct error *error) {
    struct parser parser = {.space = {.error = error, .at = {.line = 1, .column = 1}},
                            .function = function};
    arena_init(&parser.space.arena, NULL, 0, function ? FUNCTION_MEMORY_BYTES : PARSE_MEMORY_BYTES);
    if (!try_to_parse(&parser, (struct word){length ? text : "", (int)length})) {
        arena_free(&parser.space.arena);
        return false;
    }
    parser.expression->arena = parser.space.arena;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it takes a given bundle for null
    *expression = parser.expression;
    return true;
}

bool expression_parse(const char *text, size_t length, struct expression **expression,
                      struct error *error) {
    if (length > MAX_EXPRESSION_BYTES)
        return fail(error, GPUOPS_LIMIT, "an expression has at most %d bytes, not %zu",
                    MAX_EXPRESSION_BYTES, length);
    return parse(NULL, text, length, expression, error);
}

bool bundle_parse_body(struct bundle *bundle, const char *text, size_t length,
                       struct error *error) {
    if (length > MAX_FUNCTION_BYTES)
        return fail(error, GPUOPS_LIMIT, "a function's text has at most %d bytes, not %zu",
                    MAX_FUNCTION_BYTES, length);
    if (!parse(bundle, text, length, &bundle->body, error))
        return false;
    bundle->body_bytes = FUNCTION_MEMORY_BYTES - bundle->body->arena.allowance;
    return bundle->body->term_count <= MAX_FUNCTION_TERMS ||
           fail(error, GPUOPS_LIMIT, "a function has at most %d terms, not %zu", MAX_FUNCTION_TERMS,
                bundle->body->term_count);
}
