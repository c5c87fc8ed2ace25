/* Finds the delimiter of a text, and has libcsv split it. */
#include "client/ctl/sheet.h"

#include "client/ctl/number.h"
#include "proto/util.h"

#include <csv.h>
#include <ctype.h>
#include <string.h>

enum {
    SAMPLE_ROWS = 200,
    NO_DELIMITER = '\f',
};

struct splitter {
    struct sheet *sheet;
    struct sheet_options options;
    struct row row;
    size_t cell_count, text_size, last_blank_line;
    size_t row_room, cell_room, text_room;
    bool out_of_memory;
};

bool cell_is_number(const char *cell) {
    struct number number;
    return number_parse(cell, '.', &number) || number_parse(cell, ',', &number);
}

static bool starts_with_spreadsheet_error(const char *text, size_t size) {
    static const char *const errors[] = {"#N/A",   "#DIV/0!", "#VALUE!", "#REF!",
                                         "#NAME?", "#NUM!",   "#NULL!"};
    for (size_t i = 0; i < COUNT_OF(errors); i++)
        if (size >= strlen(errors[i]) && !memcmp(text, errors[i], strlen(errors[i])))
            return true;
    return false;
}

bool cell_is_missing(const char *cell) {
    static const char *const marks[] = {"", "NA", "N/A", "<NA>", "null", "None", "\\N", "-", "?"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (!strcasecmp(cell, marks[i]))
            return true;
    return starts_with_spreadsheet_error(cell, strlen(cell));
}

static bool reserve(struct splitter *splitter, void *address_of_items, size_t *room, size_t needed,
                    size_t item_size) {
    void **items = address_of_items;
    if (needed > *room && !splitter->out_of_memory) {
        void *larger = reallocarray(*items, 2 * needed, item_size);
        splitter->out_of_memory = !larger;
        *items = larger ? larger : *items;
        *room = 2 * needed;
    }
    return !splitter->out_of_memory;
}

/* `text` is null for an empty cell without quotes. */
static void add_cell(void *text, size_t size, void *context) {
    struct splitter *splitter = context;
    struct sheet *sheet = splitter->sheet;
    if (!text && sheet->delimiter == ' ')
        return;
    const char *start = text ? text : "";
    for (; size && isspace((unsigned char)*start); size--)
        start++;
    while (size && isspace((unsigned char)start[size - 1]))
        size--;
    if (!reserve(splitter, &sheet->cell_starts, &splitter->cell_room, splitter->cell_count + 1,
                 sizeof(size_t)) ||
        !reserve(splitter, &sheet->cell_text, &splitter->text_room, splitter->text_size + size + 1,
                 1))
        return;
    sheet->cell_starts[splitter->cell_count++] = splitter->text_size;
    *(char *)mempcpy(sheet->cell_text + splitter->text_size, start, size) = '\0';
    splitter->text_size += size + 1;
    splitter->row.count++;
    /* A lone "" is how a single column says that a cell is empty. */
    if (size || (text && splitter->row.count == 1))
        splitter->row.filled = splitter->row.count;
}

static void end_row(int terminator, void *context) {
    (void)terminator;
    struct splitter *splitter = context;
    struct sheet *sheet = splitter->sheet;
    struct row *row = &splitter->row;
    if (row->filled == 1 && row->count > 1 && !*sheet_cell(sheet, row, 0))
        row->filled = 0;
    bool keep = row->filled || (row->count > 1 && splitter->options.keep_empty_rows);
    if (keep &&
        reserve(splitter, &sheet->rows, &splitter->row_room, sheet->row_count + 1, sizeof *row)) {
        sheet->rows[sheet->row_count++] = *row;
        sheet->last_gap = splitter->last_blank_line;
    }
    *row = (struct row){.first_cell = splitter->cell_count, .after_blank = !row->filled};
}

/* A comment is a whole line, or what follows a number at the end of one. */
static size_t length_without_comment(const char *line, size_t length) {
    const char *mark = memchr(line, '#', length), *before = mark;
    if (!mark || starts_with_spreadsheet_error(mark, length - (size_t)(mark - line)))
        return length;
    while (before > line && isblank((unsigned char)before[-1]))
        before--;
    bool after_number = before > line && before < mark && isdigit((unsigned char)before[-1]) &&
                        !memchr(line, '"', length);
    return before == line || after_number ? (size_t)(before - line) : length;
}

static bool feed(struct csv_parser *parser, struct splitter *splitter, const char *text,
                 size_t size) {
    return csv_parse(parser, text, size, add_cell, end_row, splitter) == size;
}

static bool feed_line(struct csv_parser *parser, struct splitter *splitter, const char *line,
                      size_t length) {
    /* libcsv knows one delimiter, and among spaces a tab is one more. */
    for (const char *tab;
         splitter->sheet->delimiter == ' ' && (tab = memchr(line, '\t', length));) {
        if (!feed(parser, splitter, line, (size_t)(tab - line)) || !feed(parser, splitter, " ", 1))
            return false;
        length -= (size_t)(tab + 1 - line);
        line = tab + 1;
    }
    return feed(parser, splitter, line, length) && feed(parser, splitter, "\n", 1);
}

static const char *next_line(const char *text, const char *end, size_t *length) {
    const char *at = text;
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    *length = (size_t)(at - text);
    at += end - at >= 2 && !memcmp(at, "\r\n", 2);
    return at < end ? at + 1 : end;
}

struct lines {
    const char *text, *end;
    size_t skipped;
};

static bool split(struct sheet *sheet, struct lines lines, struct sheet_options options,
                  size_t max_rows, struct error *error) {
    *sheet = (struct sheet){.delimiter = options.delimiter};
    struct splitter splitter = {.sheet = sheet, .options = options};
    CLEANUP(csv_free) struct csv_parser parser;
    csv_init(&parser, CSV_REPALL_NL | CSV_EMPTY_IS_NULL | CSV_STRICT_FINI);
    csv_set_delim(&parser, (unsigned char)options.delimiter);
    csv_set_blk_size(&parser, 1 << 16);

    size_t number = lines.skipped, length;
    for (const char *line = lines.text, *next; line < lines.end && sheet->row_count < max_rows;
         line = next) {
        next = next_line(line, lines.end, &length);
        number++;
        bool within_quotes = splitter.row.line != 0;
        if (!within_quotes) {
            splitter.row.line = number;
            splitter.last_blank_line = length ? splitter.last_blank_line : number;
            length = length_without_comment(line, length);
        }
        if (!feed_line(&parser, &splitter, line, length) || splitter.out_of_memory)
            return fail_no_memory(error);
    }
    if (splitter.row.line)
        return fail(error, GPUOPS_INVALID, "line %zu, column %zu: the quote is never closed",
                    splitter.row.line, splitter.row.count + 1);
    return true;
}

/* How many of the first rows the delimiter makes into data. */
static size_t score_delimiter(struct lines lines, char delimiter) {
    CLEANUP(sheet_free) struct sheet sample;
    struct error ignored;
    split(&sample, lines, (struct sheet_options){.delimiter = delimiter}, SAMPLE_ROWS, &ignored);
    size_t score = 0;
    for (size_t i = 0; i < sample.row_count; i++) {
        const struct row *row = &sample.rows[i];
        size_t numbers = 0, others = 0;
        for (size_t column = 0; column < row->count; column++) {
            const char *cell = sheet_cell(&sample, row, column);
            numbers += cell_is_number(cell);
            others += *cell || delimiter != '\t';
        }
        if (delimiter == NO_DELIMITER)
            score += numbers && !strpbrk(sheet_cell(&sample, row, 0), ", ");
        else
            score += numbers && others > 1;
    }
    return score;
}

static char find_delimiter(struct lines lines, char decimal) {
    /* An earlier one wins a tie, since the later ones also occur inside cells. */
    static const char candidates[] = {'\t', ';', '|', ',', NO_DELIMITER, ' '};
    char best = NO_DELIMITER;
    size_t best_score = 0;
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        size_t score = candidates[i] == decimal ? 0 : score_delimiter(lines, candidates[i]);
        if (score > best_score) {
            best = candidates[i];
            best_score = score;
        }
    }
    /* In a single column a stray "1,5" is a ragged row, unless decimal commas were asked for. */
    if (best == NO_DELIMITER)
        return decimal == ',' ? ';' : ',';
    return best;
}

static bool starts_with(struct lines lines, const char *start) {
    return (size_t)(lines.end - lines.text) >= strlen(start) &&
           !memcmp(lines.text, start, strlen(start));
}

bool sheet_parse(struct sheet *sheet, const char *text, size_t size, struct sheet_options options,
                 struct error *error) {
    *sheet = (struct sheet){0};
    struct lines lines = {text, text + size, 0};
    if (starts_with(lines, "PK\x03\x04"))
        return fail(error, GPUOPS_INVALID,
                    "this is a zip archive, such as .npz or .xlsx: save it as .npy or CSV");
    if (memchr(text, '\0', size))
        return fail(error, GPUOPS_INVALID,
                    "this is neither .npy nor UTF-8 text: save it as UTF-8 CSV, uncompressed");
    if (starts_with(lines, "\ufeff"))
        lines.text += strlen("\ufeff");

    size_t length;
    const char *second_line = next_line(lines.text, lines.end, &length);
    if (length == strlen("sep=;") && starts_with(lines, "sep=")) { /* Excel's own notation */
        options.delimiter = options.delimiter ? options.delimiter : lines.text[length - 1];
        lines = (struct lines){second_line, lines.end, 1};
    }
    if (!options.delimiter)
        options.delimiter = find_delimiter(lines, options.decimal);
    return split(sheet, lines, options, SIZE_MAX, error);
}

void sheet_free(struct sheet *sheet) {
    free(sheet->rows);
    free(sheet->cell_starts);
    free(sheet->cell_text);
}
