/* The life of a job: made, sent, perhaps sent again, ended and freed. */
#include "client/lib/job.h"

#include <string.h>

gpuops_job *job_new(gpuops_connection *connection, enum job_kind kind, size_t count) {
    gpuops_job *job = malloc(sizeof *job + count * sizeof job->operands[0]);
    if (!job) {
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    *job = (gpuops_job){.connection = connection, .kind = kind};
    list_append(&connection->jobs, &job->link);
    return job;
}

gpuops_job *job_new_transfer(gpuops_array *array, uint64_t offset, void *data, size_t size,
                             enum job_kind kind) {
    gpuops_job *job = job_new(array->connection, kind, 1);
    if (!job)
        return NULL;
    job->transfer.array = array;
    job->transfer.offset = offset;
    job->operands[job->count++] =
        (struct operand){.value = gpuops_memory(NULL, data, GPUOPS_U8, 0, NULL),
                         .size = size,
                         .read = kind == JOB_WRITE,
                         .written = kind == JOB_READ,
                         .route = ROUTE_CHUNKS};
    return job;
}

/* Lets go of what the daemon holds for this attempt. */
static void stop(gpuops_job *job, bool keep_results) {
    gpuops_connection *connection = job->connection;
    if (job->state == JOB_DOWNLOADING)
        connection->downloading_jobs--;
    if (!keep_results)
        connection_abandon(connection, job);
    job->chunks = 0;
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->temporary)
            connection_release(connection, operand->temporary);
        operand->temporary = operand->requested = 0;
        operand->staged = NULL;
        if (!keep_results) {
            array_drop(operand->made);
            operand->made = NULL;
        }
    }
    connection->watch.news |= job->submitted;
}

void job_reset(gpuops_job *job) {
    stop(job, false);
    free(job->output);
    job->output = NULL;
    job->state = JOB_UNSENT;
}

void job_end(gpuops_job *job, gpuops_status status, const char *message) {
    stop(job, status == GPUOPS_OK);
    job->state = JOB_ENDED;
    job->status = status;
    job->message = message ? strdup(message) : NULL;
    list_remove(&job->link);
    list_append(&job->connection->ended_jobs, &job->link);
    for (size_t i = 0; i < job->count; i++) {
        array_drop(job->operands[i].array);
        job->operands[i].array = NULL;
    }
    program_drop(job->program);
    job->program = NULL;
}

void job_destroy(gpuops_job *job) {
    job->submitted = false;
    for (size_t i = 0; job->state == JOB_SENT && i < job->count; i++)
        if (job->operands[i].route == ROUTE_IN_PLACE)
            job->operands[i].array->orphaned_job = true;
    if (job->state != JOB_ENDED)
        job_end(job, GPUOPS_CANCELLED, NULL);
    for (size_t i = job->arg_count; i < job->count; i++)
        array_drop(job->operands[i].made);
    list_remove(&job->link);
    if (job->copies)
        arena_free(job->copies);
    free(job->copies);
    free(job->message);
    free(job->output);
    free(job);
}

void jobs_end_all(gpuops_connection *connection, gpuops_status status, const char *message) {
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link)
        job_end(job, status, message);
}

static bool may_start_over(const gpuops_job *job) {
    const struct channel *channel = &job->connection->channel;
    if (job->state == JOB_SENT)
        return !channel_may_have_run(channel, job->mark);
    if (job->state == JOB_UNSENT || job->kind == JOB_READ)
        return true;
    /* It ran, and its results were lost with the daemon. */
    return channel->orderly && !job->submitted && job_is_repeatable(job);
}

void jobs_lost(gpuops_connection *connection) {
    const struct error *ending = &connection->channel.ending;
    struct error unknown;
    error_format(&unknown, GPUOPS_OUTCOME_UNKNOWN,
                 "gpuopsd went away with the job in flight, so its outcome is unknown%s%s",
                 ending->status ? ": " : "", ending->message);
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link) {
        if (may_start_over(job))
            job_reset(job);
        else
            job_end(job, unknown.status, unknown.message);
    }
}

/* Sending and waiting */

static gpuops_job *first_unsent(gpuops_connection *connection) {
    gpuops_job *first = NULL;
    for (struct link *link = connection->jobs.previous; link != &connection->jobs;
         link = link->previous) {
        gpuops_job *job = CONTAINER_OF(link, gpuops_job, link);
        if (job->state != JOB_UNSENT)
            break;
        first = job;
    }
    return first;
}

bool jobs_send(gpuops_connection *connection) {
    for (gpuops_job *job; (job = first_unsent(connection));) {
        if (job->cancelled) {
            job_end(job, GPUOPS_CANCELLED, "the job was cancelled");
            continue;
        }
        job->attempts++;
        if (job_send(job) || job->state == JOB_ENDED)
            continue;
        gpuops_status status = connection->error.status;
        if (status == GPUOPS_TIMEOUT || status == GPUOPS_INTERRUPTED) {
            job_reset(job);
            return false;
        }
        if (status != START_OVER || job->attempts >= MAX_ATTEMPTS)
            job_end(job, status == START_OVER ? GPUOPS_NO_DAEMON : status,
                    gpuops_error_message(connection));
    }
    return true;
}

/* Sending takes several replies in a row, so a short wait must not keep cutting it off. */
static bool send_patiently(gpuops_connection *connection) {
    uint64_t deadline = connection->deadline;
    uint32_t timeout_ms = connection->options.timeout_ms;
    call_set_timeout(connection, timeout_ms ? (int64_t)timeout_ms : -1);
    bool sent = jobs_send(connection);
    connection->deadline = deadline;
    return sent;
}

static bool wait_for(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    while (job->state != JOB_ENDED) {
        if (job->state == JOB_UNSENT) {
            if (!(job->submitted ? send_patiently(connection) : jobs_send(connection)))
                return false;
        } else if (!connection_wait(connection) && connection->error.status != START_OVER) {
            return false;
        }
    }
    return true;
}

static gpuops_job *first_user(const gpuops_array *array) {
    LIST_FOR_EACH (gpuops_job, job, &array->connection->jobs, link)
        for (size_t i = 0; i < job->count; i++)
            if (job->operands[i].array == array)
                return job;
    return NULL;
}

bool jobs_wait_for_array(gpuops_array *array) {
    gpuops_connection *connection = array->connection;
    for (gpuops_job *job; (job = first_user(array));)
        if (!wait_for(job))
            return false;
    while (array->orphaned_job && connection->channel.count)
        if (!connection_wait(connection) && connection->error.status != START_OVER)
            return false;
    array->orphaned_job = false;
    return true;
}

/* Hands an ended job's outcome to the caller. */
static bool report(gpuops_job *job) {
    connection_set_output(job->connection, job->output);
    if (job->status != GPUOPS_OK)
        return connection_fail(job->connection, job->status,
                               job->message ? job->message : "out of host memory for the cause");
    for (size_t i = job->arg_count; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (!operand->made)
            continue;
        job->results[i - job->arg_count].kind = GPUOPS_ARRAY;
        job->results[i - job->arg_count].as.array = operand->made;
        operand->made = NULL;
    }
    return true;
}

static bool cancel(gpuops_job *job, struct error *error) {
    if (job->state == JOB_SENT && !job->cancelled &&
        !channel_cancel(&job->connection->channel, job->mark.id, error))
        return false;
    job->cancelled = true;
    return true;
}

bool job_finish(gpuops_job *job) {
    if (wait_for(job))
        return report(job);
    struct error ignored;
    if (job->connection->error.status == GPUOPS_INTERRUPTED)
        cancel(job, &ignored);
    return false;
}

bool job_run(gpuops_job *job) {
    if (!job)
        return false;
    bool succeeded = job_finish(job);
    job_destroy(job);
    return succeeded;
}

/* Jobs that run programs */

/* Puts named arguments in the order of the variables, which keeps names out of the request. If they
 * do not match, they go as they are, and the daemon says what is wrong. */
static bool match_variables(const gpuops_program *program, const gpuops_value *args, size_t count,
                            uint8_t *order) {
    if (program_is_kernel(program) || count != program->description->n_variables)
        return false;
    for (size_t variable = 0; variable < count; variable++) {
        const char *name = program->description->variables[variable];
        size_t i = 0;
        while (i < count && !(args[i].name && !strcmp(args[i].name, name)))
            i++;
        if (i == count)
            return false;
        order[variable] = (uint8_t)i;
    }
    return true;
}

static bool check_counts(const gpuops_program *program, size_t arg_count, size_t result_count) {
    struct error *error = &program->connection->error;
    size_t expected = gpuops_program_result_count(program);
    if (arg_count > MAX_ARGUMENTS || result_count > MAX_RESULTS)
        return fail(error, GPUOPS_LIMIT, "a job has at most %d arguments and %d results",
                    MAX_ARGUMENTS, MAX_RESULTS);
    if (result_count != expected)
        return fail(error, GPUOPS_INVALID, "the %s gives %zu result%s, not %zu",
                    program_is_kernel(program) ? "kernel" : "expression", expected,
                    expected == 1 ? "" : "s", result_count);
    return true;
}

static gpuops_job *job_for_program(gpuops_program *program, const gpuops_value *args,
                                   size_t arg_count, gpuops_value *results, size_t result_count,
                                   const gpuops_job_options *options) {
    gpuops_connection *connection = program->connection;
    if (!check_counts(program, arg_count, result_count))
        return NULL;
    gpuops_job *job = job_new(connection, program_is_kernel(program) ? JOB_LAUNCH : JOB_RUN,
                              arg_count + result_count);
    if (!job)
        return NULL;
    job->program = program;
    program->references++;
    job->results = results;
    uint8_t order[MAX_ARGUMENTS];
    bool matched = match_variables(program, args, arg_count, order);
    job->send_names = !matched;
    bool good = !options || options_read(connection, options, &job->options, sizeof job->options);
    for (size_t i = 0; good && i < arg_count; i++)
        good = job_add_argument(job, &args[matched ? order[i] : i]);
    for (size_t i = 0; good && i < result_count; i++)
        good = job_add_result(job, &results[i]);
    if (good)
        return job;
    job_destroy(job);
    return NULL;
}

bool job_run_program(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                     gpuops_value *results, size_t result_count,
                     const gpuops_job_options *options) {
    return program &&
           job_run(job_for_program(program, args, arg_count, results, result_count, options));
}

gpuops_status gpuops_run(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                         gpuops_value *results, size_t result_count,
                         const gpuops_job_options *options) {
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    return call_end(connection,
                    job_run_program(program, args, arg_count, results, result_count, options));
}

gpuops_status gpuops_eval(gpuops_connection *connection, const char *expression,
                          const gpuops_value *args, size_t arg_count, gpuops_value *results,
                          size_t result_count, const gpuops_job_options *options) {
    call_begin(connection);
    gpuops_program *program = program_for_text(connection, expression);
    return call_end(connection,
                    job_run_program(program, args, arg_count, results, result_count, options));
}

static bool hand_over(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    if (!job_copy_values(job))
        return false;
    do {
        if (!jobs_send(connection))
            return false;
        if (job->state == JOB_ENDED)
            return report(job);
        /* The daemon may run it from here on, so only the job itself can tell the outcome. */
        while (!channel_is_flushed(&connection->channel) && connection_wait(connection))
            continue;
    } while (job->state == JOB_UNSENT);
    job->submitted = true;
    connection->watch.news |= job->state == JOB_ENDED;
    return true;
}

gpuops_status gpuops_submit(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                            gpuops_value *results, size_t result_count,
                            const gpuops_job_options *options, gpuops_job **job) {
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    gpuops_job *made = job_for_program(program, args, arg_count, results, result_count, options);
    bool sent = made && hand_over(made);
    if (sent)
        *job = made;
    else if (made)
        job_destroy(made);
    return call_end(connection, sent);
}

gpuops_status gpuops_job_wait(gpuops_job *job, int timeout_ms) {
    gpuops_connection *connection = job->connection;
    call_begin(connection);
    call_set_timeout(connection, timeout_ms);
    if (job->state != JOB_ENDED && !timeout_ms) {
        connection->channel.readable |= !connection->channel.lane;
        connection_pump(connection);
    }
    return call_end(connection, wait_for(job) && report(job));
}

gpuops_status gpuops_job_cancel(gpuops_job *job) {
    call_begin(job->connection);
    return call_end(job->connection, cancel(job, &job->connection->error));
}

void gpuops_job_free(gpuops_job *job) {
    if (!job)
        return;
    gpuops_connection *connection = job->connection;
    call_begin(connection);
    job_destroy(job);
    call_end(connection, true);
}
