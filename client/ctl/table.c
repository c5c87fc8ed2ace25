/* Picks a table's columns and converts their cells. Each step reads the text again, so that no
 * more than a row is held beside it. */
#include "client/ctl/table.h"

#include "client/ctl/cell.h"
#include "client/ctl/number.h"
#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

void table_free(struct table *table) {
    layout_free(&table->layout);
    row_free(&table->row);
    free(table->is_used);
    free(table->units);
    free(table->columns);
}

void table_rewind(struct table *table, size_t count) {
    table->position = table->layout.data;
    table->rows_left = count;
}

/* Once count_rows has passed, every row splits and table->row has room for it. */
bool table_next_row(struct table *table) {
    return table->rows_left && table->rows_left-- && sheet_next(&table->position, &table->row);
}

/* Blank lines at the end are no rows, even in a single column. */
static bool count_rows(struct table *table) {
    struct sheet position = table->layout.data, before = position;
    size_t count_without_last = 0;
    for (size_t count = 1; sheet_next(&position, &table->row); count++, before = position)
        if (table->row.filled || (table->row.count && table->options->total_row != ANSWER_YES)) {
            count_without_last = table->row_count;
            table->row_count = count;
            table->last_row = before;
        }
    if (sheet_failed(&position))
        return false;
    if (table->options->total_row == ANSWER_YES)
        table->row_count = count_without_last;
    if (!table->row_count && table->layout.header.count)
        return fail_at(table->error, table->layout.header.line, 0,
                       "there is no data below this header: check that the file is whole, and "
                       "that its rows do not begin with \"# \"");
    if (!table->row_count)
        return fail(table->error, GPUOPS_INVALID, "it holds no data: check what wrote it");

    /* Among numbers "# 7,7" can only be a comment, but among labels it may be one more. */
    for (table_rewind(table, table->row_count); position.doubtful_comment && table_next_row(table);)
        if (*row_cell(&table->row, 0) && !cell_is_number(row_cell(&table->row, 0)))
            return fail_at(table->error, position.doubtful_comment, 0,
                           "this may be a comment or a row: remove it, or put its first cell in "
                           "quotes");
    return true;
}

static bool fail_ragged(struct table *table) {
    const struct row *row = &table->row;
    for (table_rewind(table, table->row_count); table_next_row(table);)
        if (row->count && (row->filled > table->width || row->count < table->width))
            break;
    return fail_in_row(table, MIN(row->count, table->width),
                       "the row has %zu cell%s, but line %zu has %zu: mend it, or give "
                       "--delimiter or --decimal if those were misjudged",
                       row->count, row->count == 1 ? "" : "s", table->layout.model_line,
                       table->width);
}

static bool find_width(struct table *table) {
    const struct layout *layout = &table->layout;
    const struct row *row = &table->row;
    table->is_used = calloc(layout->model_count + 1, sizeof(bool));
    table->units = calloc(layout->model_count + 1, sizeof *table->units);
    if (!table->is_used || !table->units)
        return fail_no_memory(table->error);
    for (size_t column = 0; column < layout->model_count; column++)
        table->is_used[column] = *layout_column_name(layout, column);
    table->width = MAX(1, layout->header.filled + layout->header_shift);
    size_t most_filled = 0, fewest_cells = SIZE_MAX;
    for (table_rewind(table, table->row_count); table_next_row(table);) {
        if (row->count == layout->model_count)
            table->width = MAX(table->width, row->filled);
        most_filled = MAX(most_filled, row->filled);
        fewest_cells = row->count ? MIN(fewest_cells, row->count) : fewest_cells;
        for (size_t column = 0; column < MIN(row->filled, layout->model_count); column++) {
            table->is_used[column] |= *row_cell(row, column) != '\0';
            table->has_marks = table->has_marks || strpbrk(row_cell(row, column), ".,");
        }
    }
    while (table->margin + 1 < table->width && !table->is_used[table->margin])
        table->margin++;
    return (most_filled <= table->width && fewest_cells >= table->width) || fail_ragged(table);
}

static bool fail_no_column(const struct table *table, const char *name) {
    char names[300] = "";
    size_t used = 0;
    for (size_t column = table->margin; column < table->width && used < sizeof names; column++) {
        const char *title = layout_column_name(&table->layout, column);
        const char *quote = strchr(title, ',') ? "\"" : "";
        if (*title)
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s%s%s",
                                     used ? ", " : "", quote, title, quote);
    }
    if (!*table->options->columns)
        return fail(table->error, GPUOPS_INVALID, "there is no column \"%.64s\": %s%s", name,
                    used ? "use one of " : "add a header, or use the table whole", names);
    return fail(table->error, GPUOPS_INVALID,
                "there is no column \"%.64s\": use an index below %zu%s%s", name,
                table->width - table->margin, used ? ", or one of " : "", names);
}

static size_t count_named(const struct table *table, const char *name,
                          int (*compare)(const char *, const char *), size_t *found) {
    size_t matches = 0;
    for (size_t column = table->margin; *name && column < table->width; column++)
        if (!compare(layout_column_name(&table->layout, column), name)) {
            *found = column;
            matches++;
        }
    return matches;
}

static size_t count_alike(const struct table *table, const char *name, size_t *found) {
    return count_named(table, name, strcmp, found)       ?:
           count_named(table, name, strcasecmp, found) ?:
               count_named(table, name + (*name == '#'), strcmp, found);
}

bool table_find_column(const struct table *table, const char *name, size_t *found) {
    size_t named, matches = count_alike(table, name, &named);
    if (!matches)
        return fail_no_column(table, name);
    *found = named;
    return matches == 1 ||
           fail_at(table->error, table->layout.header.line, named,
                   "several columns are called \"%.64s\": rename one, or pick it by its index",
                   name);
}

/* Without a header, an empty column may be one of missing values. */
static bool pick_data_columns(struct table *table) {
    size_t first = table->margin + (table->options->row_names == ANSWER_YES);
    for (size_t column = MAX(first, table->layout.label_columns); column < table->width; column++)
        if (table->is_used[column] || !table->layout.header.count)
            table->columns[table->column_count++] = column;
    return table->column_count ||
           fail_at(table->error, table->layout.model_line, 0,
                   "there is no column beside the row names: give --row-names no");
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
struct pick table_next_pick(char **rest) {
    char *name = *rest + strspn(*rest, " "), *end = name;
    while ((*name == '"' || *name == '\'') && (end = strchr(end + 1, *name)))
        if (!end[1] || end[1] == ',') {
            *rest = end[1] ? end + 2 : NULL;
            *end = '\0';
            return (struct pick){.name = name + 1};
        }
    strsep(rest, ",");
    long long index = strtoll(name, &end, 10);
    return (struct pick){name, end != name && !*end, index};
}

static bool pick_columns(struct table *table) {
    const char *wanted = table->options->columns;
    CLEANUP(free_pointer) char *names = strdup(wanted ? wanted : "");
    table->columns = calloc(1 + (wanted ? strlen(wanted) : table->width), sizeof(size_t));
    if (!names || !table->columns)
        return fail_no_memory(table->error);
    if (!wanted)
        return pick_data_columns(table);
    long long count = (long long)(table->width - table->margin);
    for (char *rest = names; rest;) {
        struct pick pick = table_next_pick(&rest);
        size_t *column = &table->columns[table->column_count++];
        if (pick.is_integer && pick.index < count && pick.index >= -count)
            *column = table->margin + (size_t)(pick.index < 0 ? pick.index + count : pick.index);
        else if (!table_find_column(table, pick.name, column))
            return false;
    }
    return true;
}

/* A cell that only one decimal mark can read decides for all. Without one, "1,234" and "1.234"
 * follow the delimiter's custom where it has one. */
bool table_find_decimal(struct table *table) {
    char delimiter = table->layout.data.delimiter, doubted[41] = "";
    const char *doubted_mark = delimiter == ';' ? "." : ",";
    size_t doubted_line = 0, doubted_column = 0;
    table_rewind(table, table->has_marks ? table->row_count : 0);
    while (!table->decimal && table_next_row(table))
        for (size_t i = 0; i < table->column_count && !table->decimal; i++) {
            const char *cell = row_cell(&table->row, table->columns[i]);
            struct number number;
            const char *unit;
            if (!strpbrk(cell, ".,"))
                continue;
            bool by_point = cell_parse(cell, '.', &number, &unit);
            if (by_point != cell_parse(cell, ',', &number, &unit)) {
                table->decimal = by_point ? '.' : ',';
            } else if (by_point && !doubted_line && strpbrk(cell, doubted_mark) &&
                       isfinite(number_real(number))) {
                snprintf(doubted, sizeof doubted, "%s", cell);
                doubted_line = table->row.line;
                doubted_column = table->columns[i];
            }
        }
    if (!table->decimal && doubted_line)
        return fail_at(table->error, doubted_line, doubted_column,
                       "\"%s\" may have decimals or thousands: name the decimal mark with "
                       "--decimal . or --decimal ,",
                       doubted);
    if (!table->decimal)
        table->decimal = delimiter == ';' ? ',' : '.';
    return true;
}

static bool says_total(const char *cell) {
    const char *total = strcasestr(cell, "total");
    size_t length = total ? strlen("total") + (tolower(total[strlen("total")]) == 's') : 0;
    return (total && !isalpha((unsigned char)total[length])) || !strcasecmp(cell, "sum");
}

/* NaN unless the cell is a finite number, which the picked columns may not have read yet. */
static double addend(const struct table *table, size_t column) {
    struct number number;
    const char *cell = row_cell(&table->row, column), *unit;
    bool is_number = cell_parse(cell, table->decimal, &number, &unit) ||
                     cell_parse(cell, table->decimal == '.' ? ',' : '.', &number, &unit);
    return is_number && number.kind != NUMBER_TRUTH && isfinite(number_real(number))
               ? number_real(number)
               : NAN;
}

struct tally {
    size_t totals, others;
};

/* Fractions are shown rounded, so theirs is only nearly the sum. A zero tells nothing. */
static void tally_column(struct tally *tally, double last, double sum) {
    if (isnan(last) || (last == 0 && sum == 0))
        return;
    double tolerance = last == trunc(last) && sum == trunc(sum) ? 1e-15 : 1e-3;
    bool is_total = fabs(last - sum) <= tolerance * fabs(last);
    tally->totals += is_total;
    tally->others += !is_total;
}

/* Leaves the last row in table->row. Beside its sums, a total row may have means or an index. */
static bool last_row_has_sums(struct table *table, double *sums) {
    for (table_rewind(table, table->row_count); table_next_row(table) && table->rows_left;)
        for (size_t column = table->margin; column < table->width; column++) {
            double value = addend(table, column);
            sums[column] += isnan(value) ? 0 : value;
        }
    struct tally picked = {0}, all = {0};
    for (size_t i = 0; i < table->column_count; i++)
        tally_column(&picked, addend(table, table->columns[i]), sums[table->columns[i]]);
    for (size_t column = table->margin; column < table->width; column++)
        tally_column(&all, addend(table, column), sums[column]);
    return (picked.totals && picked.totals >= picked.others) || all.totals > all.others;
}

static bool fail_total_row(const struct table *table, size_t label) {
    return fail_in_row(table, label,
                       "the row \"%.40s\" may be the total of those above it: leave it out with "
                       "--total-row yes, or keep it with --total-row no",
                       row_cell(&table->row, label));
}

bool table_check_no_total_row(struct table *table) {
    if (table->options->total_row != ANSWER_UNKNOWN || table->row_count < 2)
        return true;
    const struct row *row = &table->row;
    sheet_next(&table->last_row, &table->row);
    size_t label = row_find(row, cell_is_word);
    if (label == row->filled) { /* a label may also be left out, or be like "2024 (all)" */
        label = table->margin;
        if (table->width - label < 2 || cell_is_number(row_cell(row, label)))
            return true;
    }
    CLEANUP(free_pointer) double *sums = calloc(table->width, sizeof *sums);
    if (!sums)
        return fail_no_memory(table->error);
    return (!row_has(row, says_total) && !last_row_has_sums(table, sums)) ||
           fail_total_row(table, label);
}

/* Dollars and euros do not add up, and 12 among percentages may be 12 or 0.12. */
static bool check_unit(const struct table *table, size_t column, const char *unit) {
    const char *usual = table->units[column] = table->units[column] ?: unit;
    return unit == usual ||
           fail_in_row(table, column,
                       "\"%.40s\" is below numbers with %s: give all the same unit, or give "
                       "--header yes if the first is a name",
                       row_cell(&table->row, column), *usual ? usual : "no unit");
}

static bool read_cell(const struct table *table, size_t column, struct number *number) {
    const char *cell = row_cell(&table->row, column), *unit;
    if (cell_parse(cell, table->decimal, number, &unit))
        return !isnormal(number_real(*number)) || check_unit(table, column, unit);
    *number = (struct number){NUMBER_REAL, .real = NAN};
    if (cell_is_missing(cell) && table->options->missing_is_nan)
        return true;
    if (!table->row.count)
        return fail_in_row(table, column,
                           "the line is blank, and may be an empty cell: remove it, or read it as "
                           "NaN with --missing nan");
    if (cell_is_missing(cell))
        return fail_in_row(table, column,
                           "the value is missing (\"%.40s\"): fill it in, or use --missing nan",
                           cell);
    if (cell_is_number(cell))
        return fail_in_row(table, column,
                           "\"%.40s\" does not go with the decimal mark '%c': use one mark "
                           "throughout, and name it with --decimal",
                           cell, table->decimal);
    if (cell_is_list(cell))
        return fail_in_row(table, column,
                           "\"%.40s\" is a list: a column of those is read alone, as FILE[NAME]",
                           cell);
    if (table->options->columns && !*table->options->columns)
        return fail_in_row(table, column,
                           "\"%.40s\" is not a number: mend it. Text can be compared with a label "
                           "in quotes, or grouped by: bincount(group, ...) with --by COLUMN",
                           cell);
    return fail_in_row(table, column,
                       "\"%.40s\" is not a number: mend it, pick columns with FILE[NAME,...], or "
                       "give --header or --delimiter if those were misjudged%s",
                       cell, *cell == '#' ? ". A comment begins with \"# \"" : "");
}

static bool find_dtype(struct table *table, gpuops_dtype *dtype) {
    enum number_kind widest = NUMBER_TRUTH;
    for (table_rewind(table, table->row_count); widest != NUMBER_REAL && table_next_row(table);)
        for (size_t i = 0; i < table->column_count; i++) {
            struct number number;
            if (!read_cell(table, table->columns[i], &number))
                return false;
            widest = MAX(widest, number.kind);
        }
    *dtype = number_dtype(widest);
    return true;
}

bool table_convert_cell(const struct table *table, size_t column, gpuops_dtype dtype,
                        void *element) {
    struct number number;
    return read_cell(table, column, &number) &&
           (number_store(number, dtype, element) ||
            fail_in_row(table, column, "\"%.40s\" does not fit %s: mend it",
                        row_cell(&table->row, column), dtype_name(dtype)));
}

static bool convert(struct table *table, gpuops_dtype dtype, char *element) {
    bool is_f64_by_default = dtype == GPUOPS_F64 && !table->options->dtype;
    for (table_rewind(table, table->row_count); table_next_row(table);)
        for (size_t i = 0; i < table->column_count; i++, element += dtype_size(dtype)) {
            size_t column = table->columns[i];
            struct number number;
            if (!read_cell(table, column, &number))
                return false;
            if (is_f64_by_default && number_is_integer_beyond_f64(number))
                return fail_in_row(table, column,
                                   "%.40s would change as f64, which other cells need: pick the "
                                   "columns apart with FILE[NAME,...], or round it with the prefix "
                                   "f64:",
                                   row_cell(&table->row, column));
            if (!number_store(number, dtype, element))
                return fail_in_row(table, column,
                                   "\"%.40s\" does not fit %s: mend it, or use a dtype that holds "
                                   "it, as with the prefix f64:",
                                   row_cell(&table->row, column), dtype_name(dtype));
        }
    return true;
}

static bool find_type(struct table *table, struct array_type *type) {
    gpuops_dtype dtype = table->options->dtype;
    if (!dtype && !find_dtype(table, &dtype))
        return false;
    int64_t shape[] = {(int64_t)table->row_count, (int64_t)table->column_count};
    bool is_vector = shape[1] == 1 || (shape[0] == 1 && !table->layout.header.count);
    if (is_vector && !table->options->matrix)
        return array_type_init(type, dtype, 1, &(int64_t){shape[0] * shape[1]}, table->error);
    return array_type_init(type, dtype, 2, shape, table->error);
}

/* As JSON, Python, NumPy or PostgreSQL write it, so always with a decimal point. */
bool table_read_list(const struct table *table, size_t column, struct list *list) {
    static const char separators[] = "[](){}, \t\r\n";
    const char *text = row_cell(&table->row, column);
    size_t length = strlen(text);
    if (length < 2 || !strchr("[({", *text) || !strchr("])}", text[length - 1]))
        return fail_in_row(table, column, "\"%.40s\" is not a list in brackets, like [0.5,1.5]",
                           text);
    list->count = 0;
    for (const char *at = text; *(at += strspn(at, separators)); at += length, list->count++) {
        char item[80] = "";
        struct number number;
        length = strcspn(at, separators);
        memcpy(item, at, MIN(length, sizeof item - 1));
        if (length >= sizeof item || !number_parse(item, '.', &number))
            return fail_in_row(table, column, "\"%.40s\" in the list is not a number", item);
        list->widest = MAX(list->widest, number.kind);
        list->has_integer_beyond_f64 |= number_is_integer_beyond_f64(number);
        if (list->count < list->room &&
            !number_store(number, list->dtype,
                          list->elements + list->count * dtype_size(list->dtype)))
            return fail_in_row(table, column, "\"%.40s\" does not fit %s", item,
                               dtype_name(list->dtype));
    }
    return true;
}

static bool find_list_type(struct table *table, struct array_type *type) {
    size_t column = table->columns[0], width = 0;
    struct list list = {0};
    gpuops_dtype given = table->options->dtype;
    for (table_rewind(table, table->row_count); table_next_row(table); width = list.count) {
        if (!table_read_list(table, column, &list))
            return false;
        if (width && list.count != width)
            return fail_in_row(table, column, "the list has %zu numbers, and those above have %zu",
                               list.count, width);
        if (!given && list.widest == NUMBER_REAL && list.has_integer_beyond_f64)
            return fail_in_row(table, column,
                               "an integer would change as f64, which other numbers need: round it "
                               "with the prefix f64:");
    }
    return array_type_init(type, given ?: number_dtype(list.widest), 2,
                           (int64_t[]){(int64_t)table->row_count, (int64_t)width}, table->error);
}

static bool convert_lists(struct table *table, const struct array_type *type, char *elements) {
    struct list list = {type->dtype, elements, .room = (size_t)type->shape[1]};
    for (table_rewind(table, table->row_count); table_next_row(table);) {
        if (!table_read_list(table, table->columns[0], &list))
            return false;
        list.elements += list.room * dtype_size(type->dtype);
    }
    return true;
}

bool table_convert(struct table *table, struct array_type *type, void **elements) {
    table_rewind(table, 1);
    bool has_lists = table->column_count == 1 && table_next_row(table) &&
                     cell_is_list(row_cell(&table->row, table->columns[0]));
    if (!(has_lists ? find_list_type(table, type) : find_type(table, type)))
        return false;
    if (!(*elements = malloc(array_type_bytes(type))))
        return fail_no_memory(table->error);
    return has_lists ? convert_lists(table, type, *elements)
                     : convert(table, type->dtype, *elements);
}

bool table_measure(struct table *table) {
    return count_rows(table) && find_width(table);
}

bool table_check_last_label(struct table *table, size_t column) {
    sheet_next(&table->last_row, &table->row);
    return table->options->total_row != ANSWER_UNKNOWN || table->row_count < 2 ||
           !says_total(row_cell(&table->row, column)) || fail_total_row(table, column);
}

/* Where no cell is a number, nothing tells a comment from a row that begins with #. */
static bool measure_any_text(struct table *table) {
    table_rewind(table, 1);
    table->layout.data.has_text = table->options->columns && table->layout.model_count > 1 &&
                                  table_next_row(table) && !row_has(&table->row, cell_is_value);
    return table_measure(table);
}

bool table_open(struct table *table, const char *text, size_t size, const char *name) {
    const struct table_options *options = table->options;
    struct sheet sheet;
    size_t unused;
    if (!sheet_open(&sheet, text, size, options->delimiter, options->decimal, table->error))
        return false;
    sheet.keep_empty_rows = options->missing_is_nan;
    table->decimal = options->decimal;
    bool is_open = layout_find(&table->layout, sheet, options) && measure_any_text(table);
    if (!name || options->header == ANSWER_NO || (is_open && count_alike(table, name, &unused)))
        return is_open;

    struct error first_error = *table->error;
    size_t first_data_line = is_open && !table->layout.header.count ? table->layout.model_line : 0;
    CLEANUP(table_free)
    struct table named = {.options = options, .error = table->error, .decimal = options->decimal};
    *table->error = (struct error){0};
    /* A line of one cell may be a title, so it counts only above data that has no header. */
    bool has_name = layout_find_named(&named.layout, sheet, name) &&
                    (named.layout.model_count > 1 || named.layout.header.line < first_data_line);
    named.layout.data.keep_blank_lines = named.layout.model_count == 1;
    if (has_name && measure_any_text(&named)) {
        struct table first = *table;
        *table = named;
        named = first;
        return true;
    }
    if (!is_open)
        *table->error = first_error;
    return is_open && !has_name;
}

bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error) {
    CLEANUP(table_free) struct table table = {.options = options, .error = error};
    CLEANUP(free_pointer) char *picks = strdup(options->columns ? options->columns : "0");
    if (!picks)
        return fail_no_memory(error);
    struct pick pick = {.is_integer = true};
    for (char *rest = picks; rest && pick.is_integer;)
        pick = table_next_pick(&rest);
    CLEANUP(free_pointer) void *converted = NULL;
    if (!table_open(&table, text, size, pick.is_integer || !*pick.name ? NULL : pick.name) ||
        !pick_columns(&table) || !table_find_decimal(&table) || !table_check_no_total_row(&table) ||
        !table_convert(&table, type, &converted))
        return false;
    *elements = converted;
    converted = NULL;
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
