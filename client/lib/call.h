/* What the public calls have in common, and the only place where the library waits. */
#pragma once

#include "client/lib/job.h"

/* Every public call that may reach the daemon lies between call_begin and one of the other two. */
void call_begin(gpuops_connection *connection);
gpuops_status call_end(gpuops_connection *connection, bool succeeded);
/* For a call that has no status. It leaves a gpuops_defer to the next one. */
void call_leave(gpuops_connection *connection);
void call_set_timeout(gpuops_connection *connection, int64_t milliseconds);

/* Sleeps until there may be work, but not past `until`, and then advances. False once the call has
 * timed out or been interrupted: `while (!condition) if (!call_wait(...)) return false;` */
bool call_wait(gpuops_connection *connection, uint64_t until);

/* Waits for the job, and hands its outcome to the caller. */
bool call_finish(gpuops_job *job);
/* Does a call's job: waits for it and frees it, or hands it over after gpuops_defer. Null stands
 * for a failure to make it. */
bool call_run(gpuops_job *job);
/* Lets the job outlive the call, and starts it. A failure destroys it. */
bool call_submit(gpuops_job *job);
/* Gives up a job that need not run. If the daemon has it, it may all the same. */
void call_abandon(gpuops_job *job);
/* A `deliver` that gives job->array to the caller. */
void call_deliver_array(gpuops_job *job);

/* A job for one request, which is borrowed for the call. Null on failure. */
gpuops_job *call_request(gpuops_connection *connection, Gpuops__Request *request,
                         gpuops_array *array);
/* A job that runs a program, which may be null for a failure to make it. Null on failure. */
gpuops_job *call_program(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                         gpuops_value *results, size_t result_count,
                         const gpuops_job_options *options);
/* A `deliver` for a program whose last line the library wrote, below job->filter_lines of the
 * caller's. A position there would mean nothing to the caller. */
void call_drop_own_position(gpuops_job *job);
/* Like call_program, for a job that sets or reads a module's variables, and for a sequence. */
gpuops_job *call_module(gpuops_program *module, const gpuops_value *values, size_t count,
                        bool reads);
gpuops_job *call_sequence(gpuops_connection *connection, const gpuops_launch *launches,
                          size_t count, const gpuops_job_options *options);
