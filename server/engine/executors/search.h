/* Circular scans: searches of the same rows share each pass over them. */
#pragma once

#include "server/engine/engine.h"

bool scans_open(struct engine *engine, struct scans **scans, struct error *error);
void scans_close(struct scans *scans);

/* Takes a job that has reached a search. Ends with `return job_park(job, "search", ..., then)`, and
 * calls job_resume once the results are written; or fails the job. `step` and `buffers` stay valid
 * until then, and earlier steps have finished. */
enum job_state scans_join(struct scans *scans, struct job *job, const struct search_step *step,
                          const uint64_t *buffers, job_stage *then);
/* Called every turn while scans_are_busy. Launches only if engine_may_launch. True if something
 * happened. Once engine->fatal_error has a status it fails every job with that, at once. */
bool scans_turn(struct scans *scans);
bool scans_are_busy(const struct scans *scans);
