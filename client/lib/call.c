/* The frame around each public call, waiting, and a job's way from its call and back. */
#include "client/lib/call.h"

#include "client/lib/operand.h"
#include "client/lib/progress.h"

#include <stdio.h>
#include <string.h>

#define QUESTION_INTERVAL (100 * MILLISECOND)
/* After such a silence the socket is read before the lane is trusted: the daemon may be dead. */
#define QUIET_TIME MILLISECOND
#define RELEASE_PATIENCE (50 * MILLISECOND)

void call_set_timeout(gpuops_connection *connection, int64_t milliseconds) {
    connection->deadline =
        milliseconds < 0 ? UINT64_MAX : connection->now + (uint64_t)milliseconds * MILLISECOND;
}

void call_begin(gpuops_connection *connection) {
    connection->now = now_ns();
    connection->next_question = connection->now + QUESTION_INTERVAL;
    uint32_t timeout_ms = connection->options.timeout_ms;
    call_set_timeout(connection, timeout_ms ? (int64_t)timeout_ms : -1);
    if (connection->forked) {
        progress_hang_up(connection, GPUOPS_GONE,
                         "the job belongs to the process that submitted it");
    } else if (connection->channel.lane && connection->now - connection->last_heard > QUIET_TIME) {
        connection->channel.readable = true;
        progress_advance(connection);
    }
}

/* With no job under way, only a burst of frees fills the channel, and those pass quickly. The
 * caller may never call again, unless it runs an event loop. */
static void make_room_for_releases(gpuops_connection *connection) {
    if (channel_has_room(&connection->channel) || !list_is_empty(&connection->jobs) ||
        connection->watch.epoll >= 0)
        return;
    uint64_t now = now_ns();
    channel_sleep(&connection->channel, now, now + RELEASE_PATIENCE, false);
    progress_advance(connection);
}

void call_leave(gpuops_connection *connection) {
    if (connection->first_unsent)
        progress_send(connection);
    LIST_FOR_EACH (gpuops_job, job, &connection->ended_freed_jobs, link)
        job_destroy(job);
    if (connection->unwanted_count) {
        make_room_for_releases(connection);
        connection_post_releases(connection);
    }
    if (connection->watch.epoll >= 0)
        watch_update(&connection->watch, &connection->channel, progress_next_attempt(connection));
}

gpuops_status call_end(gpuops_connection *connection, bool succeeded) {
    connection->deferred = NULL;
    call_leave(connection);
    return succeeded ? GPUOPS_OK : connection->error.status;
}

/* Waiting */

static bool may_wait(gpuops_connection *connection, bool signalled) {
    connection->now = now_ns();
    if (signalled || connection->now >= connection->next_question) {
        connection->next_question = connection->now + QUESTION_INTERVAL;
        if (connection->options.keep_waiting &&
            !connection->options.keep_waiting(connection->options.context))
            return fail(&connection->error, GPUOPS_INTERRUPTED, "the wait was interrupted");
    }
    if (connection->now >= connection->deadline)
        return fail(&connection->error, GPUOPS_TIMEOUT, "timed out waiting for gpuopsd at %s",
                    connection->address.text);
    return true;
}

bool call_wait(gpuops_connection *connection, uint64_t until) {
    if (!may_wait(connection, false))
        return false;
    until = MIN(until, MIN(connection->deadline, connection->next_question));
    if (connection->channel.socket < 0)
        until = MIN(until, progress_next_attempt(connection));
    until = MAX(until, connection->now);
    if (!channel_sleep(&connection->channel, connection->now, until, connection->spin) &&
        !may_wait(connection, true))
        return false;
    progress_advance(connection);
    return true;
}

/* A job and its caller */

static bool report(gpuops_job *job) {
    if (job->deliver)
        job->deliver(job);
    job->deliver = NULL;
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

bool call_finish(gpuops_job *job) {
    progress_send(job->connection);
    while (job->state != JOB_ENDED)
        if (!call_wait(job->connection, UINT64_MAX))
            return false;
    return report(job);
}

/* A read or a write must wait while a job may use a shared array, and a launch's reply says which
 * variables it changed. */
static bool needs_its_reply(const gpuops_job *job) {
    for (size_t i = 0; i < job->count; i++)
        if (job->operands[i].route == ROUTE_IN_PLACE)
            return true;
    return job->kind == JOB_LAUNCH;
}

void call_abandon(gpuops_job *job) {
    if (job->state != JOB_SENT || !needs_its_reply(job)) {
        job_destroy(job);
        return;
    }
    job->freed = job->abandoned = true;
    job_discard_results(job, true);
}

bool call_submit(gpuops_job *job) {
    if (!job_copy_values(job)) {
        job_destroy(job);
        return false;
    }
    job->submitted = true;
    progress_send(job->connection);
    return true;
}

bool call_run(gpuops_job *job) {
    if (!job)
        return false;
    gpuops_connection *connection = job->connection;
    if (connection->deferred) {
        if (!call_submit(job))
            return false;
        *connection->deferred = job;
        return true;
    }
    bool succeeded = call_finish(job);
    if (job->state == JOB_SENT && connection->error.status == GPUOPS_INTERRUPTED)
        channel_cancel(&connection->channel, job->mark.id, &(struct error){0});
    if (job->reply) {
        gpuops__reply__free_unpacked(connection->reply, NULL);
        connection->reply = job->reply;
        job->reply = NULL;
    }
    call_abandon(job);
    return succeeded;
}

void call_deliver_array(gpuops_job *job) {
    if (job->status != GPUOPS_OK)
        return;
    *(gpuops_array **)job->outputs[0] = job->array;
    job->array = NULL;
}

/* Making jobs */

gpuops_job *call_request(gpuops_connection *connection, Gpuops__Request *request,
                         gpuops_array *array) {
    gpuops_job *job = job_new(connection, JOB_REQUEST, NULL, array, 0);
    if (job)
        job->request.message = request;
    return job;
}

/* Puts named arguments in the order of the variables, which keeps names out of the request. If they
 * do not match, they go as they are, and the daemon says what is wrong. */
static bool match_variables(const gpuops_program *program, const gpuops_value *args, size_t count,
                            uint8_t *order) {
    if (program_is_kernel(program) || !program->description ||
        count != program->description->n_variables)
        return false;
    for (size_t variable = 0; variable < count; variable++) {
        const char *name = program->description->variables[variable];
        size_t i = 0;
        while (i < count &&
               !(args[i].name && args[i].name[0] == name[0] && !strcmp(args[i].name, name)))
            i++;
        if (i == count)
            return false;
        order[variable] = (uint8_t)i;
    }
    return true;
}

gpuops_job *call_program(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                         gpuops_value *results, size_t result_count,
                         const gpuops_job_options *options) {
    if (!program)
        return NULL;
    gpuops_connection *connection = program->connection;
    if (arg_count > MAX_ARGUMENTS || result_count > MAX_RESULTS) {
        error_format(&connection->error, GPUOPS_LIMIT,
                     "a job has at most %d arguments and %d results", MAX_ARGUMENTS, MAX_RESULTS);
        return NULL;
    }
    gpuops_job *job = job_new(connection, program_is_kernel(program) ? JOB_LAUNCH : JOB_RUN,
                              program, NULL, arg_count + result_count);
    if (!job)
        return NULL;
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

gpuops_job *call_module(gpuops_program *module, const gpuops_value *values, size_t count,
                        bool reads) {
    if (count > MAX_ARGUMENTS) {
        error_format(&module->connection->error, GPUOPS_LIMIT,
                     "one call copies at most %d variables", MAX_ARGUMENTS);
        return NULL;
    }
    gpuops_job *job = job_new(module->connection, JOB_LAUNCH, module, NULL, count);
    if (!job)
        return NULL;
    job->send_names = true;
    job->reads_variables = reads;
    for (size_t i = 0; i < count; i++)
        if (!job_add_argument(job, &values[i])) {
            job_destroy(job);
            return NULL;
        }
    return job;
}

static bool check_sequence(gpuops_connection *connection, const gpuops_launch *launches,
                           size_t count, size_t *arg_count) {
    struct error *error = &connection->error;
    if (!count || count > MAX_LAUNCHES)
        return fail(error, count ? GPUOPS_LIMIT : GPUOPS_INVALID,
                    "a sequence has 1 to %d launches, not %zu", MAX_LAUNCHES, count);
    for (size_t i = 0; i < count; i++) {
        const gpuops_program *kernel = launches[i].kernel;
        if (!kernel || kernel->connection != connection || !program_is_kernel(kernel))
            return fail(error, GPUOPS_INVALID, "launch %zu of %zu has no kernel of this connection",
                        i + 1, count);
        if (launches[i].arg_count > MAX_ARGUMENTS)
            return fail(error, GPUOPS_LIMIT, "a launch has at most %d arguments", MAX_ARGUMENTS);
        *arg_count += launches[i].arg_count;
    }
    return true;
}

static bool add_launch(gpuops_job *job, const gpuops_launch *given) {
    struct job_launch *launch = &job->launches[job->launch_count++];
    *launch = (struct job_launch){.kernel = given->kernel,
                                  .first = job->count,
                                  .count = given->arg_count,
                                  .shared_bytes = given->shared_bytes};
    launch->kernel->references++;
    memcpy(launch->grid, given->grid, sizeof launch->grid);
    memcpy(launch->block, given->block, sizeof launch->block);
    for (size_t i = 0; i < given->arg_count; i++)
        if (!job_add_argument(job, &given->args[i]))
            return false;
    return job_link_launch(job);
}

gpuops_job *call_sequence(gpuops_connection *connection, const gpuops_launch *launches,
                          size_t count, const gpuops_job_options *options) {
    size_t arg_count = 0;
    gpuops_job *job = check_sequence(connection, launches, count, &arg_count)
                          ? job_new(connection, JOB_LAUNCH, NULL, NULL, arg_count)
                          : NULL;
    if (!job)
        return NULL;
    job->send_names = true;
    job->launches = malloc(count * sizeof *job->launches);
    bool good = job->launches
                    ? options_read(connection, options, &job->options, sizeof job->options)
                    : fail_no_memory(&connection->error);
    for (size_t i = 0; good && i < count; i++)
        good = add_launch(job, &launches[i]);
    if (good)
        return job;
    job_destroy(job);
    return NULL;
}

void call_drop_own_position(gpuops_job *job) {
    if (!job->message)
        return;
    char position[32] = "column ";
    if (job->filter_lines)
        snprintf(position, sizeof position, "line %u, column ", job->filter_lines + 1);
    const char *cause = strstr(job->message, ": ");
    if (cause && !strncmp(job->message, position, strlen(position)))
        memmove(job->message, cause + 2, strlen(cause + 2) + 1);
}
