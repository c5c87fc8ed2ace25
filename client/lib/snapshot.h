/* For a JOB_REQUEST whose reply lists snapshots or new device arrays, with an operand for each. */
#pragma once

#include "client/lib/job.h"

/* The operands hold them until the caller does. */
bool job_adopt_arrays(gpuops_job *job, struct error *error);
/* Hands them to the list in outputs[0]. */
void job_deliver_arrays(gpuops_job *job);
