/* Keeps a forked child from holding its parent's descriptors and shared memory. */
#pragma once

#include <gpuops.h>

/* Held while a descriptor or a shared array comes or goes, so that a fork in another thread finds
 * each where it belongs. */
void fork_lock(void);
void fork_unlock(void);
void close_unforked(int *descriptor);

bool fork_watch(gpuops_connection *connection);
void fork_forget(gpuops_connection *connection);
