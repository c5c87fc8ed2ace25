/* What other handlers need of named arrays. */
#pragma once

#include "server/catalog/transaction.h"
#include "server/requests/request.h"

#include <jansson.h>

/* Begins the job's transaction, which ends with the request. */
bool named_begin(struct request *request, size_t writes, size_t reads);
/* Likewise for one name, which it locks. It has room for a collection's columns. */
enum job_state named_lock(struct job *job, const char *name, bool anyones, job_stage *then);
/* Adds the names among the values to those that it reads. */
void named_add_reads(struct request *request, Gpuops__Value *const *values, size_t count);
/* The `arrays` and `all-arrays` topics. Null if memory ran out. */
json_t *named_list(const struct client *client, bool all);
/* Whether user_name would answer at once. If not, see request_restart_or_fail. */
bool named_knows_user(struct request *request, uid_t uid);
/* store.c: a value's array, or a scalar as one of rank 0. */
bool store_bind_value(struct request *request, const Gpuops__Value *value, struct array *array);
/* Releases the device arrays among the values, which a change has taken. */
void store_release_arrays(struct request *request, Gpuops__Value *const *values, size_t count);
