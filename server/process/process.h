/* Starts the daemon's helper programs. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

enum {
    /* Where a helper program finds its socket to the daemon. */
    DAEMON_SOCKET = 3,
};

/* Starts the private program argv[0] in a session of its own, with only the variables of the
 * environment that CUDA needs. It inherits `output` as standard output and error, the other end
 * of *socket as DAEMON_SOCKET, and no other descriptor. */
bool process_start(const char *const argv[], int output, pid_t *pid, int *socket,
                   struct error *error);
