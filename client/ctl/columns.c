/* Converts named columns one at a time: numbers to the dtype that each needs, and text to codes. */
#include "client/ctl/columns.h"

#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <jansson.h>
#include <string.h>

/* So that "Q2" comes before "Q10". */
static int compare_labels(const void *a, const void *b) {
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

/* `codes` has the labels as its keys, and gets their codes as its values. */
static bool sort_labels(json_t *codes, struct labels *labels) {
    size_t count = json_object_size(codes), bytes = count * sizeof(char *);
    const char *label;
    json_t *code;
    json_object_foreach (codes, label, code) {
        bytes += strlen(label) + 1;
    }
    if (!(labels->items = malloc(bytes)))
        return false;
    char *next = (char *)(labels->items + count);
    json_object_foreach (codes, label, code) {
        labels->items[labels->count++] = next;
        next = stpcpy(next, label) + 1;
    }
    qsort(labels->items, count, sizeof(char *), compare_labels);
    for (size_t i = 0; i < count; i++)
        json_integer_set(json_object_get(codes, labels->items[i]), (json_int_t)i);
    return true;
}

static bool convert_codes(struct table *table, size_t cell, struct named_column *column) {
    json_auto_t *codes = json_object();
    int64_t *elements = column->elements = calloc(table->row_count, sizeof *elements);
    if (!codes || !elements)
        return fail_no_memory(table->error);
    for (table_rewind(table, table->row_count); table_next_row(table);) {
        const char *label = row_cell(&table->row, cell);
        if (!json_object_get(codes, label) && json_object_set_new(codes, label, json_integer(0)))
            return fail_in_row(table, cell, "the text is not UTF-8: save the file as UTF-8 CSV");
    }
    if (!sort_labels(codes, &column->labels))
        return fail_no_memory(table->error);
    for (table_rewind(table, table->row_count); table_next_row(table);)
        *elements++ = json_integer_value(json_object_get(codes, row_cell(&table->row, cell)));
    return array_type_init(&column->type, GPUOPS_I64, 1, &(int64_t){(int64_t)table->row_count},
                           table->error);
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
bool columns_parse(const char *text, size_t size, struct table_options options,
                   struct named_column *columns, size_t count, struct error *error) {
    options.columns = "";
    options.matrix = false;
    CLEANUP(table_free) struct table table = {.options = &options, .error = error};
    if (!table_open(&table, text, size, columns[0].name))
        return false;
    CLEANUP(free_pointer) size_t *cells = calloc(count, sizeof *cells);
    if (!cells || !(table.columns = calloc(count, sizeof *table.columns)))
        return fail_no_memory(error);
    for (size_t i = 0; i < count; i++) {
        if (!table_find_column(&table, columns[i].name, &cells[i]))
            return false;
        if (!columns[i].as_codes)
            table.columns[table.column_count++] = cells[i];
    }
    if (!table_find_decimal(&table) || !table_check_no_total_row(&table))
        return false;
    table.column_count = 1;
    for (size_t i = 0; i < count; i++) {
        table.columns[0] = cells[i];
        if (columns[i].as_codes ? !convert_codes(&table, cells[i], &columns[i])
                                : !table_convert(&table, &columns[i].type, &columns[i].elements))
            return false;
    }
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
