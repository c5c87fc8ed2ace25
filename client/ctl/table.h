/* A table of numbers in text, as an array. What the text leaves open is an error, not a guess. */
#pragma once

#include "proto/shape.h"

enum table_header {
    HEADER_UNKNOWN,
    HEADER_YES,
    HEADER_NO,
};

/* Zero is the default of each. */
struct table_options {
    char delimiter, decimal;
    enum table_header header;
    bool missing_is_nan;
    bool matrix;         /* even a single row or column has two axes */
    gpuops_dtype dtype;  /* 0: as the numbers need */
    const char *columns; /* names or indices, with commas between them */
};

/* *elements is the caller's to free. On success, error->message is a warning, or empty. */
bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error);
