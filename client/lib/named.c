/* Changing named arrays. */
#include "client/lib/call.h"
#include "client/lib/operand.h"
#include "client/lib/store.h"

static bool fill_store(gpuops_job *job, const gpuops_value *values, size_t count,
                       const gpuops_store_options *options) {
    job->send_names = true;
    job->store.mode = options->mode;
    job->store.take = options->take;
    job->store.if_generations = options->if_generations;
    job->store.kinds = options->kinds;
    job->store.temporary = options->temporary;
    job->store.has_rows = options->rows != NULL;
    for (size_t i = 0; i < count; i++)
        if (!job_add_argument(job, &values[i]))
            return false;
    return !options->rows || job_add_argument(job, options->rows);
}

static gpuops_job *make_store(gpuops_connection *connection, const gpuops_value *values,
                              size_t count, const struct store *store) {
    gpuops_job *job = job_new(connection, JOB_STORE, NULL, NULL, count + 1);
    if (job && !fill_store(job, values, count, store->options)) {
        job_destroy(job);
        return NULL;
    }
    return job;
}

static bool store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                  const gpuops_store_options *given, int64_t *first_row) {
    gpuops_store_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    if (count > MAX_ARGUMENTS)
        return fail(&connection->error, GPUOPS_LIMIT, "a store changes at most %d names, not %zu",
                    MAX_ARGUMENTS, count);
    struct store wanted = {.make_job = make_store, .options = &options};
    wanted.first_row = options.mode == GPUOPS_APPEND ? first_row : NULL;
    return store_run(connection, values, count, &wanted);
}

gpuops_status gpuops_store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                           const gpuops_store_options *options, int64_t *first_row) {
    call_begin(connection);
    return call_end(connection, store(connection, values, count, options, first_row));
}

static bool change(gpuops_connection *connection, Gpuops__Request *request) {
    gpuops_job *job = call_request(connection, request, NULL);
    if (job)
        job->request.changes = true;
    return call_run(job);
}

gpuops_status gpuops_share(gpuops_connection *connection, const char *name, const char *audience) {
    call_begin(connection);
    Gpuops__Share share = GPUOPS__SHARE__INIT;
    share.named = (char *)name;
    share.audience = (char *)audience;
    return call_end(connection, change(connection, REQUEST(SHARE, share, &share)));
}

gpuops_status gpuops_remove(gpuops_connection *connection, const char *name) {
    call_begin(connection);
    Gpuops__Remove message = GPUOPS__REMOVE__INIT;
    message.named = (char *)name;
    return call_end(connection, change(connection, REQUEST(REMOVE, remove, &message)));
}

gpuops_status gpuops_sync(gpuops_connection *connection) {
    call_begin(connection);
    Gpuops__Sync sync = GPUOPS__SYNC__INIT;
    return call_end(connection, change(connection, REQUEST(SYNC, sync, &sync)));
}
