/* The passes over a table's rows, for table.c and records.c. */
#pragma once

#include "client/ctl/layout.h"

struct table {
    const struct table_options *options;
    struct error *error;
    struct layout layout;
    size_t row_count;
    struct sheet last_row; /* the position from which it is read */
    size_t margin, width;  /* the columns between these hold something */
    bool *is_used;         /* for each column, whether it has a name or a value */
    bool has_marks;        /* a point or a comma is in some cell */
    size_t *columns, column_count;
    char decimal;
    /* The pass in progress. */
    struct sheet position;
    struct row row;
    size_t rows_left;
};

#define fail_in_row(table, ...) fail_at((table)->error, (table)->row.line, __VA_ARGS__)

void table_free(struct table *table);
/* With the layout: counts the rows, and checks that they are equally wide. */
bool table_measure(struct table *table);
/* From the picked columns. */
bool table_find_decimal(struct table *table);
/* Refuses a last row whose cell in that column says that it is a total. */
bool table_check_last_label(struct table *table, size_t column);

/* A pass reads so many rows, each into table->row. */
void table_rewind(struct table *table, size_t count);
bool table_next_row(struct table *table);
bool table_convert_cell(const struct table *table, size_t column, gpuops_dtype dtype,
                        void *element);
