/* Which variables of kernels' sources have changed. Every load names them, so that a daemon which
 * no longer has their values, after a crash, a stop or a fork, refuses to run without them. */
#pragma once

#include "client/lib/connection.h"

/* These two are false if memory ran out. */

/* Points the request at the names, which last as long as the connection. */
bool variables_recall(gpuops_connection *connection, Gpuops__LoadKernel *load);
/* Takes names from a launch's reply. */
bool variables_note(gpuops_connection *connection, const Gpuops__LoadKernel *load,
                    char *const *names, size_t count);
void variables_forget_all(gpuops_connection *connection);
