/* Cuts an expression's text into Python's tokens. */
#pragma once

#include "server/plan/language/value.h"
#include "server/plan/language/workspace.h"

#include <string.h>

/* A piece of text, not terminated. */
struct word {
    const char *start;
    int length;
};

static inline struct word word_of(const char *text) {
    return (struct word){text, (int)strlen(text)};
}

static inline bool word_equal(struct word a, struct word b) {
    return a.length == b.length && !memcmp(a.start, b.start, (size_t)a.length);
}

static inline bool word_is(struct word word, const char *text) {
    return word.length && word.start[0] == text[0] && word_equal(word, word_of(text));
}

enum token_kind {
    TOKEN_END,
    TOKEN_BREAK, /* a semicolon, or a new line outside brackets */
    TOKEN_NAME,
    TOKEN_LITERAL,
    TOKEN_SYMBOL,
};

struct token {
    enum token_kind kind;
    struct word word;
    struct position at;
    struct value literal;
};

/* Copy one to look ahead. */
struct lexer {
    struct token token;
    struct workspace *space;
    const char *cursor, *end, *line_start;
    uint32_t line;
    int open_brackets;
    struct position call_at; /* of the call, for all tokens of a built-in function's text */
};

/* Reads the first token. `call_at` is zero for the caller's own text. */
struct lexer lexer_start(struct workspace *space, struct word text, struct position call_at);
void lexer_advance(struct lexer *lexer);

static inline bool lexer_at(const struct lexer *lexer, const char *symbol) {
    return lexer->token.kind == TOKEN_SYMBOL && word_is(lexer->token.word, symbol);
}

static inline bool lexer_accept(struct lexer *lexer, const char *symbol) {
    bool found = lexer_at(lexer, symbol);
    if (found)
        lexer_advance(lexer);
    return found;
}
