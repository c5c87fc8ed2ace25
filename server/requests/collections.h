/* What the handlers share of collections. The functions that fail have set the job's error. */
#pragma once

#include "server/catalog/records.h"
#include "server/requests/named.h"

/* As messages show a column's type: "S36", "f16 of shape (384,)". */
struct column_text {
    char text[sizeof(struct shape_text) + 16];
};
struct column_text describe_column(const struct array_type *type, bool is_text);

/* Begins the job's transaction, and locks the collection and the names among the columns' values.
 */
enum job_state lock_for_columns(struct job *job, const char *name, Gpuops__Value *const *values,
                                size_t count, job_stage *then);

/* The name's collection, if the client may start to read it now. */
const struct collection *request_collection(struct request *request, const char *name);
/* Binds a column as it is stored, dead rows included. */
bool request_column(struct request *request, const struct collection *collection, size_t column,
                    struct array *array);
