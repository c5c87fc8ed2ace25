/* A job's arguments and results, and what follows from the memory that they lie in. */
#pragma once

#include "client/lib/job.h"

/* These set the connection's error. */
bool job_add_argument(gpuops_job *job, const gpuops_value *value);
bool job_add_result(gpuops_job *job, const gpuops_value *value);
/* Once the arguments of a sequence's latest launch are added: gives it what earlier ones wrote to
 * the same memory. */
bool job_link_launch(gpuops_job *job);
/* Copies the caller's structs, so that the job can outlive its call. */
bool job_copy_values(gpuops_job *job);

/* Copies the caller's memory that the job may yet have to send. False if out of memory. */
bool job_copy_inputs(gpuops_job *job);
/* Discards new results and those in the caller's memory, and if `all`, those in host arrays too. */
void job_discard_results(gpuops_job *job, bool all);

/* Whether `job` must not touch its memory before `earlier` has ended. */
bool job_depends_on(const gpuops_job *job, const gpuops_job *earlier);
/* Whether `job` has yet to read what `earlier` will write, by way of the caller's own memory. */
bool job_awaits_callers_memory(const gpuops_job *job, const gpuops_job *earlier);
/* Whether nobody could tell if it ran twice. */
bool job_is_repeatable(const gpuops_job *job);

enum effect {
    EFFECT_NONE,    /* nothing shows once the job is freed */
    EFFECT_PRIVATE, /* it writes a host or device array, or a kernel's variables */
    EFFECT_LASTING, /* it changes a name or a shared array, which others can see */
};
enum effect job_effect(const gpuops_job *job);
