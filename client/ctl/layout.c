/* Tells a sheet's titles, header and row names from its data. */
#include "client/ctl/layout.h"

#include "client/ctl/cell.h"
#include "proto/util.h"

#include <stdio.h>
#include <string.h>

enum {
    HEAD_ROWS = 200,
    FEWEST_HEAD_ROWS = 16,
    HEAD_BYTES = 1 << 20,
    FIRST_YEAR = 1900,
    LAST_YEAR = 2100,
};

/* The first rows of the sheet. */
struct head {
    const struct table_options *options;
    struct error *error;
    char delimiter;
    struct row rows[HEAD_ROWS];
    struct sheet positions[HEAD_ROWS + 1]; /* from which each row was read */
    const struct row *header;              /* or null */
    const struct row *data, *end;
    bool header_is_short;
};

static void head_free(struct head *head) {
    for (size_t i = 0; i < HEAD_ROWS; i++)
        row_free(&head->rows[i]);
}

static bool read_head(struct head *head, struct sheet sheet) {
    size_t count = 0;
    head->positions[0] = sheet;
    while (count < HEAD_ROWS &&
           (count < FEWEST_HEAD_ROWS || sheet.at - head->positions[0].at < HEAD_BYTES) &&
           sheet_next(&sheet, &head->rows[count]))
        head->positions[++count] = sheet;
    head->end = head->rows + count;
    return !sheet_failed(&sheet);
}

/* The width of most rows with numbers, by majority vote. */
static size_t usual_width(const struct head *head) {
    size_t width = 0, lead = 0;
    for (const struct row *row = head->rows; row < head->end; row++) {
        if (!row_has(row, cell_is_number))
            continue;
        if (!lead || (lead == 1 && row->filled > width))
            width = row->filled, lead = 0;
        lead += row->filled == width ? 1 : -1;
    }
    return width;
}

static bool is_heading(const struct row *row, size_t width) {
    return row->filled >= width && row_has(row, cell_is_word) && !row_has(row, cell_is_value);
}

static bool begins_with_word(const struct row *row) {
    return row_find(row, cell_is_word) < row_find(row, cell_is_number);
}

/* Like "Sales" or "Exported,2024-03-01": narrower than the data, and not beginning like it. */
static bool is_title(const struct row *row, size_t width) {
    return row->filled < width && (!row_has(row, cell_is_number) || begins_with_word(row));
}

/* The usual case: rows that begin with words, the last a heading, and then a row without words. */
static const struct row *find_plain_header(const struct head *head, size_t width) {
    const struct row *rows = head->rows, *first = rows;
    while (first < head->end && begins_with_word(first))
        first++;
    bool is_plain = first > rows && first < head->end && is_heading(first - 1, width) &&
                    !row_has(first, cell_is_word) &&
                    cell_is_number(row_cell(first, row_find(first - 1, cell_is_word)));
    return is_plain ? first - 1 : NULL;
}

/* Whether a row above the data might instead be data with cells missing. */
static bool could_be_data(const struct row *row, const struct row *sample) {
    size_t word = row_find(row, cell_is_word);
    if (row_has(row, cell_is_value) && (row->count > 1 || word == row->filled))
        return true;
    return row->count >= sample->filled && cell_is_word(row_cell(sample, word));
}

/* Everything below the header is data, so that a damaged row is an error and is not dropped. */
static void find_header(struct head *head) {
    const struct row *rows = head->rows, *first = rows;
    size_t width = usual_width(head);
    bool may_have_header = head->options->header != ANSWER_NO;
    if (may_have_header && (head->header = find_plain_header(head, width))) {
        head->data = head->header + 1;
        return;
    }
    while (first < head->end && width &&
           (is_title(first, width) || (may_have_header && is_heading(first, width))))
        first++;
    if (!width || first == head->end) {
        bool has_header = may_have_header && is_heading(rows, 1);
        head->header = has_header ? rows : NULL;
        head->data = rows + has_header;
        return;
    }

    /* Above data without words, headings can only be more titles, or a row of units. */
    bool data_has_words = row_has(first, cell_is_word);
    for (const struct row *row = rows; row < first; row++)
        if (is_heading(row, width) && (!head->header || !data_has_words || row->after_blank))
            head->header = row;
    if (head->header) {
        head->data = head->header + 1;
    } else if (head->options->header == ANSWER_YES) {
        head->header = first;
        head->data = first + 1;
    } else {
        head->data = rows;
        while (head->data < first && !could_be_data(head->data, first))
            head->data++;
    }
}

static bool fail_row_names(const struct head *head, const struct row *row) {
    return fail_at(head->error, row->line, 0,
                   "\"%.40s\" may be the name of its row, or data: say whether the rows have names "
                   "with --row-names yes or --row-names no",
                   row_cell(row, 0));
}

static bool has_fraction(const struct head *head, const struct row *row, size_t column) {
    for (; row < head->end; row++)
        if (cell_is_number(row_cell(row, column)) && strpbrk(row_cell(row, column), ".,"))
            return true;
    return false;
}

/* R quotes row names even where they are numbers, and quotes no other number. */
static bool has_quoted_name(const struct row *row) {
    return row->first_quoted && row->quoted_count < row->count;
}

static bool is_plainly_from_r(const struct row *header) {
    return header->quoted_count == header->count && has_quoted_name(header + 1);
}

/* R's write.table has no cell above the row names. Without quotes, that may also be a title. */
static bool find_short_header(struct head *head) {
    size_t width = usual_width(head);
    const struct row *first = head->rows + 1;
    while (first < head->end && first[-1].count < width && first->count <= first[-1].count)
        first++;
    if (first >= head->end || head->options->header == ANSWER_NO ||
        head->options->row_names == ANSWER_NO)
        return false;
    const struct row *above = first - 1;
    if (above->count + 1 != first->count || first->after_blank || !row_has(first, cell_is_value))
        return false;
    bool may_be_header = first->count == width && is_heading(above, above->count) &&
                         (head->options->row_names || !has_fraction(head, first, 0));
    if (!may_be_header && !is_plainly_from_r(above))
        return false;
    head->header = above;
    head->data = first;
    return head->header_is_short = true;
}

/* Whether the cells from that column on are `start`, `start` + 1 and so on. */
static bool counts_up(const struct row *row, size_t column, long start) {
    for (; column < row->count; column++)
        if (!cell_is_count(row_cell(row, column)) ||
            strtol(row_cell(row, column), NULL, 10) != start++)
            return false;
    return true;
}

/* pandas numbers the rows and the columns of a frame that has no names. */
static bool find_numbered_header(struct head *head) {
    const struct row *rows = head->rows;
    if (head->options->header == ANSWER_NO || head->end - rows < 2 || rows->count < 2 ||
        *row_cell(rows, 0) || !counts_up(rows, 1, 0) || strcmp(row_cell(rows + 1, 0), "0") != 0)
        return false;
    head->header = rows;
    head->data = rows + 1;
    return true;
}

static long year_of(const char *cell) {
    long year = cell_is_count(cell) ? strtol(cell, NULL, 10) : 0;
    return year >= FIRST_YEAR && year <= LAST_YEAR ? year : 0;
}

/* Numbers that are unlike those below them: quoted ones, years, or 0, 1, 2 above fractions. */
static bool may_be_numeric_header(const struct row *row) {
    const struct row *next = row + 1;
    if (row->quoted_count == row->count && !next->quoted_count && cell_is_count(row_cell(row, 0)))
        return true;
    long year = year_of(row_cell(row, 0));
    if (row->count < 2 || !counts_up(row, 0, year))
        return false;
    if (year)
        return !year_of(row_cell(next, 0));
    for (size_t column = 0; column < next->count; column++)
        if (strchr(row_cell(next, column), '.'))
            return true;
    return false;
}

static bool fail_header_or_data(const struct head *head, const struct row *row, size_t column) {
    return fail_at(head->error, row->line, column,
                   "\"%.40s\" may be in a header or in a row of data: say which with --header yes "
                   "or --header no",
                   row_cell(row, column));
}

/* If a title as wide as the table is the real header, the row below it is damaged data. */
static bool check_titles(const struct head *head) {
    const struct row *header = head->header;
    for (const struct row *row = head->rows; row < header; row++) {
        bool is_prose = row->spaced && !header->spaced;
        bool is_as_wide = row->filled == header->filled ||
                          (row->filled > header->filled && !begins_with_word(row));
        if (is_as_wide && !is_prose && (!row[1].after_blank || row_has(row, cell_is_number)))
            return fail_at(head->error, header->line, 0,
                           "this may be the header, or damaged data below a header in line %zu: "
                           "mend it, or give --header yes to read the data from the next row on",
                           row->line);
    }
    return true;
}

static bool check_header_is_certain(const struct head *head) {
    const struct row *header = head->header, *first = head->data;
    if (head->options->header != ANSWER_UNKNOWN || first == head->end || head->header_is_short)
        return true;
    if (header) { /* alone, "about 5" has no neighbours to show what it is */
        const char *last_word = strrchr(row_cell(header, 0), ' ');
        if (header->filled == 1 && last_word && cell_is_number(last_word + 1))
            return fail_header_or_data(head, header, 0);
        return check_titles(head);
    }
    if (first + 1 < head->end) {
        bool has_empty_corner = first->filled && !*row_cell(first, 0) && *row_cell(first + 1, 0);
        if (has_empty_corner || may_be_numeric_header(first))
            return fail_header_or_data(head, first, 0);
    }
    size_t word = row_find(first, cell_is_word);
    return word == first->filled || fail_header_or_data(head, first, word);
}

/* "1,5" is two numbers, unless a lone word above it or a "1,05" suggests a single column. */
static bool check_not_one_column(const struct head *head) {
    const struct table_options *options = head->options;
    char delimiter = head->delimiter;
    if ((head->header && !head->header_is_short) || options->delimiter || !strchr(", ", delimiter))
        return true;
    bool in_doubt =
        head->data > head->rows && head->data[-1].count == 1 && options->header != ANSWER_NO;
    char joined[64] = "";
    for (const struct row *row = head->data; row < head->end; row++) {
        size_t used = 0;
        for (size_t column = 0; column < row->count && used < sizeof joined; column++) {
            const char *cell = row_cell(row, column);
            in_doubt |= column && *cell == '0' && cell[1] && cell_is_count(cell);
            used += (size_t)snprintf(joined + used, sizeof joined - used, "%.*s%s", column > 0,
                                     &delimiter, cell);
        }
        if (used >= sizeof joined || row->quoted_count || !cell_is_number(joined))
            return true;
    }
    return !in_doubt || !strchr(joined, delimiter) ||
           fail_at(head->error, head->end[-1].line, 0,
                   "\"%s\" may be one number or several: use --delimiter ';' for one (with "
                   "--decimal), or --delimiter '%c' for several",
                   joined, delimiter);
}

/* pandas calls its index "Unnamed: 0" once it has read it back as a column. */
static bool is_unnamed(const char *name) {
    return !*name || !strncmp(name, "Unnamed: 0", strlen("Unnamed: 0"));
}

/* Where columns are picked, row names only matter in that they make a short row the header. */
static bool find_label_columns(const struct head *head, size_t *count) {
    const struct row *header = head->header, *first = head->data;
    if ((head->options->columns && !head->header_is_short) ||
        head->options->row_names == ANSWER_NO || first == head->end)
        return true;
    bool in_doubt = false;
    if (header && head->header_is_short) {
        *count = 1;
        in_doubt = !is_plainly_from_r(header);
    } else if (header) {
        while (*count + 1 < header->filled && is_unnamed(row_cell(header, *count)))
            in_doubt |= has_fraction(head, first, (*count)++);
    } else {
        in_doubt = has_quoted_name(first) && cell_is_count(row_cell(first, 0));
    }
    return !in_doubt || head->options->row_names == ANSWER_YES || fail_row_names(head, first);
}

bool layout_find(struct layout *layout, struct sheet sheet, const struct table_options *options) {
    *layout = (struct layout){.data = sheet};
    CLEANUP(head_free)
    struct head head = {.options = options, .error = sheet.error, .delimiter = sheet.delimiter};
    if (!read_head(&head, sheet))
        return false;
    if (head.end == head.rows)
        return true;
    if (!find_short_header(&head) && !find_numbered_header(&head))
        find_header(&head);
    if (!check_header_is_certain(&head) || !check_not_one_column(&head) ||
        !find_label_columns(&head, &layout->label_columns))
        return false;

    const struct row *model = head.header ? head.header : head.data;
    layout->header_shift = head.header_is_short;
    layout->model_line = model->line;
    layout->model_count = model->count + layout->header_shift;
    layout->data = head.positions[head.data - head.rows];
    layout->data.width = layout->model_count;
    /* That is how a spreadsheet saves an empty cell of a lone column. */
    layout->data.keep_blank_lines = layout->model_count == 1;
    if (head.header) {
        layout->header = *head.header;
        head.rows[head.header - head.rows] = (struct row){0};
    }
    return true;
}

static bool has_cell(const struct row *row, const char *text, bool any_case) {
    for (size_t column = 0; column < row->count; column++)
        if (!(any_case ? strcasecmp : strcmp)(row_cell(row, column), text))
            return true;
    return false;
}

static bool find_line_with(struct layout *layout, struct sheet sheet, const char *name,
                           bool any_case, bool (*next)(struct sheet *, struct row *)) {
    char given[] = {sheet.delimiter, 0};
    bool is_known = sheet.delimiter_given || sheet.lines_read;
    size_t best_line = SIZE_MAX;
    for (const char *delimiter = is_known ? given : ",\t;| "; *delimiter; delimiter++) {
        CLEANUP(row_free) struct row row = {0};
        struct error ignored = {0};
        struct sheet position = sheet;
        position.delimiter = *delimiter;
        position.error = &ignored;
        /* A title may have the name as one of its words. */
        if (*delimiter == ' ' && best_line != SIZE_MAX)
            break;
        for (size_t i = 0; i < HEAD_ROWS && next(&position, &row) && row.line < best_line; i++) {
            if (!has_cell(&row, name, any_case))
                continue;
            struct row previous = layout->header;
            layout->header = row;
            row = previous;
            layout->data = position;
            best_line = layout->header.line;
            break;
        }
    }
    layout->data.error = sheet.error;
    return best_line != SIZE_MAX;
}

bool layout_find_named(struct layout *layout, struct sheet sheet, const char *name, bool any_case) {
    *layout = (struct layout){0};
    if (!find_line_with(layout, sheet, name, false, sheet_next) &&
        !find_line_with(layout, sheet, name + (*name == '#'), false, sheet_next_comment) &&
        !(any_case && find_line_with(layout, sheet, name, true, sheet_next)))
        return false;
    layout->model_line = layout->header.line;
    layout->data.width = layout->model_count = layout->header.count;
    return true;
}

void layout_free(struct layout *layout) {
    row_free(&layout->header);
}
