/* Changing named arrays, and searching. */
#include "client/lib/job.h"

#include <stdio.h>

/* The variables of a search, named so as to leave the filter its own. */
#define ROWS "search_rows"
#define QUERIES "search_queries"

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

static gpuops_program *search_program(gpuops_connection *connection, uint32_t k,
                                      const gpuops_search_options *options) {
    static const char *const metrics[] = {
        [GPUOPS_DOT] = "dot", [GPUOPS_COSINE] = "cosine", [GPUOPS_L2] = "l2"};
    if ((size_t)options->metric >= COUNT_OF(metrics)) {
        error_format(&connection->error, GPUOPS_INVALID, "unknown metric number %d",
                     (int)options->metric);
        return NULL;
    }
    const char *where = options->where;
    /* Alone first, so that a mistake is reported with its own column. */
    if (where && !program_for_text(connection, where))
        return NULL;
    char *text;
    if (asprintf(&text, "search(" ROWS ", " QUERIES ", %u, metric=\"%s\"%s%s%s)", k,
                 metrics[options->metric], where ? ", where=(" : "", where ? where : "",
                 where ? ")" : "") < 0) {
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    gpuops_program *program = program_for_text(connection, text);
    free(text);
    return program;
}

static bool search(gpuops_connection *connection, const gpuops_value *rows,
                   const gpuops_value *queries, uint32_t k, gpuops_value results[2],
                   const gpuops_search_options *given) {
    gpuops_search_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    if (options.where_arg_count > MAX_ARGUMENTS - 2)
        return fail(&connection->error, GPUOPS_LIMIT, "a filter has at most %d arguments, not %zu",
                    MAX_ARGUMENTS - 2, options.where_arg_count);
    gpuops_value args[MAX_ARGUMENTS];
    args[0] = *rows;
    args[0].name = ROWS;
    args[1] = *queries;
    args[1].name = QUERIES;
    for (size_t i = 0; i < options.where_arg_count; i++)
        args[2 + i] = options.where_args[i];
    return job_run_program(search_program(connection, k, &options), args,
                           2 + options.where_arg_count, results, 2, options.job);
}

gpuops_status gpuops_search(gpuops_connection *connection, const gpuops_value *rows,
                            const gpuops_value *queries, uint32_t k, gpuops_value results[2],
                            const gpuops_search_options *options) {
    call_begin(connection);
    return call_end(connection, search(connection, rows, queries, k, results, options));
}
