/* Delimited text as rows of cells, before any of them means anything. */
#pragma once

#include "proto/error.h"

struct row {
    size_t line;
    size_t first_cell;
    size_t count;
    size_t filled;    /* the count without the empty cells at the end */
    bool after_blank; /* an empty row comes before it */
};

struct sheet {
    char delimiter; /* a space stands for any run of blanks */
    struct row *rows;
    size_t row_count;
    size_t last_gap; /* the last blank line that has a row below it, or 0 */
    size_t *cell_starts;
    char *cell_text;
};

struct sheet_options {
    char delimiter; /* 0: find it */
    char decimal;   /* a comma rules that delimiter out */
    bool keep_empty_rows;
};

/* Leaves out comments and blank lines. Free the sheet whether or not this succeeds. */
bool sheet_parse(struct sheet *sheet, const char *text, size_t size, struct sheet_options options,
                 struct error *error);
void sheet_free(struct sheet *sheet);

/* Empty past the end of the row. */
static inline const char *sheet_cell(const struct sheet *sheet, const struct row *row,
                                     size_t column) {
    return column < row->count ? sheet->cell_text + sheet->cell_starts[row->first_cell + column]
                               : "";
}

/* With either decimal mark. */
bool cell_is_number(const char *cell);
/* Empty, or a way to say so: NA, null, #DIV/0! */
bool cell_is_missing(const char *cell);
