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
    enum answer header, row_names, total_row;
    bool missing_is_nan;
    bool matrix;         /* even a single row or column has two axes */
    gpuops_dtype dtype;  /* 0: as the numbers need */
    const char *columns; /* names or indices, with commas between them */
};

/* *elements is the caller's to free. */
bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error);
