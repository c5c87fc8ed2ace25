/* Changing named arrays. */
#include "client/lib/job.h"

static bool run_store(gpuops_job *job, const gpuops_value *values, size_t count,
                      const gpuops_store_options *options, int64_t *first_row) {
    job->send_names = true;
    job->store.mode = options->mode;
    job->store.take = options->take;
    job->store.if_generations = options->if_generations;
    job->store.has_rows = options->rows != NULL;
    for (size_t i = 0; i < count; i++)
        if (!job_add_argument(job, &values[i]))
            return false;
    if ((options->rows && !job_add_argument(job, options->rows)) || !job_finish(job))
        return false;
    for (size_t i = 0; options->take && i < count; i++)
        if (values[i].kind == GPUOPS_ARRAY && values[i].as.array->place == GPUOPS_DEVICE)
            values[i].as.array->epoch = 0;
    if (first_row && options->mode == GPUOPS_APPEND)
        *first_row = job->store.first_row;
    return true;
}

static bool store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                  const gpuops_store_options *given, int64_t *first_row) {
    gpuops_store_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    if (count > MAX_ARGUMENTS)
        return fail(&connection->error, GPUOPS_LIMIT, "a store changes at most %d names, not %zu",
                    MAX_ARGUMENTS, count);
    gpuops_job *job = job_new(connection, JOB_STORE, count + 1);
    if (!job)
        return false;
    bool stored = run_store(job, values, count, &options, first_row);
    job_destroy(job);
    return stored;
}

gpuops_status gpuops_store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                           const gpuops_store_options *options, int64_t *first_row) {
    call_begin(connection);
    return call_end(connection, store(connection, values, count, options, first_row));
}

gpuops_status gpuops_share(gpuops_connection *connection, const char *name, const char *audience) {
    call_begin(connection);
    Gpuops__Share share = GPUOPS__SHARE__INIT;
    share.named = (char *)name;
    share.audience = (char *)audience;
    return call_end(connection,
                    connection_call(connection, REQUEST(SHARE, share, &share), -1, true));
}

gpuops_status gpuops_remove(gpuops_connection *connection, const char *name) {
    call_begin(connection);
    Gpuops__Remove message = GPUOPS__REMOVE__INIT;
    message.named = (char *)name;
    return call_end(connection,
                    connection_call(connection, REQUEST(REMOVE, remove, &message), -1, true));
}
