/* Writes numbers with the chosen decimal mark, and text so that it stays text. */
#include "client/ctl/csv.h"

#include "client/ctl/cell.h"
#include "client/ctl/input.h"
#include "client/ctl/number.h"
#include "client/ctl/session.h"

#include <ctype.h>
#include <string.h>

struct dialect csv_dialect(bool is_tsv) {
    char decimal = option_choice(OPTION_OUTPUT_DECIMAL) == 1 ? ',' : '.';
    char delimiter = input_delimiter(OPTION_OUTPUT_DELIMITER);
    if (!delimiter)
        return (struct dialect){(char)(is_tsv ? '\t' : decimal == ',' ? ';' : ','), decimal};
    if (delimiter == decimal || isalnum((unsigned char)delimiter) || strchr("+-", delimiter))
        die(EXIT_USAGE, "--output-delimiter cannot be '%c', which occurs in numbers", delimiter);
    return (struct dialect){delimiter, decimal};
}

void csv_write_number(FILE *file, struct dialect dialect, gpuops_dtype dtype, const void *element) {
    struct number_text number = number_text(dtype, element);
    char *point = strchr(number.text, '.');
    if (point)
        *point = dialect.decimal;
    fputs(number.text, file);
}

/* CSV has no way to mark text, so what a spreadsheet would run as a formula gets an apostrophe. */
void csv_write_text(FILE *file, struct dialect dialect, const char *text) {
    if (file == stdout && isatty(STDOUT_FILENO))
        text = make_printable(text_of("%s", text), "\n\t");
    size_t length = strlen(text);
    bool needs_quotes = !length || strpbrk(text, ",;\"#\t\r\n") ||
                        strchr(text, dialect.delimiter) || *text == ' ' || text[length - 1] == ' ';
    fprintf(file, "%s%s", needs_quotes ? "\"" : "", cell_needs_escape(text) ? "'" : "");
    for (const char *at = text; *at; at++)
        fprintf(file, *at == '"' ? "\"%c" : "%c", *at);
    fputs(needs_quotes ? "\"" : "", file);
}

void write_json_text(FILE *file, const char *text) {
    json_auto_t *json = json_string(text);
    if (!json) { /* A client in C may have stored bytes that are not UTF-8. */
        char *ascii = text_of("%s", text);
        for (char *at = ascii; *at; at++)
            *at = (char)(isascii((unsigned char)*at) ? *at : '?');
        json = json_string(ascii);
    }
    json_dumpf(json, file, JSON_ENCODE_ANY);
}
