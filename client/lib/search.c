/* A search, as the expression that calls the language's `search` after the caller's filter. */
#include "client/lib/call.h"

#include <stdio.h>
#include <string.h>

/* The variables of a search, named so as to leave the filter its own. */
#define ROWS "search_rows"
#define QUERIES "search_queries"

static bool reads(const gpuops_program *program, const char *name) {
    for (size_t i = 0; i < program->description->n_variables; i++)
        if (!strcmp(program->description->variables[i], name))
            return true;
    return false;
}

/* A variable that the filter does not read was meant to narrow the search, and would not. */
static bool check_variables(const gpuops_job *job, struct error *error) {
    for (size_t i = 0; job->send_names && i < job->arg_count; i++) {
        const char *name = job->operands[i].value.name ? job->operands[i].value.name : "";
        if (!reads(job->program, name))
            return fail(error, GPUOPS_INVALID,
                        "where does not read '%s'%s, so it would filter nothing", name,
                        job->filter_lines ? "" : ": there is no where");
    }
    return true;
}

/* Alone, an unfinished filter gets a better message than when it runs into the line after it. */
static bool check_filter(gpuops_connection *connection, const char *where) {
    if (connection->deferred)
        return true;
    gpuops_program *filter = program_for_text(connection, where);
    return filter &&
           (filter->description || call_run(job_new(connection, JOB_SET_UP, filter, NULL, 0)));
}

/* The library's own text is the last line. A position there would mean nothing to the caller. */
static void drop_own_position(gpuops_job *job) {
    if (!job->message)
        return;
    char position[32] = "column ";
    if (job->filter_lines)
        snprintf(position, sizeof position, "line %u, column ", job->filter_lines + 1);
    const char *cause = strstr(job->message, ": ");
    if (cause && !strncmp(job->message, position, strlen(position)))
        memmove(job->message, cause + 2, strlen(cause + 2) + 1);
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
    if (options->where && !check_filter(connection, options->where))
        return NULL;
    /* The filter comes first, so that a mistake in it has its own line and column. */
    const char *where = options->where;
    char *text;
    if (asprintf(&text, "%s%ssearch(" ROWS ", " QUERIES ", %u, metric=\"%s\"%s)",
                 where ? where : "", where ? "\n" : "", k, metrics[options->metric],
                 where ? ", where=array(_)" : "") < 0) {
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
    gpuops_job *job = call_program(search_program(connection, k, &options), args,
                                   2 + options.where_arg_count, results, 2, options.job);
    if (!job)
        return false;
    job->check = check_variables;
    job->deliver = drop_own_position;
    job->filter_lines = options.where != NULL;
    for (const char *next = options.where; next && *next; next++)
        job->filter_lines += *next == '\n';
    return call_run(job);
}

gpuops_status gpuops_search(gpuops_connection *connection, const gpuops_value *rows,
                            const gpuops_value *queries, uint32_t k, gpuops_value results[2],
                            const gpuops_search_options *options) {
    call_begin(connection);
    return call_end(connection, search(connection, rows, queries, k, results, options));
}
