/* Tells a sheet's title and header from its data, picks columns, and converts the cells. */
#include "client/ctl/table.h"

#include "client/ctl/number.h"
#include "client/ctl/sheet.h"
#include "proto/util.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define fail_at(table, row, column, format, ...)                                       \
    fail((table)->error, GPUOPS_INVALID, "line %zu, column %zu: " format, (row)->line, \
         (size_t)(column) + 1, __VA_ARGS__)

struct table {
    const struct table_options *options;
    struct error *error;
    struct sheet sheet;
    const struct row *header; /* or null */
    const struct row *data, *end;
    size_t margin, width; /* the columns between these hold something */
    size_t *columns, column_count;
    char decimal;
};

static void table_free(struct table *table) {
    sheet_free(&table->sheet);
    free(table->columns);
}

static const char *cell_at(const struct table *table, const struct row *row, size_t column) {
    return sheet_cell(&table->sheet, row, column);
}

/* Meant as a value, though it may not be a valid one: "12kg", "$5", "1.2.3", "NA". */
static bool cell_is_value(const char *cell) {
    size_t start = 0;
    while (cell[start] && !isalnum((unsigned char)cell[start]) && start < strlen("-\u20ac"))
        start++;
    bool is_phrase = strchr(cell, ' ') && strlen(cell) - strspn(cell, "0123456789., ") > 4;
    bool is_wide_digit = !strncmp(cell, "\uff10", 2) && (uint8_t)(cell[2] - "\uff10"[2]) < 10;
    return (isdigit((unsigned char)cell[start]) && !is_phrase) || is_wide_digit ||
           cell_is_number(cell) || (*cell && cell_is_missing(cell));
}

static bool cell_is_word(const char *cell) {
    return *cell && !cell_is_value(cell);
}

/* The first column whose cell passes, or row->filled. */
static size_t find_cell(const struct table *table, const struct row *row,
                        bool (*test)(const char *)) {
    size_t column = 0;
    while (column < row->filled && !test(cell_at(table, row, column)))
        column++;
    return column;
}

static bool has_cell(const struct table *table, const struct row *row, bool (*test)(const char *)) {
    return find_cell(table, row, test) < row->filled;
}

/* The width of most rows with numbers, by majority vote. */
static size_t usual_width(const struct table *table) {
    size_t width = 0, lead = 0;
    for (const struct row *row = table->sheet.rows; row < table->end; row++) {
        if (!has_cell(table, row, cell_is_number))
            continue;
        if (!lead || (lead == 1 && row->filled > width))
            width = row->filled, lead = 0;
        lead += row->filled == width ? 1 : -1;
    }
    return width;
}

static bool is_heading(const struct table *table, const struct row *row, size_t width) {
    return row->filled >= width && row->filled && !has_cell(table, row, cell_is_value);
}

static bool begins_with_word(const struct table *table, const struct row *row) {
    return find_cell(table, row, cell_is_word) < find_cell(table, row, cell_is_number);
}

/* Like "Sales" or "Exported,2024-03-01": narrower than the data, and not beginning like it. */
static bool is_title(const struct table *table, const struct row *row, size_t width) {
    return row->filled < width &&
           (!has_cell(table, row, cell_is_number) || begins_with_word(table, row));
}

/* The usual case: rows that begin with words, the last a heading, and then a row without words. */
static const struct row *find_plain_header(const struct table *table, size_t width) {
    const struct row *rows = table->sheet.rows, *first = rows;
    while (first < table->end && begins_with_word(table, first))
        first++;
    bool is_plain =
        first > rows && first < table->end && is_heading(table, first - 1, width) &&
        !has_cell(table, first, cell_is_word) &&
        cell_is_number(cell_at(table, first, find_cell(table, first - 1, cell_is_word)));
    return is_plain ? first - 1 : NULL;
}

/* Whether a row above the data might instead be data with cells missing. */
static bool could_be_data(const struct table *table, const struct row *row,
                          const struct row *sample) {
    size_t word = find_cell(table, row, cell_is_word);
    if (has_cell(table, row, cell_is_value) && (row->count > 1 || word == row->filled))
        return true;
    return row->count >= sample->filled && cell_is_word(cell_at(table, sample, word));
}

/* Everything below the header is data, so that a damaged row is an error and is not dropped. */
static void find_header(struct table *table) {
    const struct row *rows = table->sheet.rows, *first = rows;
    size_t width = usual_width(table);
    bool may_have_header = table->options->header != HEADER_NO;
    if (may_have_header && (table->header = find_plain_header(table, width))) {
        table->data = table->header + 1;
        return;
    }
    while (first < table->end && width &&
           (is_title(table, first, width) || (may_have_header && is_heading(table, first, width))))
        first++;
    if (!width || first == table->end) {
        bool has_header = may_have_header && is_heading(table, rows, 1);
        table->header = has_header ? rows : NULL;
        table->data = rows + has_header;
        return;
    }

    /* Above data without words, headings can only be more titles, or a row of units. */
    bool data_has_words = has_cell(table, first, cell_is_word);
    for (const struct row *row = rows; row < first; row++)
        if (is_heading(table, row, width) &&
            (!table->header || !data_has_words || row->after_blank))
            table->header = row;
    if (table->header) {
        table->data = table->header + 1;
    } else if (table->options->header == HEADER_YES) {
        table->header = first;
        table->data = first + 1;
    } else {
        table->data = rows;
        while (table->data < first && !could_be_data(table, table->data, first))
            table->data++;
    }
}

static bool fail_header_or_data(const struct table *table, const struct row *row, size_t column) {
    return fail_at(table, row, column,
                   "\"%.40s\" is not a number, yet the row may be data: say whether it is a header "
                   "with --header yes or --header no",
                   cell_at(table, row, column));
}

static bool check_header_is_certain(const struct table *table) {
    const struct row *header = table->header, *first = table->data;
    if (table->options->header != HEADER_UNKNOWN || first == table->end)
        return true;
    if (header) { /* alone, "about 5" has no neighbours to show what it is */
        const char *last_word = strrchr(cell_at(table, header, 0), ' ');
        return header->filled > 1 || !last_word || !cell_is_number(last_word + 1) ||
               fail_header_or_data(table, header, 0);
    }
    bool has_empty_corner = first + 1 < table->end && first->filled && !*cell_at(table, first, 0) &&
                            *cell_at(table, first + 1, 0);
    size_t word = has_empty_corner ? 0 : find_cell(table, first, cell_is_word);
    return word == first->filled || fail_header_or_data(table, first, word);
}

/* "price" above "1,5" may be a title above two columns, or the header of one. */
static bool check_not_one_column(const struct table *table) {
    const struct table_options *options = table->options;
    char delimiter = table->sheet.delimiter;
    if (table->header || table->data == table->sheet.rows || table->data[-1].count > 1 ||
        options->delimiter || options->header == HEADER_NO || !strchr(", ", delimiter))
        return true;
    char joined[64] = "";
    for (const struct row *row = table->data; row < table->end; row++) {
        size_t used = 0;
        for (size_t column = 0; column < row->count && used < sizeof joined; column++)
            used += (size_t)snprintf(joined + used, sizeof joined - used, "%.*s%s", column > 0,
                                     &delimiter, cell_at(table, row, column));
        if (used >= sizeof joined || !cell_is_number(joined))
            return true;
    }
    return fail_at(table, table->end - 1, 0,
                   "\"%s\" may be one number or several: use --delimiter ';' for one (with "
                   "--decimal), or --delimiter '%c' for several",
                   joined, delimiter);
}

static bool is_empty_column(const struct table *table, size_t column) {
    for (const struct row *row = table->header ? table->header : table->data; row < table->end;
         row++)
        if (*cell_at(table, row, column))
            return false;
    return true;
}

static bool find_width(struct table *table) {
    const struct row *model = table->header ? table->header : table->data;
    for (const struct row *row = model; row < table->end; row++)
        if (row->count == model->count)
            table->width = MAX(table->width, row->filled);
    for (const struct row *row = table->data; row < table->end; row++)
        if (row->filled > table->width || row->count < table->width)
            return fail_at(table, row, MIN(row->count, table->width),
                           "the row has %zu cell%s, but line %zu has %zu: mend it, or give "
                           "--delimiter or --decimal if those were misjudged",
                           row->count, row->count == 1 ? "" : "s", model->line, table->width);
    while (table->margin + 1 < table->width && is_empty_column(table, table->margin))
        table->margin++;
    return true;
}

static bool fail_no_column(const struct table *table, const char *name) {
    if (!table->width)
        return fail(table->error, GPUOPS_INVALID, "it holds no data, and so no column \"%.64s\"",
                    name);
    char names[300] = "";
    size_t used = 0;
    for (size_t column = table->margin; table->header && column < table->width; column++)
        if (used < sizeof names)
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "",
                                     cell_at(table, table->header, column));
    return fail(table->error, GPUOPS_INVALID,
                "there is no column \"%.64s\": use an index below %zu%s%s", name,
                table->width - table->margin, table->header ? ", or one of " : "", names);
}

static size_t count_named(const struct table *table, const char *name,
                          int (*compare)(const char *, const char *), size_t *found) {
    size_t matches = 0;
    for (size_t column = table->margin; table->header && column < table->width; column++)
        if (!compare(cell_at(table, table->header, column), name)) {
            *found = column;
            matches++;
        }
    return matches;
}

static bool find_column(const struct table *table, const char *name, size_t *found) {
    char *end;
    long long count = (long long)(table->width - table->margin), index = strtoll(name, &end, 10);
    if (end != name && !*end && index < count && index >= -count) {
        *found = table->margin + (size_t)(index < 0 ? index + count : index);
        return true;
    }
    size_t matches = count_named(table, name, strcmp, found);
    if (!matches)
        matches = count_named(table, name, strcasecmp, found);
    if (matches > 1)
        return fail_at(table, table->header, *found,
                       "several columns are called \"%.64s\": pick one by its index", name);
    return matches || fail_no_column(table, name);
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
static bool pick_columns(struct table *table) {
    const char *wanted = table->options->columns;
    CLEANUP(free_pointer) char *names = strdup(wanted ? wanted : "");
    table->columns = calloc(1 + (wanted ? strlen(wanted) : table->width), sizeof(size_t));
    if (!names || !table->columns)
        return fail_no_memory(table->error);
    for (size_t column = table->margin; !wanted && column < table->width; column++)
        table->columns[table->column_count++] = column;
    for (char *rest = names, *name; wanted && (name = strsep(&rest, ","));)
        if (!find_column(table, name + strspn(name, " "), &table->columns[table->column_count++]))
            return false;
    return true;
}

/* A cell that only one decimal mark can read decides for all. Without one, "1,234" and "1.234"
 * follow the delimiter's custom where it has one. */
static bool find_decimal(struct table *table) {
    char delimiter = table->sheet.delimiter;
    const char *doubted_mark = delimiter == ';' ? "." : ",";
    const struct row *doubted_row = NULL;
    size_t doubted_column = 0;
    for (const struct row *row = table->data; row < table->end && !table->decimal; row++)
        for (size_t i = 0; i < table->column_count && !table->decimal; i++) {
            const char *cell = cell_at(table, row, table->columns[i]);
            struct number number;
            if (!strpbrk(cell, ".,"))
                continue;
            bool by_point = number_parse(cell, '.', &number);
            if (by_point != number_parse(cell, ',', &number)) {
                table->decimal = by_point ? '.' : ',';
            } else if (by_point && !doubted_row && strpbrk(cell, doubted_mark)) {
                doubted_row = row;
                doubted_column = table->columns[i];
            }
        }
    if (!table->decimal && doubted_row)
        return fail_at(table, doubted_row, doubted_column,
                       "\"%.40s\" may have decimals or thousands: name the decimal mark with "
                       "--decimal . or --decimal ,",
                       cell_at(table, doubted_row, doubted_column));
    if (!table->decimal)
        table->decimal = delimiter == ';' ? ',' : '.';
    return true;
}

static bool read_cell(const struct table *table, const struct row *row, size_t column,
                      struct number *number) {
    const char *cell = cell_at(table, row, column);
    if (number_parse(cell, table->decimal, number))
        return true;
    *number = (struct number){NUMBER_REAL, .real = NAN};
    if (cell_is_missing(cell))
        return table->options->missing_is_nan ||
               fail_at(table, row, column,
                       "the value is missing (\"%.40s\"): fill it in, or use --missing nan", cell);
    if (cell_is_number(cell))
        return fail_at(table, row, column,
                       "\"%.40s\" does not go with the decimal mark '%c': use one mark throughout, "
                       "and name it with --decimal",
                       cell, table->decimal);
    return fail_at(table, row, column,
                   "\"%.40s\" is not a number: mend it, pick columns with FILE[NAME,...], or give "
                   "--header or --delimiter if those were misjudged",
                   cell);
}

static bool find_dtype(const struct table *table, gpuops_dtype *dtype) {
    enum number_kind widest = table->data == table->end ? NUMBER_REAL : NUMBER_TRUTH;
    for (const struct row *row = table->data; row < table->end && widest != NUMBER_REAL; row++)
        for (size_t i = 0; i < table->column_count; i++) {
            struct number number;
            if (!read_cell(table, row, table->columns[i], &number))
                return false;
            widest = MAX(widest, number.kind);
        }
    *dtype = number_dtype(widest);
    return true;
}

static bool convert(const struct table *table, gpuops_dtype dtype, char *element) {
    for (const struct row *row = table->data; row < table->end; row++)
        for (size_t i = 0; i < table->column_count; i++, element += dtype_size(dtype)) {
            struct number number;
            if (!read_cell(table, row, table->columns[i], &number))
                return false;
            if (!number_store(number, dtype, element))
                return fail_at(table, row, table->columns[i],
                               "\"%.40s\" does not fit %s: choose a dtype with a prefix like f64:",
                               cell_at(table, row, table->columns[i]), dtype_name(dtype));
        }
    return true;
}

static bool find_type(const struct table *table, struct array_type *type) {
    gpuops_dtype dtype = table->options->dtype;
    if (!dtype && !find_dtype(table, &dtype))
        return false;
    int64_t shape[] = {table->end - table->data, (int64_t)table->column_count};
    bool is_vector = shape[1] <= 1 || (shape[0] == 1 && !table->header);
    if (is_vector && !table->options->matrix)
        return array_type_init(type, dtype, 1, &(int64_t){shape[0] * shape[1]}, table->error);
    return array_type_init(type, dtype, 2, shape, table->error);
}

static void leave_warning(const struct table *table) {
    *table->error = (struct error){0};
    if (table->data == table->end) {
        error_format(table->error, GPUOPS_OK, "it holds no data");
        return;
    }
    for (const struct row *row = table->sheet.rows; table->header && row < table->header; row++)
        if (row->filled >= table->width &&
            (!row[1].after_blank || has_cell(table, row, cell_is_number)))
            error_format(table->error, GPUOPS_OK,
                         "line %zu is taken for a title, and line %zu for the header", row->line,
                         table->header->line);
    /* That is how a spreadsheet saves an empty cell of a lone column. */
    size_t line_above = table->data > table->sheet.rows ? table->data[-1].line : 0;
    if (table->width == 1 && table->sheet.last_gap > line_above)
        error_format(table->error, GPUOPS_OK,
                     "line %zu is blank, and is skipped: if a value is missing there, write nan",
                     table->sheet.last_gap);
    const struct row *last = table->end - 1;
    const char *label = cell_at(table, last, find_cell(table, last, cell_is_word));
    if (strcasestr(label, "total") || !strcasecmp(label, "sum"))
        error_format(table->error, GPUOPS_OK,
                     "line %zu, \"%.40s\", is read as data like the others", last->line, label);
}

bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error) {
    CLEANUP(table_free)
    struct table table = {.options = options, .error = error, .decimal = options->decimal};
    struct sheet_options splitting = {options->delimiter, options->decimal,
                                      options->missing_is_nan};
    if (!sheet_parse(&table.sheet, text, size, splitting, error))
        return false;
    if (table.sheet.row_count) {
        table.end = table.sheet.rows + table.sheet.row_count;
        find_header(&table);
        if (!check_header_is_certain(&table) || !check_not_one_column(&table) ||
            !find_width(&table))
            return false;
    }
    if (!pick_columns(&table) || !find_decimal(&table) || !find_type(&table, type))
        return false;
    CLEANUP(free_pointer) char *converted = malloc(array_type_bytes(type) + 1);
    if (!converted)
        return fail_no_memory(error);
    if (!convert(&table, type->dtype, converted))
        return false;
    leave_warning(&table);
    *elements = converted;
    converted = NULL;
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
