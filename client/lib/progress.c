/* Connecting, sending and receiving for a connection's jobs, and starting over after a hang-up. */
#include "client/lib/progress.h"

#include "client/lib/operand.h"
#include "client/lib/send.h"
#include "client/lib/transfer.h"

/* How long a daemon that went away has to come back. */
#define RESTART_TIME (3 * SECOND)
#define FIRST_PAUSE (100 * MICROSECOND)
#define LONGEST_PAUSE (20 * MILLISECOND)

/* For when there is no socket, and so every job is unsent. */
static void fail_jobs(gpuops_connection *connection, const struct error *error) {
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link)
        if (job_needs_daemon(job))
            job_end(job, error->status, error->message);
    connection->retry_at = connection->retry_pause = 0;
}

static void try_to_connect(gpuops_connection *connection) {
    uint64_t now = now_ns();
    if (now < connection->retry_at)
        return;
    struct error error;
    enum connect_result result = connection_open(connection, &error);
    connection->away |= result == CONNECT_ABSENT;
    if (result == CONNECT_DONE) {
        connection->retry_at = connection->retry_pause = 0;
        connection->connected_at = now;
    } else if (result == CONNECT_BUSY ||
               (result == CONNECT_ABSENT && now < connection->retry_until)) {
        connection->retry_pause = MIN(2 * connection->retry_pause + FIRST_PAUSE, LONGEST_PAUSE);
        connection->retry_at = now + connection->retry_pause;
    } else {
        fail_jobs(connection, &error);
    }
}

uint64_t progress_next_attempt(const gpuops_connection *connection) {
    return connection->first_unsent ? connection->retry_at : 0;
}

void progress_send(gpuops_connection *connection) {
    for (gpuops_job *job; (job = connection->first_unsent);) {
        if (connection->greeted || !job_needs_daemon(job))
            job_send(job);
        else if (connection->channel.socket < 0)
            try_to_connect(connection);
        if (job == connection->first_unsent)
            return;
    }
}

static bool may_start_over(const gpuops_job *job) {
    const struct channel *channel = &job->connection->channel;
    if (job->abandoned)
        return false;
    if (job->state == JOB_UNSENT || job->kind == JOB_READ ||
        (job->kind == JOB_REQUEST && !job->request.changes))
        return true;
    if (job->state == JOB_SENT)
        return !channel_may_have_run(channel, job->mark);
    /* It ran, and its results were lost with the daemon. */
    return channel->orderly && !job->submitted && job_is_repeatable(job);
}

static void start_over(gpuops_connection *connection) {
    const struct channel *channel = &connection->channel;
    const struct error *ending = &channel->ending;
    const char *colon = ending->status ? ": " : "";
    bool refused = !connection->greeted && ending->status && !channel->orderly;
    /* Counted first, since a job that ends here clears the count. */
    int losses = list_is_empty(&connection->jobs) ? 0 : connection->losses + 1;
    connection_close_channel(connection);
    connection->away = true;
    connection->retry_until = now_ns() + RESTART_TIME;

    struct error error;
    error_format(&error, GPUOPS_OUTCOME_UNKNOWN,
                 "gpuopsd went away with the job in flight, so its outcome is unknown%s%s", colon,
                 ending->message);
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link) {
        if (!may_start_over(job))
            job_end(job, error.status, error.message);
        else if (job->cancelled && job->state == JOB_SENT)
            job_end(job, GPUOPS_CANCELLED, "the job was cancelled");
        else
            job_reset(job);
    }
    connection->first_unsent =
        list_after(&connection->jobs, &connection->jobs, offsetof(gpuops_job, link));
    connection->unwanted_count = 0;
    connection->losses = losses;

    error_format(&error, GPUOPS_NO_DAEMON, "gpuopsd at %s went away%s%s", connection->address.text,
                 colon, ending->message);
    if (refused || losses >= MAX_ATTEMPTS)
        fail_jobs(connection, refused ? ending : &error);
}

void progress_advance(gpuops_connection *connection) {
    /* Bounded, so that a long download can still time out or be interrupted. */
    for (int turn = 0; turn < MAX_JOBS_IN_FLIGHT && connection->channel.socket >= 0; turn++) {
        enum frame_result result = connection_receive(connection);
        if (result != FRAME_READY) {
            if (result != FRAME_NONE)
                start_over(connection);
            break;
        }
        if (connection->unwanted_count)
            connection_post_releases(connection);
        if (connection->downloading_jobs)
            downloads_advance(connection);
        if (!connection->channel.count)
            break;
    }
    progress_send(connection);
}

void progress_hang_up(gpuops_connection *connection, gpuops_status status, const char *message) {
    /* An event loop may still be watching for a reply, also to a job that has been freed. */
    connection->watch.news |= connection->channel.count && !connection->forked;
    connection_close_channel(connection);
    jobs_end_all(connection, status, message);
    connection->unwanted_count = 0;
    connection->retry_at = connection->retry_pause = 0;
    connection->retry_until = connection->forked ? now_ns() + RESTART_TIME : 0;
    connection->forked = connection->away = false;
}
