/* Finds the delimiter of a text, and splits it. Beyond RFC 4180, this has to know comments, runs of
 * blanks, R's \" and quotes that are only text. */
#include "client/ctl/sheet.h"

#include "client/ctl/cell.h"
#include "proto/util.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum {
    SAMPLE_ROWS = 200,
    SAMPLE_BYTES = 1 << 20,
    NO_DELIMITER = '\f',
};

static const char *line_end(const char *at, const char *end) {
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    return at;
}

/* Python's csv module ends lines in CR CR LF on Windows, unless the file has newline="". */
static const char *after_line_end(const char *at, const char *end) {
    if (end - at >= 3 && !memcmp(at, "\r\r\n", 3))
        return at + 3;
    return end - at >= 2 && !memcmp(at, "\r\n", 2) ? at + 2 : at + (at < end);
}

static bool is_delimiter(const struct sheet *sheet, char c) {
    return c == sheet->delimiter || (sheet->delimiter == ' ' && c == '\t');
}

static const char *skip_padding(const struct sheet *sheet, const char *at) {
    while (at < sheet->end && (*at == ' ' || *at == '\t') &&
           (*at != sheet->delimiter || *at == ' '))
        at++;
    return at;
}

static bool reserve(void *address_of_items, size_t *room, size_t needed, size_t item_size) {
    void **items = address_of_items;
    if (needed <= *room)
        return true;
    void *larger = reallocarray(*items, 2 * needed, item_size);
    if (!larger)
        return false;
    *items = larger;
    *room = 2 * needed;
    return true;
}

/* `escape` is what comes before a quote in the text, or 0 for a cell without quotes. */
static bool add_cell(struct sheet *sheet, struct row *row, const char *at, const char *end,
                     char escape) {
    bool trims = !escape || !sheet->has_text;
    while (trims && at < end && isspace((unsigned char)*at))
        at++;
    while (trims && at < end && isspace((unsigned char)end[-1]))
        end--;
    if (!reserve(&row->starts, &row->start_room, row->count + 1, sizeof(size_t)) ||
        !reserve(&row->text, &row->text_room, row->text_size + (size_t)(end - at) + 1, 1))
        return fail_no_memory(sheet->error);
    row->starts[row->count++] = row->text_size;
    if (at < end)
        row->filled = row->count;
    for (; at < end; at++) {
        at += *at == escape && at + 1 < end && at[1] == '"';
        row->text[row->text_size++] = *at;
    }
    row->text[row->text_size++] = '\0';
    row->quoted_count += escape != 0;
    row->first_quoted |= escape && row->count == 1;
    return true;
}

static const char *closing_quote(const char *opening, const char *end, char escape) {
    for (const char *at = opening + 1; at < end; at++) {
        if (*at == escape && at + 1 < end && at[1] == '"')
            at++;
        else if (*at == '"')
            return at;
    }
    return NULL;
}

static bool ends_cell(const struct sheet *sheet, const char *at) {
    if (at < sheet->end && !is_delimiter(sheet, *at))
        at = skip_padding(sheet, at);
    return at == sheet->end || is_delimiter(sheet, *at) || *at == '\n' || *at == '\r';
}

/* The quote that ends the cell, or null. Between blanks, R's way to escape is the likelier. */
static const char *find_cell_end(const struct sheet *sheet, const char *opening, const char *eol,
                                 char *escape) {
    for (const char *way = sheet->delimiter == ' ' ? "\\\"" : "\"\\"; (*escape = *way); way++) {
        const char *closing = closing_quote(opening, *way == '"' ? sheet->end : eol, *way);
        if (closing && ends_cell(sheet, closing + 1))
            return closing;
    }
    return NULL;
}

static bool is_number(const char *at, const char *end) {
    char text[64];
    while (at < end && isblank((unsigned char)end[-1]))
        end--;
    if (end - at >= (ptrdiff_t)sizeof text)
        return false;
    *(char *)mempcpy(text, at, (size_t)(end - at)) = '\0';
    return cell_is_number(text);
}

/* Two stray quotes, such as ditto marks, would make one cell of the rows between them. */
static bool check_line_break(struct sheet *sheet, const struct row *row, const char *opening,
                             const char *eol) {
    const char *last = memrchr(opening, sheet->delimiter, (size_t)(eol - opening));
    return sheet->delimiter_given || sheet->delimiter == ' ' || !last ||
           !is_number(last + 1, eol) ||
           fail_at(sheet->error, sheet->lines_read, row->count,
                   "the quote may be a stray one, which joins rows: remove it, or give "
                   "--delimiter if the cell does have several lines");
}

/* Gives the end of a cell without quotes. Only a number can have a comment after it. */
static const char *plain_cell_end(const struct sheet *sheet, const char *start, const char *from,
                                  const char *eol, bool *comment_follows) {
    const char *at = from;
    for (; at < eol && !is_delimiter(sheet, *at); at++)
        if (*at == '#' && !sheet->has_text && at > start && isblank((unsigned char)at[-1]) &&
            is_number(start, at)) {
            *comment_follows = true;
            return at;
        }
    if (sheet->delimiter == ' ') {
        const char *next = skip_padding(sheet, at);
        *comment_follows = next < eol && *next == '#' &&
                           (next + 1 == eol || isblank((unsigned char)next[1])) &&
                           is_number(start, at);
    }
    return at;
}

static bool split_row(struct sheet *sheet, struct row *row) {
    row->count = row->filled = row->quoted_count = row->text_size = 0;
    row->first_quoted = row->has_stray_quote = row->spaced = false;
    row->line = ++sheet->lines_read;
    const char *at = sheet->at, *eol = line_end(at, sheet->end);
    for (bool comment_follows = false;; at++) {
        const char *start = skip_padding(sheet, at), *closing = NULL;
        if (start == eol && (!row->count || sheet->delimiter == ' '))
            break;
        row->spaced |= row->count && start > at;
        char escape = 0;
        bool opens_quote = start < eol && *start == '"';
        if (opens_quote && (closing = find_cell_end(sheet, start, eol, &escape))) {
            if ((closing > eol && !check_line_break(sheet, row, start, eol)) ||
                !add_cell(sheet, row, start + 1, closing, escape))
                return false;
            for (; eol < closing; sheet->lines_read++)
                eol = line_end(after_line_end(eol, sheet->end), sheet->end);
            at = sheet->delimiter == ' ' ? closing + 1 : skip_padding(sheet, closing + 1);
        } else {
            if (opens_quote && !(closing = closing_quote(start, eol, '"')))
                return fail_at(sheet->error, sheet->lines_read, row->count,
                               "the quote is never closed: close it, or remove it");
            row->has_stray_quote |= opens_quote;
            at = plain_cell_end(sheet, start, closing ? closing : start, eol, &comment_follows);
            if (!add_cell(sheet, row, start, at, 0))
                return false;
        }
        if (at == eol || comment_follows)
            break;
    }
    sheet->at = after_line_end(eol, sheet->end);
    return true;
}

/* "# " begins a comment. A # without the blank may also begin a cell, such as #1001, #N/A or the
 * header "#", and does so if the line has values like a row. */
static bool skip_comment(struct sheet *sheet, struct row *scratch) {
    const char *mark = skip_padding(sheet, sheet->at);
    if (mark == sheet->end || *mark != '#')
        return false;
    struct error ignored = {0};
    struct sheet line = *sheet;
    line.end = line_end(mark, sheet->end);
    line.error = &ignored;
    split_row(&line, scratch);
    if (sheet->has_text && (scratch->count == sheet->width || sheet_failed(&line)))
        return false;
    bool has_values = false;
    for (size_t column = 1; column < scratch->count; column++)
        has_values |= !cell_is_word(row_cell(scratch, column));
    const char *after = mark;
    while (after < line.end && *after == '#')
        after++;
    if (after < line.end && *after != ' ') {
        const char *first = row_cell(scratch, 0);
        bool is_header = !strcmp(first, "#") && *after != '\t';
        if (has_values || is_header || cell_is_value(first))
            return false;
    } else if (has_values && scratch->count == sheet->width && !sheet->doubtful_comment) {
        sheet->doubtful_comment = scratch->line;
    }
    sheet->at = after_line_end(line.end, sheet->end);
    sheet->lines_read++;
    return true;
}

bool sheet_next(struct sheet *sheet, struct row *row) {
    row->after_blank = false;
    for (bool after_comment = false; sheet->at < sheet->end; row->after_blank = true) {
        if (skip_comment(sheet, row)) {
            after_comment = true;
            continue;
        }
        bool is_blank = *sheet->at == '\n' || *sheet->at == '\r';
        if (!split_row(sheet, row))
            return false;
        /* A lone "" is how a single column says that a cell is empty. */
        if (row->count == 1 && row->first_quoted)
            row->filled = 1;
        if (row->filled || (row->count && sheet->keep_empty_rows) ||
            (is_blank && sheet->keep_blank_lines && !after_comment))
            return true;
    }
    return false;
}

bool sheet_next_comment(struct sheet *sheet, struct row *row) {
    const char *at = sheet->at;
    if (at == sheet->end || *at != '#')
        return false;
    while (at < sheet->end && (*at == '#' || *at == ' '))
        at++;
    sheet->at = at;
    return split_row(sheet, row);
}

size_t row_find(const struct row *row, bool (*test)(const char *)) {
    size_t column = 0;
    while (column < row->filled && !test(row_cell(row, column)))
        column++;
    return column;
}

void row_free(struct row *row) {
    free(row->text);
    free(row->starts);
}

/* Grows with the number of the first rows that the delimiter makes into data. */
static size_t score_delimiter(struct sheet sample, char delimiter) {
    struct error ignored;
    sample.delimiter = delimiter;
    sample.delimiter_given = true;
    sample.error = &ignored;
    CLEANUP(row_free) struct row row = {0};
    const char *start = sample.at;
    size_t score = 0;
    for (size_t i = 0; i < SAMPLE_ROWS && (!score || sample.at - start < SAMPLE_BYTES) &&
                       sheet_next(&sample, &row);
         i++) {
        size_t cells = 0;
        for (size_t column = 0; column < row.count; column++)
            cells += *row_cell(&row, column) || delimiter != '\t';
        bool is_split = delimiter == NO_DELIMITER ? !strpbrk(row_cell(&row, 0), ", ") : cells > 1;
        bool has_list = row_has(&row, cell_is_list) && (is_split || delimiter == NO_DELIMITER);
        if (has_list || (is_split && row_has(&row, cell_is_number)))
            score += row.has_stray_quote ? 1 : 2;
    }
    return score;
}

static char find_delimiter(const struct sheet *sheet, char decimal) {
    /* An earlier one wins a tie, since the later ones also occur inside cells. */
    static const char candidates[] = {'\t', ';', '|', ',', NO_DELIMITER, ' '};
    char best = NO_DELIMITER;
    size_t best_score = 0;
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        size_t score = candidates[i] == decimal ? 0 : score_delimiter(*sheet, candidates[i]);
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

static bool starts_with(const char *text, const char *end, const char *start) {
    return (size_t)(end - text) >= strlen(start) && !memcmp(text, start, strlen(start));
}

bool sheet_check_text(const char *text, size_t size, struct error *error) {
    if (starts_with(text, text + size, "PK\x03\x04"))
        return fail(error, GPUOPS_INVALID,
                    "this is a zip archive, such as .npz or .xlsx: save it as .npy or CSV");
    return !memchr(text, '\0', size) ||
           fail(error, GPUOPS_INVALID,
                "this is neither .npy nor UTF-8 text: save it as UTF-8 CSV, uncompressed");
}

bool sheet_open(struct sheet *sheet, const char *text, size_t size, char delimiter, char decimal,
                struct error *error) {
    *error = (struct error){0};
    *sheet = (struct sheet){.at = text,
                            .end = text + size,
                            .delimiter = delimiter,
                            .delimiter_given = delimiter,
                            .error = error};
    if (!sheet_check_text(text, size, error))
        return false;
    while (starts_with(sheet->at, sheet->end, "\ufeff"))
        sheet->at += strlen("\ufeff");
    if (sheet->at < sheet->end && sheet->end[-1] == '\x1a') /* the end of a file, to DOS */
        sheet->end--;

    const char *eol = line_end(sheet->at, sheet->end);
    if (eol - sheet->at == strlen("sep=;") && starts_with(sheet->at, eol, "sep=")) { /* Excel's */
        sheet->delimiter = delimiter ? delimiter : eol[-1];
        sheet->at = after_line_end(eol, sheet->end);
        sheet->lines_read = 1;
    }
    if (!sheet->delimiter)
        sheet->delimiter = find_delimiter(sheet, decimal);
    return true;
}
