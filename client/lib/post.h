/* The request that does a job's work. */
#pragma once

#include "client/lib/job.h"

/* The job stays unsent if the channel has no room. A failure ends it. */
void job_post(gpuops_job *job);
