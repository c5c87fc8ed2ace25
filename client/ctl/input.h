/* An INPUT of the command line, as a value for libgpuops. */
#pragma once

#include "client/ctl/arguments.h"

/* The result is a weak scalar, GPUOPS_MEMORY, GPUOPS_NAMED, or a device array of its own. */
gpuops_value input_value(const char *spec);
/* Never a weak scalar. Text with no prefix takes `text_dtype`, unless that is 0. */
gpuops_value input_array(const char *spec, gpuops_dtype text_dtype);
/* One value for each NAME=INPUT, with room for one more. */
gpuops_value *input_variables(struct words words);
/* Ends the word at its '=', and gives what follows. */
char *input_split_variable(char *word);
/* A NAME operand may be written as it is in an INPUT, with its @. */
const char *input_name(const char *word);
/* 0 if there is no such name, which the request that uses it will report. */
gpuops_dtype input_named_dtype(const char *name);

gpuops_file input_file(const char *path);
