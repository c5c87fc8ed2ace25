/* A table of numbers in text, as an array. What the text leaves open is an error, not a guess. */
#pragma once

#include "proto/shape.h"

enum answer {
    ANSWER_UNKNOWN,
    ANSWER_YES,
    ANSWER_NO,
};

/* Zero is the default of each. */
struct table_options {
    char delimiter, decimal;
    enum answer header, row_names, total_row, merge_labels, escaped;
    bool missing_is_nan;
    bool matrix;        /* even a single row or column has two axes */
    gpuops_dtype dtype; /* 0: as the numbers need */
    /* Names or indices, with commas between them. Empty where an expression names the columns. */
    const char *columns;
};

/* *elements is the caller's to free. */
bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error);

/* One of a list of columns. A name that has a comma stands in quotes. */
struct pick {
    const char *name;
    bool is_integer; /* and not in quotes, so it may be an index */
    long long index;
};

/* Cuts the first of the picks from *rest, which is null after the last. */
struct pick table_next_pick(char **rest);
