/* Converts the cells of the picked columns: numbers, or lists of them. */
#include "client/ctl/cell.h"
#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <math.h>
#include <stdio.h>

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
    if (table->is_records)
        return fail_in_row(table, column, "\"%.40s\" is not a number: mend it", cell);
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
