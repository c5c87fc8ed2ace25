/* A table with a header, as the columns of a collection's records. */
#pragma once

#include "client/ctl/table.h"

/* Sets elements[i], which is the caller's to free also on failure, to *count values of columns[i].
 * Columns of the table that are not asked for are passed over. */
bool records_parse(const char *text, size_t size, const struct table_options *options,
                   const gpuops_column *columns, size_t column_count, void **elements,
                   int64_t *count, struct error *error);

/* The numbers, or the bytes of text, in one record's value. */
size_t column_element_count(const gpuops_column *column);
