/* Changing named arrays. */
#include "client/lib/call.h"
#include "client/lib/operand.h"

static void deliver_first_row(gpuops_job *job) {
    if (job->status == GPUOPS_OK)
        *(int64_t *)job->outputs[0] = job->store.first_row;
}

static bool fill_store(gpuops_job *job, const gpuops_value *values, size_t count,
                       const gpuops_store_options *options) {
    job->send_names = true;
    job->store.mode = options->mode;
    job->store.take = options->take;
    job->store.if_generations = options->if_generations;
    job->store.has_rows = options->rows != NULL;
    for (size_t i = 0; i < count; i++)
        if (!job_add_argument(job, &values[i]))
            return false;
    return !options->rows || job_add_argument(job, options->rows);
}

static bool store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                  const gpuops_store_options *given, int64_t *first_row) {
    gpuops_store_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    if (count > MAX_ARGUMENTS)
        return fail(&connection->error, GPUOPS_LIMIT, "a store changes at most %d names, not %zu",
                    MAX_ARGUMENTS, count);
    gpuops_job *job = job_new(connection, JOB_STORE, NULL, NULL, count + 1);
    if (!job)
        return false;
    if (!fill_store(job, values, count, &options)) {
        job_destroy(job);
        return false;
    }
    if (first_row && options.mode == GPUOPS_APPEND) {
        job->deliver = deliver_first_row;
        job->outputs[0] = first_row;
    }
    return call_run(job);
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
