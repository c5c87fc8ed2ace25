/* The passes over a table's rows. */
#pragma once

#include "client/ctl/layout.h"
#include "client/ctl/number.h"

struct table {
    const struct table_options *options;
    struct error *error;
    struct layout layout;
    size_t row_count;
    struct sheet last_row; /* the position from which it is read */
    size_t margin, width;  /* the columns between these hold something */
    bool *is_used;         /* for each column, whether it has a name or a value */
    const char **units;    /* for each column, that of its first number, or null */
    bool has_marks;        /* a point or a comma is in some cell */
    bool is_records;       /* a collection picks the columns, not the user */
    size_t *columns, column_count;
    char decimal;
    /* The pass in progress. */
    struct sheet position;
    struct row row;
    size_t rows_left;
};

#define fail_in_row(table, ...) fail_at((table)->error, (table)->row.line, __VA_ARGS__)

void table_free(struct table *table);
/* Finds the layout and measures the table. Unless it is null, `name` is wanted in the header, which
 * settles where that is. */
bool table_open(struct table *table, const char *text, size_t size, const char *name);
bool table_find_column(const struct table *table, const char *name, size_t *found);
/* With the layout: counts the rows, and checks that they are equally wide. */
bool table_measure(struct table *table);
/* From the picked columns. */
bool table_find_decimal(struct table *table);
/* Refuses a row that may be a total, judging mainly by the picked columns. */
bool table_check_no_total_row(struct table *table);
/* The picked columns as an array. *elements is the caller's to free, also on failure. */
bool table_convert(struct table *table, struct array_type *type, void **elements);
/* Refuses a last row whose cell in that column says that it is a total. */
bool table_check_last_label(struct table *table, size_t column);

/* A pass reads so many rows, each into table->row. */
void table_rewind(struct table *table, size_t count);
bool table_next_row(struct table *table);
bool table_convert_cell(const struct table *table, size_t column, gpuops_dtype dtype,
                        void *element);

/* A cell that holds numbers in brackets. Up to `room` of them are stored. */
struct list {
    gpuops_dtype dtype;
    char *elements;
    size_t room, count;
    enum number_kind widest;
    bool has_integer_beyond_f64;
};

bool table_read_list(const struct table *table, size_t column, struct list *list);
