/* Runs the source of the examples of modules on the CPU, for the stand-in backend. */
#pragma once

#include "kernels/user_kernel.h"

enum {
    EXAMPLE_WEIGHTS = 5
};

/* False if the symbol is of no example's kernel. `constant` is the variable `weights`. */
bool example_run(const char *symbol, const struct kernel_launch *launch,
                 const float constant[EXAMPLE_WEIGHTS]);
