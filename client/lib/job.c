/* A job's states, and what it holds in each. */
#include "client/lib/job.h"

#include "client/lib/descriptors.h"

#include <string.h>

gpuops_job *job_new(gpuops_connection *connection, enum job_kind kind, gpuops_program *program,
                    gpuops_array *array, size_t count) {
    gpuops_job *job = malloc(sizeof *job + count * sizeof job->operands[0]);
    if (!job) {
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    ZERO(job);
    job->connection = connection;
    job->kind = kind;
    job->program = program;
    job->array = array;
    if (program)
        program->references++;
    if (array)
        array->references++;
    list_append(&connection->jobs, &job->link);
    if (!connection->first_unsent)
        connection->first_unsent = job;
    return job;
}

void job_set_state(gpuops_job *job, enum job_state state) {
    gpuops_connection *connection = job->connection;
    if (job == connection->first_unsent)
        connection->first_unsent = job_next(job);
    connection->downloading_jobs += state == JOB_DOWNLOADING;
    connection->downloading_jobs -= job->state == JOB_DOWNLOADING;
    job->state = state;
}

/* Lets go of what the daemon holds for this attempt. */
static void stop(gpuops_job *job, bool keep_results) {
    gpuops_connection *connection = job->connection;
    if (!keep_results)
        connection_abandon(connection, job);
    job->awaited = 0;
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->temporary)
            connection_release(connection, operand->temporary);
        operand->temporary = operand->uploaded = operand->requested = 0;
        operand->staged = NULL;
        if (!keep_results) {
            array_drop(operand->made);
            operand->made = NULL;
        }
    }
}

void job_reset(gpuops_job *job) {
    stop(job, false);
    free(job->output);
    job->output = NULL;
    job->started = false;
    job_set_state(job, JOB_UNSENT);
    job->connection->first_unsent = job;
}

void job_end(gpuops_job *job, gpuops_status status, const char *message) {
    gpuops_connection *connection = job->connection;
    stop(job, status == GPUOPS_OK);
    job_set_state(job, JOB_ENDED);
    job->status = status;
    job->message = message ? strdup(message) : NULL;
    list_remove(&job->link);
    list_append(job->freed ? &connection->ended_freed_jobs : &connection->ended_jobs, &job->link);
    connection->watch.news |= job->submitted && !job->freed;
    connection->losses = 0;
    for (size_t i = 0; i < job->count; i++) {
        array_drop(job->operands[i].array);
        job->operands[i].array = NULL;
    }
    if (job->kind != JOB_SET_UP) {
        program_drop(job->program);
        job->program = NULL;
    }
    while (job->launch_count)
        program_drop(job->launches[--job->launch_count].kernel);
}

void job_destroy(gpuops_job *job) {
    job->freed = true;
    if (job->state != JOB_ENDED)
        job_end(job, GPUOPS_CANCELLED, NULL);
    for (size_t i = job->arg_count; i < job->count; i++)
        array_drop(job->operands[i].made);
    array_drop(job->array);
    program_drop(job->program);
    list_remove(&job->link);
    if (job->kind == JOB_REQUEST && job->submitted)
        gpuops__request__free_unpacked(job->request.message, NULL);
    for (int end = 0; job->kind == JOB_REQUEST && job->request.has_sockets && end < 2; end++)
        descriptor_close(&job->request.sockets[end]);
    if (job->reply)
        gpuops__reply__free_unpacked(job->reply, NULL);
    if (job->copies)
        arena_free(job->copies);
    free(job->copies);
    free(job->launches);
    free(job->message);
    free(job->output);
    free(job);
}

void jobs_end_all(gpuops_connection *connection, gpuops_status status, const char *message) {
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link)
        job_end(job, status, message);
}

bool jobs_use_array(const gpuops_array *array, const gpuops_job *job) {
    LIST_FOR_EACH (gpuops_job, earlier, &array->connection->jobs, link) {
        if (earlier == job)
            break;
        if (earlier->array == array)
            return true;
        for (size_t i = 0; i < earlier->count; i++)
            if (earlier->operands[i].array == array)
                return true;
    }
    return false;
}
