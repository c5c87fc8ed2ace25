/* The daemon's state for users' kernels: sandboxes, and who may use them. */
#pragma once

#include "server/engine/executors/sandbox.h"
#include "server/requests/client.h"

struct kernels {
    struct executor *executor;
    struct sandboxes *sandboxes;
};

/* Sets server->kernels. The allocator, the engine and the compiler are open. */
bool kernels_open(struct server *server, struct error *error);
/* Ends and reaps every sandbox and unmaps what it mapped. Also called before the daemon's `exec`.
 */
void kernels_close(struct server *server);
size_t kernels_sandbox_count(const struct server *server);
/* Has every sandbox save its variables and exit, which takes turns of the event loop. */
void kernels_end_sandboxes(struct server *server);

/* Whether the operator's settings, as they are now, let the client compile such a source. */
bool kernel_source_is_permitted(const struct client *client, bool trusted, struct error *error);
/* Whether this backend, and the operator's settings as they are now, let the client launch one. */
bool kernel_is_permitted(const struct client *client, bool trusted, struct error *error);
