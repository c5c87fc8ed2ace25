/* The NAME=INPUT words of an expression, which may read a file's columns as NAME["key"]. */
#pragma once

#include "client/ctl/arguments.h"
#include "client/ctl/columns.h"

struct bound {
    const char *expression; /* the one given, unless it reads columns */
    gpuops_value *values;   /* with room for one more */
    size_t count;
    const struct labels *groups; /* those of --by, or null */
};

/* `expression` may be null if there are no words. */
struct bound variables_bind(const char *expression, struct words words);
