/* What is done to named arrays at start. No client is served yet, so these wait for the device. */
#pragma once

#include "server/catalog/catalog.h"
#include "server/requests/server.h"

/* Finishes each `set` that the last daemon committed. */
bool apply_redos(struct server *server, struct error *error);
/* Loads the config's .npy files, but for names that were restored. A failure is logged. */
void load_listed_arrays(struct server *server);
/* One that cannot be opened is logged, and can then only be removed. */
void open_collections(struct server *server);
/* Runs a job of that user's, with a transaction that writes the name unless that is null, to its
 * end. */
bool run_startup_job(struct server *server, struct job *job, uid_t uid, const char *name,
                     job_stage *first);
