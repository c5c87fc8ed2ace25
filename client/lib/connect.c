/* The public calls that concern a connection as a whole. */
#include "client/lib/call.h"
#include "client/lib/descriptors.h"
#include "client/lib/fork.h"
#include "client/lib/operand.h"
#include "client/lib/progress.h"
#include "client/lib/variables.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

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
    made->watch = WATCH_CLOSED;
    list_init(&made->arrays);
    list_init(&made->shared_arrays);
    list_init(&made->programs);
    list_init(&made->recent_programs);
    list_init(&made->jobs);
    list_init(&made->ended_jobs);
    list_init(&made->ended_freed_jobs);
    if (!fork_watch(made)) {
        free(made);
        *connection = NULL;
        return GPUOPS_NO_MEMORY;
    }
    if (!configure(made, options))
        return made->error.status;
    call_begin(made);
    return call_end(made, made->options.lazy || call_run(job_new(made, JOB_SET_UP, NULL, NULL, 0)));
}

const char *gpuops_socket_path(const gpuops_connection *connection) {
    return connection && connection->address.path ? connection->address.path : "";
}

static void deliver_text(gpuops_job *job) {
    if (job->status == GPUOPS_OK)
        *(const char **)job->outputs[0] = job->reply->text;
}

gpuops_status gpuops_query(gpuops_connection *connection, const char *topic, const char **json) {
    call_begin(connection);
    Gpuops__Query query = GPUOPS__QUERY__INIT;
    query.topic = (char *)topic;
    gpuops_job *job = call_request(connection, REQUEST(QUERY, query, &query), NULL);
    if (job) {
        job->deliver = deliver_text;
        job->outputs[0] = (void *)json;
    }
    return call_end(connection, call_run(job));
}

static bool has_lasting_job(gpuops_connection *connection) {
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link)
        if (!job->abandoned && !job->cancelled && job_effect(job) == EFFECT_LASTING)
            return true;
    return false;
}

void gpuops_disconnect(gpuops_connection *connection) {
    call_begin(connection);
    /* The daemon drops the jobs of a client that has gone. */
    while (has_lasting_job(connection) && call_wait(connection, UINT64_MAX))
        continue;
    progress_hang_up(connection, GPUOPS_OUTCOME_UNKNOWN,
                     "the connection was closed with the job in flight");
    call_leave(connection);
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
    descriptors_lock();
    watch_close(&connection->watch);
    descriptors_unlock();
    fork_forget(connection);
    gpuops__reply__free_unpacked(connection->reply, NULL);
    free(connection->columns);
    variables_forget_all(connection);
    free(connection->unwanted);
    free(connection->output);
    free(connection->long_message);
    address_free(&connection->address);
    free(connection);
}
