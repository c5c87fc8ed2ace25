/* Names, numbers, strings and symbols. */
#include "server/plan/language/lexer.h"

#include "proto/limits.h"
#include "proto/util.h"

#include <ctype.h>

#define refuse_token(lexer, status, ...) \
    ((lexer)->space->at = (lexer)->token.at, workspace_fail((lexer)->space, status, __VA_ARGS__))

static int peek(const struct lexer *lexer, ptrdiff_t ahead) {
    return lexer->end - lexer->cursor > ahead ? (unsigned char)lexer->cursor[ahead] : 0;
}

static bool is_name_part(int c) {
    return isascii(c) && (isalnum(c) || c == '_');
}

static void pass_new_line(struct lexer *lexer) {
    lexer->line_start = ++lexer->cursor;
    lexer->line++;
}

static void skip_blanks(struct lexer *lexer) {
    for (;;) {
        int c = peek(lexer, 0);
        if (c == ' ' || c == '\t' || c == '\r') {
            lexer->cursor++;
        } else if (c == '#') {
            while (lexer->cursor < lexer->end && *lexer->cursor != '\n')
                lexer->cursor++;
        } else if (c == '\\' && peek(lexer, 1) == '\n') {
            lexer->cursor++;
            pass_new_line(lexer);
        } else if (c == '\n' && lexer->open_brackets > 0) {
            pass_new_line(lexer);
        } else {
            return;
        }
    }
}

static int number_base(const struct lexer *lexer) {
    int letter = peek(lexer, 0) == '0' ? tolower(peek(lexer, 1)) : 0;
    return letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
}

/* False unless all are digits of the base. */
static bool read_integer(struct lexer *lexer, const char *digits, int base) {
    wide_int integer = 0;
    for (const char *next = digits; *next; next++) {
        int digit = isdigit(*next)   ? *next - '0'
                    : isalpha(*next) ? tolower(*next) - 'a' + 10
                                     : base;
        if (digit >= base)
            return false;
        if (__builtin_mul_overflow(integer, base, &integer) ||
            __builtin_add_overflow(integer, digit, &integer))
            refuse_token(lexer, GPUOPS_LIMIT, "an integer has at most 127 bits; write a float");
    }
    lexer->token.literal = integer_value(integer);
    return *digits;
}

static void read_number(struct lexer *lexer) {
    const char *start = lexer->cursor;
    int base = number_base(lexer);
    bool is_real = false;
    for (int c, last = 0; (c = peek(lexer, 0)); last = c, lexer->cursor++) {
        bool marks_real =
            c == '.' || tolower(c) == 'e' || (strchr("+-", c) && tolower(last) == 'e');
        if (base == 10 && marks_real)
            is_real = true;
        else if (!is_name_part(c))
            break;
    }
    char *digits = workspace_alloc(lexer->space, (size_t)(lexer->cursor - start) + 1);
    char *end = digits, *stop = NULL;
    for (const char *next = start; next < lexer->cursor; next++)
        if (*next != '_')
            *end++ = *next;
    if (is_real)
        lexer->token.literal = real_value(strtod(digits, &stop));
    if (is_real ? stop != end : !read_integer(lexer, digits + (base == 10 ? 0 : 2), base))
        refuse_token(lexer, GPUOPS_INVALID, "'%.40s' is not a number", digits);
}

/* After a backslash. Gives the character, and passes the rest of the escape. */
static char read_escape(struct lexer *lexer, const char **next) {
    const char *at = *next;
    if (*at && strchr("\\\"'", *at))
        return *(*next)++;
    if (*at == 'x' && at[1] >= '0' && at[1] <= '7' && isxdigit((uint8_t)at[2])) {
        char code = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
        *next += 3;
        if (code)
            return code;
    }
    refuse_token(lexer, GPUOPS_INVALID,
                 "a string's escapes are \\\\, \\\", \\' and \\x01 to \\x7f");
}

static void read_string(struct lexer *lexer) {
    int quote = peek(lexer, 0);
    const char *start = ++lexer->cursor;
    for (int c; (c = peek(lexer, 0)) != quote; lexer->cursor += 1 + (c == '\\' && peek(lexer, 1)))
        if (c < ' ')
            refuse_token(lexer, GPUOPS_INVALID,
                         "this string is not closed, or has a control character");
    char *text = workspace_text(lexer->space, start, (size_t)(lexer->cursor++ - start)),
         *end = text;
    for (const char *next = text; *next; end++)
        if ((*end = *next++) == '\\')
            *end = read_escape(lexer, &next);
    *end = '\0';
    lexer->token.literal = (struct value){.kind = VALUE_TEXT, .text = text};
}

static void read_symbol(struct lexer *lexer) {
    int c = peek(lexer, 0), next = peek(lexer, 1);
    if (!isascii(c) || !ispunct(c))
        refuse_token(lexer, GPUOPS_INVALID, "unexpected byte 0x%02x; an expression is ASCII", c);
    if (c == '.' && next == '.' && peek(lexer, 2) == '.')
        lexer->cursor += 3;
    else if ((next == c && strchr("*/<>&|", c)) || (next == '=' && strchr("=!<>", c)))
        lexer->cursor += 2;
    else
        lexer->cursor++;
    lexer->open_brackets += (c == '(' || c == '[') - (c == ')' || c == ']');
}

static enum token_kind read_token(struct lexer *lexer) {
    int c = peek(lexer, 0);
    if (lexer->cursor == lexer->end)
        return TOKEN_END;
    if (c == '\n') {
        pass_new_line(lexer);
        return TOKEN_BREAK;
    }
    if (c == ';') {
        lexer->cursor++;
        return TOKEN_BREAK;
    }
    if (isdigit(c) || (c == '.' && isdigit(peek(lexer, 1)))) {
        read_number(lexer);
        return TOKEN_LITERAL;
    }
    if (c == '"' || c == '\'') {
        read_string(lexer);
        return TOKEN_LITERAL;
    }
    if (!is_name_part(c)) {
        read_symbol(lexer);
        return TOKEN_SYMBOL;
    }
    while (is_name_part(peek(lexer, 0)))
        lexer->cursor++;
    return TOKEN_NAME;
}

void lexer_advance(struct lexer *lexer) {
    skip_blanks(lexer);
    struct token *token = &lexer->token;
    struct position here = {.line = lexer->line,
                            .column = (uint32_t)(lexer->cursor - lexer->line_start + 1)};
    token->at = lexer->call_at.line ? lexer->call_at : here;
    token->word.start = lexer->cursor;
    token->kind = read_token(lexer);
    token->word.length = (int)(lexer->cursor - token->word.start);
    if (token->kind == TOKEN_NAME && token->word.length > MAX_NAME_LENGTH)
        refuse_token(lexer, GPUOPS_LIMIT, "a name has at most %d characters", MAX_NAME_LENGTH);
}

struct lexer lexer_start(struct workspace *space, struct word text, struct position call_at) {
    struct lexer lexer = {.space = space,
                          .cursor = text.start,
                          .end = text.start + text.length,
                          .line_start = text.start,
                          .line = 1,
                          .call_at = call_at};
    lexer_advance(&lexer);
    return lexer;
}
