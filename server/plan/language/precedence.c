/* Catches `a == b & c`, which Python reads as `a == (b & c)`, and shows the likely brackets. */
#include "proto/util.h"
#include "server/plan/language/parser.h"

#include <stdio.h>

enum {
    MAX_QUOTED_BYTES = 100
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

void add_precedence_checks(struct parser *parser, const struct bare_operators *bare,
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
