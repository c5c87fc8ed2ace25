/* What the engine's files ask of each other. */
#pragma once

#include "server/engine/engine.h"

static inline struct job *first_job(struct link *list) {
    return LIST_FIRST(list, struct job, link);
}

/* job.c */
enum job_state job_wait_in(struct job *job, struct link *list, const char *reason, job_stage *then);
/* Takes the job out of its list and runs its next stage, or ends it. */
void job_advance(struct job *job);
/* Advances the jobs that are ready. */
bool jobs_turn(struct engine *engine);
void deadlines_expire(evutil_socket_t unused, short what, void *context);
/* Releases what the job's run of an executable holds, if it has one. */
void execution_end(struct job *job);

/* deferred.c */
bool deferred_calls_turn(struct engine *engine);
bool deferred_calls_are_waiting(const struct engine *engine);

/* jit.c */
struct jit *jit_new(struct engine *engine, struct compiler *compiler);
void jit_free(struct jit *jit);
/* Starts compiling what the executable lacks, if it deserves that. */
void jit_consider(struct jit *jit, struct executable *executable);
/* For `tier = fused`. Sets *compiled to the queue to wait in, or to null if every kernel is loaded.
 * Fails if one cannot be had. */
bool jit_require(struct jit *jit, struct executable *executable, struct wait_queue **compiled,
                 struct error *error);
bool jit_has_images(const struct jit *jit);
/* The device must be drained. */
void jit_load_one(struct jit *jit);
