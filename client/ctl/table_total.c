/* Refuses a row that may be the total of others. */
#include "client/ctl/cell.h"
#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <ctype.h>
#include <math.h>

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

static void add_row(const struct table *table, double *sums) {
    for (size_t column = table->margin; column < table->width; column++) {
        double value = addend(table, column);
        sums[column] += isnan(value) ? 0 : value;
    }
}

/* Beside its sums, a total row may have means or an index. */
static bool row_has_sums(const struct table *table, const double *sums) {
    struct tally picked = {0}, all = {0};
    for (size_t i = 0; i < table->column_count; i++)
        tally_column(&picked, addend(table, table->columns[i]), sums[table->columns[i]]);
    for (size_t column = table->margin; column < table->width; column++)
        tally_column(&all, addend(table, column), sums[column]);
    return (picked.totals && picked.totals >= picked.others) || all.totals > all.others;
}

/* Leaves the last row in table->row. */
static bool last_row_has_sums(struct table *table, double *sums) {
    for (table_rewind(table, table->row_count); table_next_row(table) && table->rows_left;)
        add_row(table, sums);
    return row_has_sums(table, sums);
}

static bool fail_total_row(const struct table *table, size_t label) {
    return fail_in_row(table, label,
                       "the row \"%.40s\" may be the total of those above it: leave it out with "
                       "--total-row yes, or keep it with --total-row no",
                       row_cell(&table->row, label));
}

/* Spares most tables a pass. */
static bool mentions_total(const struct sheet *sheet) {
    for (const char *at = sheet->at; sheet->end - at >= 3; at++)
        if ((*at | ' ') >= 's' && (!strncasecmp(at, "tot", 3) || !strncasecmp(at, "sum", 3)))
            return true;
    return false;
}

/* Reads the row at `position` again. */
static bool check_subtotal(struct table *table, struct sheet position, const double *sums) {
    if (!position.at || !sheet_next(&position, &table->row) || !row_has_sums(table, sums))
        return true;
    size_t label = row_find(&table->row, says_total);
    return fail_in_row(table, label,
                       "the row \"%.40s\" may be the total of others: remove such rows, or keep "
                       "them all with --total-row no",
                       row_cell(&table->row, label));
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
/* Rows that say "total" divide the table, and each may sum the part above it or the part below. */
static bool check_subtotals(struct table *table) {
    if (table->options->total_row == ANSWER_NO || !mentions_total(&table->layout.data))
        return true;
    CLEANUP(free_pointer) double *sums = calloc(table->width, sizeof *sums);
    if (!sums)
        return fail_no_memory(table->error);
    table_rewind(table, table->row_count);
    struct sheet above = {0};
    for (struct sheet here = table->position; table_next_row(table); here = table->position) {
        if (!row_has(&table->row, says_total)) {
            add_row(table, sums);
            continue;
        }
        if (!check_subtotal(table, above, sums) || !check_subtotal(table, here, sums))
            return false;
        memset(sums, 0, table->width * sizeof *sums);
        above = here;
    }
    return check_subtotal(table, above, sums);
}

static bool check_last_row(struct table *table) {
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
// NOLINTEND(clang-analyzer-unix.Malloc)

bool table_check_no_total_row(struct table *table) {
    return check_last_row(table) && check_subtotals(table);
}

bool table_check_last_label(struct table *table, size_t column) {
    sheet_next(&table->last_row, &table->row);
    return table->options->total_row != ANSWER_UNKNOWN || table->row_count < 2 ||
           !says_total(row_cell(&table->row, column)) || fail_total_row(table, column);
}
