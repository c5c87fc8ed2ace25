/* Running a job that stores values under names. */
#pragma once

#include "client/lib/job.h"

struct store {
    /* Null on failure. It may be called twice, with the values in another place. */
    gpuops_job *(*make_job)(gpuops_connection *connection, const gpuops_value *values, size_t count,
                            const struct store *store);
    const void *options;
    const char *collection;
    int64_t *first_row; /* or null */
};

/* For at most MAX_ARGUMENTS values. */
bool store_run(gpuops_connection *connection, const gpuops_value *values, size_t count,
               const struct store *store);
