/* Where results go: a .npy, .csv or .tsv file, @name, or "-" for standard output. */
#pragma once

#include "client/ctl/arguments.h"
#include "client/ctl/columns.h"

/* A result for a job to fill, once the target has been checked. Its name is the target. */
gpuops_value output_result(const char *target);
/* Likewise for each -o, or for standard output if there is none. */
gpuops_value *output_results(size_t count);
/* Call once the inputs are read. A result for a name that was read as a copy is then stored only if
 * that name has not changed since. */
void output_guard_names(gpuops_value *results, size_t count);
/* Takes each result's array to its target. */
void output_deliver(const gpuops_value *results, size_t count);
/* Likewise, for results with a row for each of the labels, unless those are null. */
void output_deliver_groups(const gpuops_value *results, size_t count, const struct labels *groups);
