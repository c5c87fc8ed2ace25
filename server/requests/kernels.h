/* The daemon's state for users' kernels: sandboxes and trusted modules. */
#pragma once

#include "server/requests/server.h"

/* Sets server->kernels. The allocator, the engine and the compiler are open. */
bool kernels_open(struct server *server, struct error *error);
/* Ends and reaps every sandbox and returns its loans. Also called before the daemon's `exec`. */
void kernels_close(struct server *server);
size_t kernels_sandbox_count(const struct server *server);

struct client;
/* Frees what is left of kernels that the client has released, but for the `keep` newest. */
void kernels_release_owners(struct client *client, size_t keep);
