/* Python's grammar for expressions and plain assignments, by recursive descent. */
#include "server/plan/language/parser.h"

#include "proto/util.h"
#include "server/plan/language/nearest.h"
#include "server/plan/language/types.h"

#include <stdio.h>

enum {
    PARSE_MEMORY_BYTES = 8 << 20,
    COMPARISON_LEVEL = 1,
    LAST_BITWISE_LEVEL = 4,
    MAX_QUOTED_BYTES = 100,
};

static const struct infix {
    const char *symbol;
    int level;
    enum opcode opcode;
    const char *function; /* in place of an opcode */
} infixes[] = {
    {"+", 6, OP_ADD, NULL},
    {"-", 6, OP_SUBTRACT, NULL},
    {"*", 7, OP_MULTIPLY, NULL},
    {"/", 7, OP_DIVIDE, NULL},
    {"//", 7, OP_FLOOR_DIVIDE, NULL},
    {"%", 7, OP_REMAINDER, NULL},
    {"@", 7, OPCODE_COUNT, "matmul"},
    {"<<", 5, OP_LEFT_SHIFT, NULL},
    {">>", 5, OP_RIGHT_SHIFT, NULL},
    {"&", 4, OP_BITWISE_AND, NULL},
    {"^", 3, OP_BITWISE_XOR, NULL},
    {"|", 2, OP_BITWISE_OR, NULL},
    {"==", COMPARISON_LEVEL, OP_EQUAL, NULL},
    {"!=", COMPARISON_LEVEL, OP_NOT_EQUAL, NULL},
    {"<", COMPARISON_LEVEL, OP_LESS, NULL},
    {"<=", COMPARISON_LEVEL, OP_LESS_EQUAL, NULL},
    {">", COMPARISON_LEVEL, OP_GREATER, NULL},
    {">=", COMPARISON_LEVEL, OP_GREATER_EQUAL, NULL},
};

static const char *remedy_for(struct word word) {
    static const char *const remedies[][2] = {
        {"and", "; write (a) & (b)"},
        {"&&", "; write (a) & (b)"},
        {"or", "; write (a) | (b)"},
        {"||", "; write (a) | (b)"},
        {"not", "; write ~(a)"},
        {"!", "; write ~(a)"},
        {"if", "; write where(condition, a, b)"},
        {"?", "; write where(condition, a, b)"},
        {"=", "; only a plain name can be assigned, and == compares"},
        {"@", "; pass a named array as a variable"},
    };
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (word_is(word, remedies[i][0]))
            return remedies[i][1];
    return "";
}

static _Noreturn void unexpected(struct parser *parser, const char *expected) {
    const struct token *token = &parser->lexer.token;
    if (token->kind == TOKEN_END || word_is(token->word, "\n"))
        refuse_at(parser, token->at, "expected %s, but the %s ends", expected,
                  token->kind == TOKEN_END ? "text" : "line");
    refuse_at(parser, token->at, "expected %s, not '%.*s'%s", expected,
              MIN(token->word.length, MAX_NAME_LENGTH), token->word.start, remedy_for(token->word));
}

/* Passes a bracket, or an operator that nests to the right. */
void parse_open(struct parser *parser) {
    parser->space.at = parser->lexer.token.at;
    if (++parser->depth > MAX_EXPRESSION_DEPTH && !parser->lexer.pinned.line)
        refuse_past_limit(parser, "an expression nests at most %d deep", MAX_EXPRESSION_DEPTH);
    lexer_advance(&parser->lexer);
}

void parse_close(struct parser *parser, const char *bracket) {
    if (!lexer_accept(&parser->lexer, bracket))
        unexpected(parser, *bracket == ')' ? "')'" : "']'");
    parser->depth--;
}

static struct token take_name(struct parser *parser) {
    struct token name = parser->lexer.token;
    if (name.kind != TOKEN_NAME || *remedy_for(name.word))
        unexpected(parser, "a name");
    lexer_advance(&parser->lexer);
    return name;
}

static const struct term *make_term(struct parser *parser, enum term_kind kind, uint32_t number,
                                    const struct term **children, size_t count,
                                    struct position at) {
    return term_add(parser, (struct term){.kind = kind,
                                          .number = number,
                                          .children = children,
                                          .child_count = (uint32_t)count,
                                          .at = at});
}

static bool at_end_of_items(const struct lexer *lexer) {
    return lexer->token.kind == TOKEN_END || lexer->token.kind == TOKEN_BREAK ||
           lexer_at(lexer, ")") || lexer_at(lexer, "]");
}

/* Items between commas. One item with no comma after it is no tuple. */
static const struct term *parse_items(struct parser *parser, enum value_kind kind,
                                      const struct term *(*parse_item)(struct parser *)) {
    struct position at = parser->lexer.token.at;
    const struct term *first = parse_item(parser), **items = NULL;
    if (kind == VALUE_TUPLE && !lexer_at(&parser->lexer, ","))
        return first;
    size_t count = 0;
    do {
        items = workspace_grow(&parser->space, items, count, sizeof *items);
        items[count] = count ? parse_item(parser) : first;
        count++;
    } while (lexer_accept(&parser->lexer, ",") && !at_end_of_items(&parser->lexer));
    return make_term(parser, TERM_SEQUENCE, kind, items, count, at);
}

static const struct term *parse_brackets(struct parser *parser, enum value_kind kind,
                                         const char *closing) {
    struct position at = parser->lexer.token.at;
    parse_open(parser);
    const struct term *inside = lexer_at(&parser->lexer, closing)
                                    ? make_term(parser, TERM_SEQUENCE, kind, NULL, 0, at)
                                    : parse_items(parser, kind, parse_expression);
    parse_close(parser, closing);
    return inside;
}

static const struct term *parse_subscript(struct parser *parser) {
    struct lexer *lexer = &parser->lexer;
    struct position at = lexer->token.at;
    const struct term *start = lexer_at(lexer, ":") ? NULL : parse_expression(parser);
    if (!lexer_at(lexer, ":"))
        return start;
    const struct term *none = term_literal(parser, (struct value){.kind = VALUE_NONE}, at);
    const struct term *parts[] = {start ? start : none, none, none};
    for (size_t i = 1; i < COUNT_OF(parts) && lexer_accept(lexer, ":"); i++)
        if (!lexer_at(lexer, ":") && !lexer_at(lexer, ",") && !at_end_of_items(lexer))
            parts[i] = parse_expression(parser);
    return make_term(parser, TERM_SEQUENCE, VALUE_SLICE, parts, COUNT_OF(parts), at);
}

static struct value keyword_value(struct word name) {
    if (word_is(name, "True") || word_is(name, "False"))
        return truth_value(word_is(name, "True"));
    return (struct value){.kind = word_is(name, "None") ? VALUE_NONE : VALUE_UNKNOWN};
}

/* What follows "np.", where no variable can stand. */
static const struct term *parse_numpy_name(struct parser *parser) {
    struct token name = take_name(parser);
    if (word_is(name.word, "linalg") && lexer_accept(&parser->lexer, "."))
        name = take_name(parser);
    if (lexer_at(&parser->lexer, "("))
        return parse_call(parser, &name, NULL);
    const double *constant = named_constant(name.word.start, (size_t)name.word.length);
    gpuops_dtype dtype = dtype_named(name.word.start, (size_t)name.word.length);
    if (constant)
        return term_literal(parser, real_value(*constant), name.at);
    if (dtype)
        return term_literal(parser, (struct value){.kind = VALUE_DTYPE, .dtype = dtype}, name.at);
    if (lexer_at(&parser->lexer, "."))
        refuse_at(parser, name.at, "NumPy's '%.*s' is not supported", name.word.length,
                  name.word.start);
    if (!word_is(name.word, "newaxis"))
        refuse_at(parser, name.at, "np.%.*s is neither a constant nor a dtype, and is not called",
                  name.word.length, name.word.start);
    return term_literal(parser, (struct value){.kind = VALUE_NONE}, name.at);
}

static const struct term *parse_name(struct parser *parser) {
    struct token name = take_name(parser);
    if (lexer_at(&parser->lexer, "("))
        return parse_call(parser, &name, NULL);
    struct value keyword = keyword_value(name.word);
    if (!scope_find(parser, name.word)) {
        if ((word_is(name.word, "np") || word_is(name.word, "numpy")) &&
            lexer_accept(&parser->lexer, "."))
            return parse_numpy_name(parser);
        if (word_is(name.word, "newaxis"))
            keyword.kind = VALUE_NONE;
    }
    return keyword.kind ? term_literal(parser, keyword, name.at) : term_named(parser, &name);
}

static const struct term *parse_atom(struct parser *parser) {
    struct lexer *lexer = &parser->lexer;
    struct token token = lexer->token;
    if (token.kind == TOKEN_NAME)
        return parse_name(parser);
    if (lexer_at(lexer, "("))
        return parse_brackets(parser, VALUE_TUPLE, ")");
    if (lexer_at(lexer, "["))
        return parse_brackets(parser, VALUE_LIST, "]");
    if (lexer_at(lexer, "..."))
        token.literal = (struct value){.kind = VALUE_ELLIPSIS};
    else if (token.kind != TOKEN_LITERAL)
        unexpected(parser, "a value");
    lexer_advance(lexer);
    return term_literal(parser, token.literal, token.at);
}

static const struct term *parse_attribute(struct parser *parser, const struct term *self) {
    static const char *const attributes[][2] = {
        {"T", "transpose"}, {"mT", "matrix_transpose"}, {"shape", "shape"},
        {"ndim", "ndim"},   {"size", "size"},           {"dtype", "result_type"},
    };
    struct token name = take_name(parser);
    if (lexer_at(&parser->lexer, "("))
        return parse_call(parser, &name, self);
    struct nearest nearest = nearest_start(name.word.start, (size_t)name.word.length);
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        if (word_is(name.word, attributes[i][0]))
            return implied_call(parser, attributes[i][1], self, NULL, name.at);
        nearest_offer(&nearest, attributes[i][0]);
    }
    refuse_at(parser, name.at, "there is no attribute '%.*s' (a method needs brackets)%s",
              name.word.length, name.word.start, nearest_hint(&nearest).text);
}

static const struct term *parse_postfix(struct parser *parser) {
    for (const struct term *term = parse_atom(parser);;) {
        struct position at = parser->lexer.token.at;
        if (lexer_accept(&parser->lexer, ".")) {
            term = parse_attribute(parser, term);
        } else if (lexer_at(&parser->lexer, "[")) {
            parse_open(parser);
            const struct term *parts[] = {term, parse_items(parser, VALUE_TUPLE, parse_subscript)};
            parse_close(parser, "]");
            term = make_term(parser, TERM_INDEX, 0, parts, 2, at);
        } else {
            return term;
        }
    }
}

static const struct term *parse_unary(struct parser *parser) {
    struct lexer *lexer = &parser->lexer;
    const struct term *base = NULL;
    if (!lexer_at(lexer, "-") && !lexer_at(lexer, "+") && !lexer_at(lexer, "~")) {
        base = parse_postfix(parser);
        if (!lexer_at(lexer, "**"))
            return base;
    }
    struct token symbol = lexer->token;
    parse_open(parser);
    const struct term *operand = parse_unary(parser);
    parser->depth--;
    if (base)
        return make_term(parser, TERM_OPERATOR, OP_POWER, (const struct term *[]){base, operand}, 2,
                         symbol.at);
    if (word_is(symbol.word, "+"))
        return operand;
    enum opcode opcode = word_is(symbol.word, "-") ? OP_NEGATIVE : OP_INVERT;
    return make_term(parser, TERM_OPERATOR, opcode, &operand, 1, symbol.at);
}

static const struct infix *find_infix(const struct lexer *lexer) {
    for (size_t i = 0; i < COUNT_OF(infixes); i++)
        if (lexer_at(lexer, infixes[i].symbol))
            return &infixes[i];
    return NULL;
}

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

static struct word trimmed(const char *start, const char *end) {
    while (start < end && *start == ' ')
        start++;
    while (start < end && end[-1] == ' ')
        end--;
    return (struct word){start, (int)(end - start)};
}

/* The expression that has just ended, with brackets around the comparison at `symbol`. */
static const char *with_brackets(struct parser *parser, const struct bare_operators *bare,
                                 const char *symbol) {
    const char *start = bare->start, *end = parser->lexer.token.word.start;
    if (end - start > MAX_QUOTED_BYTES || memchr(start, '\n', (size_t)(end - start)))
        return "(a == b) & c";
    const char *open = start, *close = end;
    for (size_t i = 0; i < bare->count; i++) {
        if (bare->all[i].symbol < symbol)
            open = MAX(open, bare->all[i].symbol + 1);
        else
            close = MIN(close, bare->all[i].symbol);
    }
    struct word before = trimmed(start, open), inside = trimmed(open, close);
    struct word after = trimmed(close, end);
    size_t size = (size_t)(end - start) + sizeof " () ";
    char *text = workspace_alloc(&parser->space, size);
    snprintf(text, size, "%.*s%s(%.*s)%s%.*s", before.length, before.start,
             before.length ? " " : "", inside.length, inside.start, after.length ? " " : "",
             after.length, after.start);
    return text;
}

/* Whether brackets are missing depends on dtypes, so the planner decides. */
static void add_precedence_checks(struct parser *parser, const struct bare_operators *bare,
                                  const char *symbol, const struct term *const *compared) {
    struct value text = {.kind = VALUE_TEXT, .text = with_brackets(parser, bare, symbol)};
    for (size_t i = 0; i < bare->count; i++) {
        const struct term *term = bare->all[i].term;
        const struct term *operands[] = {term->children[0], term->children[1], compared[0],
                                         compared[1]};
        term_add(parser, (struct term){.kind = TERM_PRECEDENCE,
                                       .children = operands,
                                       .child_count = COUNT_OF(operands),
                                       .literal = text,
                                       .at = bare->all[i].at});
    }
}

static const struct term *parse_infix(struct parser *parser, int lowest_level,
                                      struct bare_operators *bare) {
    const struct term *left = parse_unary(parser);
    bool compared = false;
    for (const struct infix *infix;
         (infix = find_infix(&parser->lexer)) && infix->level >= lowest_level;) {
        struct position at = parser->lexer.token.at;
        const char *symbol = parser->lexer.token.word.start;
        if (compared)
            refuse_at(parser, at, "comparisons do not chain; write (a < b) & (b < c)");
        compared = infix->level == COMPARISON_LEVEL;
        lexer_advance(&parser->lexer);
        const struct term *operands[] = {left, parse_infix(parser, infix->level + 1, bare)};
        if (compared && bare->count)
            add_precedence_checks(parser, bare, symbol, operands);
        left = infix->function ? implied_call(parser, infix->function, left, operands[1], at)
                               : make_term(parser, TERM_OPERATOR, infix->opcode, operands, 2, at);
        if (!compared && infix->level <= LAST_BITWISE_LEVEL) {
            bare->all = workspace_grow(&parser->space, bare->all, bare->count, sizeof *bare->all);
            bare->all[bare->count++] = (struct bare_operator){left, symbol, at};
        }
    }
    return left;
}

const struct term *parse_expression(struct parser *parser) {
    struct bare_operators bare = {.start = parser->lexer.token.word.start};
    return parse_infix(parser, COMPARISON_LEVEL, &bare);
}

const struct term *parse_stored(struct parser *parser, struct word text, struct position at) {
    struct lexer outer = parser->lexer;
    parser->lexer = lexer_start(&parser->space, text, at);
    const struct term *term = parse_expression(parser);
    parser->lexer = outer;
    return term;
}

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
    const struct term *value = parse_items(parser, VALUE_TUPLE, parse_expression);
    if (parser->lexer.token.kind != TOKEN_BREAK && parser->lexer.token.kind != TOKEN_END)
        unexpected(parser, "an operator");
    for (uint32_t i = 0; assigns && i < targets.count; i++) {
        const struct token *name = &targets.names[i];
        scope_bind(parser, name->word,
                   targets.unpacks ? term_item(parser, value, i, targets.count, name->at) : value);
    }
    return assigns ? NULL : value;
}

/* A statement that follows a value must read that value, as `_`. */
static const struct term *parse_sequel(struct parser *parser, const struct term *previous) {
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
            result = result ? parse_sequel(parser, result) : parse_statement(parser);
    }
    if (!result)
        unexpected(parser, "a result");
    terms_finish(parser, result);
}

static bool try_to_parse(struct parser *parser, struct word text) {
    if (setjmp(parser->space.escape))
        return false;
    parse_text(parser, text);
    return true;
}

bool expression_parse(const char *text, size_t length, struct expression **expression,
                      struct error *error) {
    if (length > MAX_EXPRESSION_BYTES)
        return fail(error, GPUOPS_LIMIT, "an expression has at most %d bytes, not %zu",
                    MAX_EXPRESSION_BYTES, length);
    struct parser parser = {.space = {.error = error, .at = {1, 1}}};
    arena_init(&parser.space.arena, NULL, 0, PARSE_MEMORY_BYTES);
    if (!try_to_parse(&parser, (struct word){length ? text : "", (int)length})) {
        arena_free(&parser.space.arena);
        return false;
    }
    parser.expression->arena = parser.space.arena;
    *expression = parser.expression;
    return true;
}
