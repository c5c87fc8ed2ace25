/* A table's columns by name, each as an array of its own. */
#pragma once

#include "client/ctl/table.h"

/* The different texts of a column, in order. A label's place among them is its code. */
struct labels {
    char **items; /* one allocation, with the texts */
    size_t count;
};

struct named_column {
    const char *name;
    bool as_codes;
    /* `elements` and `labels.items` are the caller's to free, also on failure. */
    struct array_type type;
    void *elements;
    struct labels labels;
};

bool columns_parse(const char *text, size_t size, struct table_options options,
                   struct named_column *columns, size_t count, struct error *error);
