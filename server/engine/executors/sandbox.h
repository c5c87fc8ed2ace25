/* The executor of users' kernels. */
#pragma once

#include "server/engine/executor.h"
#include "server/sandbox/sandboxes.h"

/* Fill in `launch`, but for its `done`, `deadline_ms` and `text`. The caller frees launch.output.
 */
struct sandbox_work {
    struct sandbox_launch launch;
    uint64_t deadline_ms; /* for the message */
    char **text;          /* set to what the kernel printed, if anything, even if it fails */
    struct job *job;
    struct link link;
};

/* Null if memory ran out. */
struct executor *sandbox_executor_add(struct engine *engine, struct event_base *events);
/* With no job left. Kills the sandboxes, and waits for them. */
void sandbox_executor_remove(struct executor *executor);
struct sandboxes *sandbox_executor_sandboxes(struct executor *executor);

/* A way for a stage to wait. `work` is borrowed until then. */
enum job_state job_run_in_sandbox(struct job *job, struct executor *executor,
                                  struct sandbox_work *work, job_stage *then);
