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
/* Ready jobs, and retries that are due. */
bool jobs_turn(struct engine *engine);
void deadlines_expire(evutil_socket_t unused, short what, void *context);

/* execution.c */
void execution_end(struct job *job);
/* Whether the job has slices to launch before its executable ends or comes to a search. */
static inline bool execution_has_slices(const struct execution *execution) {
    return execution->step < execution->executable->count &&
           execution->executable->prepared[execution->step];
}

/* express.c */
enum job_state express_start(struct job *job, job_stage *then);
bool express_turn(struct engine *engine, bool may_stay);

/* queues.c */
enum job_state queues_start(struct job *job, job_stage *then);
bool queues_turn(struct engine *engine);
bool queues_are_idle(const struct engine *engine);
void queues_abandon(struct engine *engine);

/* shares.c: which uid, and which of its connections, is next on the bulk queue */
struct share *share_of(struct engine *engine, uid_t uid);
void shares_free(struct engine *engine);
void shares_enqueue(struct job *job);
void shares_dequeue(struct job *job);
/* Null if nothing waits, or if the place is kept for a uid that is behind and about to be back. */
struct job *shares_pick(struct engine *engine);
struct job *shares_any_waiting(struct engine *engine);
/* A bulk flight is charged its estimate at once, so that the next pick knows of it. */
void shares_launched(struct job *job, uint64_t estimate_ns);
void shares_landed(struct job *job, uint64_t estimate_ns, uint64_t actual_ns);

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
