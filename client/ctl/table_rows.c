/* Counts and measures a table's rows, and reads them in passes. */
#include "client/ctl/table_rows.h"

#include "client/ctl/cell.h"
#include "proto/util.h"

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

bool table_measure(struct table *table) {
    return count_rows(table) && find_width(table);
}
