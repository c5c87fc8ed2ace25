/* Moving large memory in chunks. Each call posts what it can, and is repeated after replies. */
#pragma once

#include "client/lib/job.h"

/* True once every chunk has been posted. A failure ends the job. */
bool job_upload(gpuops_job *job, struct operand *operand, uint64_t array, uint64_t offset);
/* True once every chunk has been asked for. A failure ends the job. */
bool job_download(gpuops_job *job, struct operand *operand);
/* For each job in JOB_DOWNLOADING: asks for more chunks, and ends it after the last. */
void downloads_advance(gpuops_connection *connection);
