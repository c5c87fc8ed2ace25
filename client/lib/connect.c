/* Finding the daemon, connecting, connecting anew, and closing. */
#include "client/lib/array.h"
#include "client/lib/descriptors.h"
#include "client/lib/fork.h"
#include "client/lib/job.h"
#include "client/lib/variables.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

/* How long a daemon that went away has to come back. */
#define RESTART_TIME (3 * SECOND)
#define LONGEST_PAUSE (20 * MILLISECOND)

static bool reach_socket(gpuops_connection *connection) {
    for (uint64_t pause = 100 * MICROSECOND;; pause = MIN(2 * pause, LONGEST_PAUSE)) {
        enum connect_result result =
            channel_open(&connection->channel, &connection->address, &connection->error);
        bool restarting = result == CONNECT_ABSENT && now_ns() < connection->retry_until;
        if (result != CONNECT_BUSY && !restarting)
            return result == CONNECT_DONE;
        bool signalled = nanosleep(&(struct timespec){.tv_nsec = (long)pause}, NULL) != 0;
        if (!connection_may_wait(connection, signalled))
            return false;
    }
}

bool connection_open(gpuops_connection *connection) {
    if (connection->channel.socket >= 0)
        return true;
    if (!connection->address.path)
        return fail(&connection->error, GPUOPS_INVALID, "gpuops_connect failed: connect anew");
    if (!reach_socket(connection))
        return false;
    Gpuops__Hello hello = GPUOPS__HELLO__INIT;
    hello.protocol = PROTOCOL_VERSION;
    hello.label = connection->label;
    if (connection_exchange(connection, REQUEST(HELLO, hello, &hello), -1, false))
        return true;
    const struct channel *channel = &connection->channel;
    if (connection->error.status == START_OVER && channel->ending.status && !channel->orderly)
        connection->error = channel->ending;
    connection_hang_up(connection);
    return false;
}

void connection_hang_up(gpuops_connection *connection) {
    watch_forget_socket(connection);
    channel_close(&connection->channel);
    staging_free(&connection->staging);
    if (connection->offered_lane)
        munmap(connection->offered_lane, LANE_MAPPED_BYTES);
    connection->offered_lane = NULL;
    connection->lane_tried = false;
    connection->jobs_sent = 0;
    connection->epoch++;
    connection->retry_until = now_ns() + RESTART_TIME;
    if (connection->forked)
        jobs_end_all(connection, GPUOPS_GONE, "the job belongs to the process that submitted it");
    else
        jobs_lost(connection);
    connection->unwanted_count = 0;
    connection->forked = false;
}

static bool configure(gpuops_connection *connection, const gpuops_connect_options *options) {
    if (!options_read(connection, options, &connection->options, sizeof connection->options))
        return false;
    const char *label = connection->options.label, *spin = setting(NULL, "GPUOPS_SPIN");
    snprintf(connection->label, sizeof connection->label, "%s",
             label ? label : program_invocation_short_name);
    connection->spin = !connection->options.no_spin && !(spin && !strcmp(spin, "0"));
    return address_choose(&connection->address, connection->options.socket,
                          connection->options.device, &connection->error);
}

gpuops_status gpuops_connect(const gpuops_connect_options *options,
                             gpuops_connection **connection) {
    gpuops_connection *made = *connection = calloc(1, sizeof *made);
    if (!made)
        return GPUOPS_NO_MEMORY;
    made->epoch = 1;
    made->channel.socket = made->channel.outbox_descriptor = -1;
    made->watch.epoll = made->watch.event = -1;
    list_init(&made->arrays);
    list_init(&made->shared_arrays);
    list_init(&made->programs);
    list_init(&made->recent_programs);
    list_init(&made->jobs);
    list_init(&made->ended_jobs);
    if (!fork_watch(made)) {
        free(made);
        *connection = NULL;
        return GPUOPS_NO_MEMORY;
    }
    if (!configure(made, options))
        return made->error.status;
    call_begin(made);
    bool open = connection_open(made);
    for (int attempt = 1; !open && made->error.status == START_OVER && attempt < MAX_ATTEMPTS;
         attempt++)
        open = connection_open(made);
    return call_end(made, open);
}

const char *gpuops_socket_path(const gpuops_connection *connection) {
    return connection && connection->address.path ? connection->address.path : "";
}

void gpuops_disconnect(gpuops_connection *connection) {
    if (!connection->forked)
        jobs_end_all(connection, GPUOPS_OUTCOME_UNKNOWN,
                     "the connection was closed with the job in flight");
    connection_hang_up(connection);
    connection->retry_until = 0;
    call_end(connection, true);
}

void gpuops_close(gpuops_connection *connection) {
    if (!connection)
        return;
    gpuops_disconnect(connection);
    LIST_FOR_EACH (gpuops_job, job, &connection->ended_jobs, link)
        job_destroy(job);
    LIST_FOR_EACH (gpuops_program, program, &connection->programs, link)
        program_destroy(program);
    LIST_FOR_EACH (gpuops_program, program, &connection->recent_programs, link)
        program_destroy(program);
    LIST_FOR_EACH (gpuops_array, array, &connection->arrays, link)
        array_destroy(array);
    LIST_FOR_EACH (gpuops_array, array, &connection->shared_arrays, link)
        array_destroy(array);
    descriptor_close(&connection->watch.epoll);
    descriptor_close(&connection->watch.event);
    fork_forget(connection);
    gpuops__reply__free_unpacked(connection->reply, NULL);
    variables_forget_all(connection);
    free(connection->unwanted);
    free(connection->output);
    free(connection->long_message);
    address_free(&connection->address);
    free(connection);
}
