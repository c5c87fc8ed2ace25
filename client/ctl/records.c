/* Finds a collection's columns in a table by their names, and converts their cells. A vector is one
 * cell in brackets, or a column for each element. */
#include "client/ctl/records.h"

#include "client/ctl/cell.h"
#include "client/ctl/table_rows.h"
#include "proto/limits.h"
#include "proto/util.h"

#include <jansson.h>
#include <math.h>

/* Where a column is: `count` of table->columns from `first` on, or else the one `cell`. */
struct source {
    size_t cell, first, count;
};

size_t column_element_count(const gpuops_column *column) {
    size_t count = 1;
    for (uint32_t axis = 0; axis < column->rank; axis++)
        count *= (size_t)column->shape[axis];
    return count;
}

/* The number in "v3", "v_3", "v.3" or "v[3]", for the name "v"; otherwise -1. */
static long element_number(const char *title, const char *name, bool any_case) {
    if ((any_case ? strncasecmp : strncmp)(title, name, strlen(name)) != 0)
        return -1;
    const char *rest = title + strlen(name), *digits = rest + (*rest && strchr("_.[", *rest));
    size_t length = strspn(digits, "0123456789");
    return length && length < 10 && !strcmp(digits + length, *rest == '[' ? "]" : "")
               ? strtol(digits, NULL, 10)
               : -1;
}

static size_t count_titled(const struct row *header, const char *name,
                           int (*compare)(const char *, const char *), size_t *found) {
    size_t matches = 0;
    for (size_t cell = 0; cell < header->count; cell++)
        if (!compare(row_cell(header, cell), name)) {
            *found = cell;
            matches++;
        }
    return matches;
}

/* A title may be in another case, unless that could make it another column's. */
static bool may_ignore_case(const gpuops_column *columns, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (!strcasecmp(columns[i].name, columns[j].name))
                return false;
    return true;
}

static bool find_elements(struct table *table, const gpuops_column *column, bool any_case,
                          struct source *source) {
    const struct row *header = &table->layout.header;
    for (size_t cell = 0; cell < header->count; cell++)
        any_case = any_case && element_number(row_cell(header, cell), column->name, false) < 0;
    size_t wanted = column_element_count(column), *cells = table->columns + source->first;
    long lowest = LONG_MAX;
    for (size_t cell = 0; cell < header->count; cell++) {
        long number = element_number(row_cell(header, cell), column->name, any_case);
        source->count += number >= 0;
        lowest = number >= 0 ? MIN(lowest, number) : lowest;
    }
    if (source->count != wanted || lowest > 1 || source->first + wanted > header->count)
        return fail_at(table->error, header->line, 0,
                       "the header needs a column \"%s\", or the %zu columns %s_0 to %s_%zu, and "
                       "has %zu of that form",
                       column->name, wanted, column->name, column->name, wanted - 1, source->count);
    memset(cells, 0xff, wanted * sizeof *cells);
    for (size_t cell = 0; cell < header->count; cell++) {
        long place = element_number(row_cell(header, cell), column->name, any_case) - lowest;
        if (place + lowest < 0)
            continue;
        if ((size_t)place >= wanted || cells[place] != SIZE_MAX)
            return fail_at(table->error, header->line, cell,
                           "the columns of \"%s\" must be numbered in turn, from 0 or 1",
                           column->name);
        cells[place] = cell;
    }
    return true;
}

static bool find_source(struct table *table, const gpuops_column *column, bool any_case,
                        struct source *source) {
    const struct row *header = &table->layout.header;
    *source = (struct source){.first = table->column_count};
    size_t matches = count_titled(header, column->name, strcmp, &source->cell);
    if (!matches && any_case)
        matches = count_titled(header, column->name, strcasecmp, &source->cell);
    if (matches > 1)
        return fail_at(table->error, header->line, source->cell,
                       "several columns are called \"%s\": rename the others", column->name);
    if (!matches && (column->is_text || !column->rank))
        return fail_at(table->error, header->line, 0, "the header has no column \"%s\"",
                       column->name);
    if (!matches && !find_elements(table, column, any_case, source))
        return false;
    if (!column->rank)
        table->columns[source->first + source->count++] = source->cell;
    table->column_count += source->count;
    return true;
}

static bool convert_text(const struct table *table, const gpuops_column *column, bool is_key,
                         size_t cell, char *element) {
    const char *text = row_cell(&table->row, cell);
    bool may_be_escaped = *text == '\'' && cell_needs_escape(text);
    if (may_be_escaped && table->options->escaped == ANSWER_UNKNOWN)
        return fail_in_row(table, cell,
                           "the ' of \"%.40s\" may only mark it as text, as get and search do: "
                           "remove it with --escaped yes, or keep it with --escaped no",
                           text);
    text += may_be_escaped && table->options->escaped == ANSWER_YES;
    size_t length = strlen(text);
    json_auto_t *checked = json_string(text);
    if (!checked)
        return fail_in_row(table, cell, "the text is not UTF-8: save the file as UTF-8 CSV");
    if (length > column_element_count(column))
        return fail_in_row(table, cell, "the text has %zu bytes, and \"%s\" holds %zu", length,
                           column->name, column_element_count(column));
    stpncpy(element, text, column_element_count(column));
    return length || !is_key || fail_in_row(table, cell, "the key is empty: fill it in");
}

static bool convert_list(const struct table *table, const gpuops_column *column, size_t cell,
                         char *element) {
    struct list list = {column->dtype, element, .room = column_element_count(column)};
    return table_read_list(table, cell, &list) &&
           (list.count == list.room ||
            fail_in_row(table, cell, "the list has %zu numbers, and \"%s\" holds %zu", list.count,
                        column->name, list.room));
}

/* A spreadsheet saves 12 digits or more as 1.23457E+11, which makes many keys one. */
static bool check_whole_key(const struct table *table, size_t cell) {
    const char *text = row_cell(&table->row, cell), *unit;
    struct number number;
    return !strpbrk(text, "eE") || !cell_parse(text, table->decimal, &number, &unit) ||
           fabs(number_real(number)) < 1e11 ||
           fail_in_row(table, cell,
                       "the key \"%.40s\" may have lost digits: save the column with all of them",
                       text);
}

static bool convert_value(const struct table *table, const gpuops_column *column, bool is_key,
                          const struct source *source, char *element) {
    if (column->is_text)
        return convert_text(table, column, is_key, source->cell, element);
    if (is_key && !check_whole_key(table, source->cell))
        return false;
    if (!source->count)
        return convert_list(table, column, source->cell, element);
    for (size_t i = 0; i < source->count; i++, element += dtype_size(column->dtype))
        if (!table_convert_cell(table, table->columns[source->first + i], column->dtype, element))
            return false;
    return true;
}

static size_t value_bytes(const gpuops_column *column) {
    return column_element_count(column) * dtype_size(column->dtype);
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
bool records_parse(const char *text, size_t size, const struct table_options *options,
                   const gpuops_column *columns, size_t column_count, void **elements,
                   int64_t *count, struct error *error) {
    CLEANUP(table_free)
    struct table table = {
        .options = options, .error = error, .is_records = true, .decimal = options->decimal};
    struct sheet sheet;
    struct source sources[MAX_COLUMNS] = {0};
    if (!sheet_open(&sheet, text, size, options->delimiter, options->decimal, error))
        return false;
    bool any_case = may_ignore_case(columns, column_count);
    if (!layout_find_named(&table.layout, sheet, columns[0].name, any_case))
        return fail(error, GPUOPS_INVALID,
                    "it has no header with the key column \"%s\": add one, or give --delimiter",
                    columns[0].name);
    table.layout.data.has_text = true;
    if (!(table.columns = calloc(table.layout.header.count + column_count, sizeof(size_t))))
        return fail_no_memory(error);
    for (size_t i = 0; i < column_count; i++)
        if (!find_source(&table, &columns[i], any_case, &sources[i]))
            return false;
    if (!table_measure(&table) || !table_find_decimal(&table) ||
        !table_check_last_label(&table, sources[0].cell))
        return false;
    for (size_t i = 0; i < column_count; i++)
        if (!(elements[i] = calloc(table.row_count, value_bytes(&columns[i]))))
            return fail_no_memory(error);
    table_rewind(&table, table.row_count);
    for (*count = 0; table_next_row(&table); ++*count)
        for (size_t i = 0; i < column_count; i++)
            if (!convert_value(&table, &columns[i], !i, &sources[i],
                               (char *)elements[i] + (size_t)*count * value_bytes(&columns[i])))
                return false;
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
