/* Python's grammar for expressions, by recursive descent. */
#include "server/plan/language/parser.h"

#include "proto/util.h"
#include "server/plan/language/spelling.h"
#include "server/plan/language/types.h"

enum {
    COMPARISON_LEVEL = 1,
    LAST_BITWISE_LEVEL = 4,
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
        {"=", "; only a plain name can be assigned (for elements, see assign), and == compares"},
        {"@", "; pass a named array as a variable"},
    };
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (word_is(word, remedies[i][0]))
            return remedies[i][1];
    return "";
}

_Noreturn void refuse_unexpected(struct parser *parser, const char *expected) {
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
    if (++parser->depth > MAX_EXPRESSION_DEPTH && !parser->lexer.call_at.line)
        refuse_past_limit(parser, "an expression nests at most %d deep", MAX_EXPRESSION_DEPTH);
    lexer_advance(&parser->lexer);
}

void parse_close(struct parser *parser, const char *bracket) {
    if (!lexer_accept(&parser->lexer, bracket))
        refuse_unexpected(parser, *bracket == ')' ? "')'" : "']'");
    parser->depth--;
}

static struct token take_name(struct parser *parser) {
    struct token name = parser->lexer.token;
    if (name.kind != TOKEN_NAME || *remedy_for(name.word))
        refuse_unexpected(parser, "a name");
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

const struct term *parse_index(struct parser *parser) {
    parse_open(parser);
    const struct term *index = parse_items(parser, VALUE_TUPLE, parse_subscript);
    parse_close(parser, "]");
    return index;
}

struct value keyword_value(struct word name) {
    if (word_is(name, "True") || word_is(name, "False"))
        return truth_value(word_is(name, "True"));
    return (struct value){.kind = word_is(name, "None") ? VALUE_NONE : VALUE_UNKNOWN};
}

/* What follows "np.", where no variable can stand. */
static const struct term *parse_numpy_name(struct parser *parser) {
    struct token name = take_name(parser);
    if ((word_is(name.word, "linalg") || word_is(name.word, "fft")) &&
        lexer_accept(&parser->lexer, "."))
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
        refuse_at(
            parser, name.at, "NumPy's '%.*s' is not supported%s", name.word.length, name.word.start,
            word_is(name.word, "random") ? "; uniform, normal, integers and permutation take a seed"
                                         : "");
    if (!word_is(name.word, "newaxis"))
        refuse_at(parser, name.at, "np.%.*s is neither a constant nor a dtype, and is not called",
                  name.word.length, name.word.start);
    return term_literal(parser, (struct value){.kind = VALUE_NONE}, name.at);
}

/* Passes the ["name"] after `parameters` or `arrays`. Null, with nothing passed, for other text. */
static const struct term *parse_quoted_name(struct parser *parser, const struct token *table) {
    bool is_parameter = word_is(table->word, "parameters");
    struct lexer ahead = parser->lexer;
    if ((!is_parameter && !word_is(table->word, "arrays")) || !lexer_accept(&ahead, "["))
        return NULL;
    struct token name = ahead.token;
    if (name.kind != TOKEN_LITERAL || name.literal.kind != VALUE_TEXT)
        return NULL;
    parse_open(parser);
    lexer_advance(&parser->lexer);
    parse_close(parser, "]");
    return term_of_function(parser, is_parameter, name.literal.text, name.at);
}

static const struct term *parse_name(struct parser *parser) {
    struct token name = take_name(parser);
    if (lexer_at(&parser->lexer, "("))
        return parse_call(parser, &name, NULL);
    const struct term *quoted = parser->function ? parse_quoted_name(parser, &name) : NULL;
    if (quoted)
        return quoted;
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
        refuse_unexpected(parser, "a value");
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
    struct spelling spelling = spelling_start(name.word.start, (size_t)name.word.length);
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        if (word_is(name.word, attributes[i][0]))
            return implied_call(parser, attributes[i][1], self, NULL, name.at);
        spelling_offer(&spelling, attributes[i][0]);
    }
    refuse_at(parser, name.at, "there is no attribute '%.*s' (a method needs brackets)%s",
              name.word.length, name.word.start, spelling_hint(&spelling).text);
}

static const struct term *parse_postfix(struct parser *parser) {
    for (const struct term *term = parse_atom(parser);;) {
        struct position at = parser->lexer.token.at;
        if (lexer_accept(&parser->lexer, ".")) {
            term = parse_attribute(parser, term);
        } else if (lexer_at(&parser->lexer, "[")) {
            const struct term *parts[] = {term, parse_index(parser)};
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

const struct term *parse_tuple(struct parser *parser) {
    return parse_items(parser, VALUE_TUPLE, parse_expression);
}

const struct term *parse_built_in(struct parser *parser, struct word text, struct position at) {
    struct lexer outer = parser->lexer;
    parser->lexer = lexer_start(&parser->space, text, at);
    const struct term *term = parse_expression(parser);
    parser->lexer = outer;
    return term;
}
