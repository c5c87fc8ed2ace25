/* Taking a job from unsent to sent, one step at a time. */
#pragma once

#include "client/lib/job.h"

/* Takes the first unsent job as far as it can go without blocking. If it is still unsent, it waits
 * for a reply or for the socket, and the call is to be repeated then. A failure ends the job. */
void job_send(gpuops_job *job);
