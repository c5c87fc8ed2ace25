/* An INPUT of the command line, as a value for libgpuops. */
#pragma once

#include "client/ctl/arguments.h"
#include "client/ctl/table.h"

struct bundle_file;

/* The result is a weak scalar, GPUOPS_MEMORY, GPUOPS_NAMED, or a device array of its own. */
gpuops_value input_value(const char *spec);
/* Never a weak scalar. Text with no prefix takes `text_dtype`, unless that is 0. */
gpuops_value input_array(const char *spec, gpuops_dtype text_dtype);
/* Whether it names the whole of a bundle's file. */
bool input_is_bundle(const char *spec);
/* The array with this index, as `dtype` unless that is 0. */
gpuops_value input_member(struct bundle_file *file, size_t index, const char *path,
                          gpuops_dtype dtype);
/* Ends the word at its '=', and gives what follows. */
char *input_split_variable(char *word);
/* A NAME operand may be written as it is in an INPUT, with its @. */
const char *input_name(const char *word);
/* 0 if there is no such name, which the request that uses it will report. */
gpuops_dtype input_named_dtype(const char *name);
/* A job guards the names that it reads and writes, but not those that reach it as a copy or whose
 * new value is stored after it. These note such a name's generation, and give it, or 0. */
void input_note_read(const char *name);
uint64_t input_generation_read(const char *name);
/* As it is now; 0 if there is no such name. */
uint64_t input_generation(const char *name);

gpuops_file input_file(const char *path);
/* Likewise, but refuses what is not text. */
gpuops_file input_text(const char *path);
/* Reads these columns of a table into `elements`, which start null, and gives the count of rows. */
int64_t input_records(const char *path, const gpuops_column *columns, size_t column_count,
                      void **elements);
/* What the options say of a table. */
struct table_options input_table_options(void);
/* 0 if the option is not given. */
char input_delimiter(enum option option);
/* Passes the INPUT's prefix, and gives its dtype, or 0. */
gpuops_dtype input_take_dtype(const char **spec);
gpuops_value memory_value(const struct array_type *type, void *elements);
