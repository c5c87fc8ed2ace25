/* What other verbs use of collections. */
#pragma once

#include "client/ctl/arguments.h"

bool is_collection(const char *name);
/* With columns that outlast the next call. */
gpuops_collection_info describe_collection(const char *name);
/* That of --column, or else the only one of vectors. */
const gpuops_column *searched_column(const char *name, const gpuops_collection_info *info);
/* So many records' values of a column. */
gpuops_value column_value(const gpuops_column *column, void *elements, int64_t count);

/* These print records, as CSV with a header or as JSON. */
void get_records(const char *name, struct words words);
void search_records(const char *name, const gpuops_value *queries, uint32_t k,
                    const gpuops_search_options *options);
