/* A launch's arguments, checked and laid out. */
#pragma once

#include "kernels/user_kernel.h"
#include "server/memory/array.h"

/* Memory that a launch uses: either its address is a parameter, or it is copied to or from a
 * variable. */
struct binding {
    struct buffer *buffer;
    uint64_t offset, size;
    const char *name; /* of a named array */
    uint32_t target;  /* a variable's number, or where in the parameters the address goes */
    bool is_setting;
    bool is_read; /* a setting that goes from the variable to the memory */
};

struct arguments {
    struct geometry geometry;
    uint8_t *parameters;
    struct binding *bindings;
    uint32_t binding_count;
    bool settings_only; /* the launch is of a whole module, so no kernel runs */
};
