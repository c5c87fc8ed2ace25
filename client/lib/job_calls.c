/* The public calls that run, submit, wait for and free jobs, and those for event loops. */
#include "client/lib/call.h"
#include "client/lib/operand.h"
#include "client/lib/progress.h"

/* A socket that a service manager holds accepts connections while the daemon is away, so only an
 * answer to the Hello shows that it is back. A submission waits this long for one. */
#define GREETING_TIME (20 * MILLISECOND)

gpuops_status gpuops_run(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                         gpuops_value *results, size_t result_count,
                         const gpuops_job_options *options) {
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    return call_end(connection, call_run(call_program(program, args, arg_count, results,
                                                      result_count, options)));
}

gpuops_status gpuops_eval(gpuops_connection *connection, const char *expression,
                          const gpuops_value *args, size_t arg_count, gpuops_value *results,
                          size_t result_count, const gpuops_job_options *options) {
    call_begin(connection);
    gpuops_program *program = program_for_text(connection, expression);
    return call_end(connection, call_run(call_program(program, args, arg_count, results,
                                                      result_count, options)));
}

/* Waits until the daemon has the job, unless it is away. False if the job never started. */
static bool hand_to_daemon(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    const struct channel *channel = &connection->channel;
    while (job->state == JOB_UNSENT || (job->state == JOB_SENT && !channel_is_flushed(channel))) {
        uint64_t until = connection->away ? connection->connected_at + GREETING_TIME : UINT64_MAX;
        if (connection->away && (channel->socket < 0 || connection->now >= until))
            return true;
        /* Once the daemon may run it, only the job itself can tell the outcome. */
        if (!call_wait(connection, until))
            return job->state != JOB_UNSENT;
    }
    return job->state != JOB_ENDED || job->mark.id || call_finish(job);
}

/* `made` is null after a failure. */
static bool submit(gpuops_job *made, gpuops_job **job) {
    if (!made || !call_submit(made))
        return false;
    if (!made->connection->deferred && !hand_to_daemon(made)) {
        job_destroy(made);
        return false;
    }
    *job = made;
    return true;
}

gpuops_status gpuops_submit(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                            gpuops_value *results, size_t result_count,
                            const gpuops_job_options *options, gpuops_job **job) {
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    gpuops_job *made = call_program(program, args, arg_count, results, result_count, options);
    return call_end(connection, submit(made, job));
}

gpuops_status gpuops_sequence_run(gpuops_connection *connection, const gpuops_launch *launches,
                                  size_t count, const gpuops_job_options *options) {
    call_begin(connection);
    return call_end(connection, call_run(call_sequence(connection, launches, count, options)));
}

gpuops_status gpuops_sequence_submit(gpuops_connection *connection, const gpuops_launch *launches,
                                     size_t count, const gpuops_job_options *options,
                                     gpuops_job **job) {
    call_begin(connection);
    return call_end(connection, submit(call_sequence(connection, launches, count, options), job));
}

void gpuops_defer(gpuops_connection *connection, gpuops_job **job) {
    *job = NULL;
    connection->deferred = job;
}

gpuops_status gpuops_job_wait(gpuops_job *job, int timeout_ms) {
    gpuops_connection *connection = job->connection;
    call_begin(connection);
    call_set_timeout(connection, timeout_ms);
    if (job->state != JOB_ENDED && !timeout_ms) {
        connection->channel.readable |= !connection->channel.lane;
        progress_advance(connection);
    }
    return call_end(connection, call_finish(job));
}

bool gpuops_job_has_ended(const gpuops_job *job) {
    return job->state == JOB_ENDED;
}

gpuops_status gpuops_job_cancel(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    call_begin(connection);
    if (job->state == JOB_SENT && !job->cancelled &&
        !channel_cancel(&connection->channel, job->mark.id, &connection->error))
        return call_end(connection, false);
    job->cancelled = true;
    if (job->state == JOB_UNSENT)
        job_end(job, GPUOPS_CANCELLED, "the job was cancelled");
    return call_end(connection, true);
}

/* Freeing an unfinished job */

/* A job that matters, and that would read stale memory if `job` let go of the caller's now. */
static gpuops_job *first_stale_reader(gpuops_job *job) {
    bool is_later = false, matters = job_effect(job) != EFFECT_NONE;
    if (job->state == JOB_ENDED || !job->connection->first_unsent)
        return NULL;
    LIST_FOR_EACH (gpuops_job, other, &job->connection->jobs, link) {
        if (other == job)
            is_later = true;
        else if (is_later && job_awaits_callers_memory(other, job))
            return other;
        else if (!is_later && matters && job_awaits_callers_memory(job, other))
            return job;
    }
    return NULL;
}

/* Makes the job independent of the caller's memory. False if it need not or cannot go on. */
static bool detach(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    for (gpuops_job *reader; (reader = first_stale_reader(job));)
        if (!call_wait(connection, UINT64_MAX))
            job_end(reader, GPUOPS_CANCELLED,
                    "the job reads the result of one that was freed before it ended");
    if (job->state == JOB_ENDED || job_effect(job) == EFFECT_NONE)
        return false;
    if (!job_copy_inputs(job)) {
        while (job->state != JOB_ENDED && call_wait(connection, UINT64_MAX))
            continue;
        return false;
    }
    job_discard_results(job, false);
    return job->freed = true;
}

void gpuops_job_free(gpuops_job *job) {
    if (!job)
        return;
    gpuops_connection *connection = job->connection;
    call_begin(connection);
    if (job->state == JOB_ENDED || !detach(job))
        call_abandon(job);
    call_leave(connection);
}

/* Event loops */

int gpuops_fd(gpuops_connection *connection) {
    call_begin(connection);
    if (connection->watch.epoll < 0)
        watch_open(&connection->watch, &connection->error);
    call_leave(connection);
    return connection->watch.epoll;
}

gpuops_status gpuops_process(gpuops_connection *connection) {
    call_begin(connection);
    connection->channel.readable = true;
    progress_advance(connection);
    connection->watch.news = false;
    return call_end(connection, true);
}
