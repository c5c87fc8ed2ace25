/* The state machine that moves a connection's jobs on. Nothing here blocks, and nothing sets the
 * connection's error: a failure ends the jobs that it concerns. */
#pragma once

#include "client/lib/connection.h"

/* Sends unsent jobs in order, as far as they go, and connects if they need it. */
void progress_send(gpuops_connection *connection);
/* Takes in replies, starts over if the daemon has gone, and then sends. */
void progress_advance(gpuops_connection *connection);
/* When to advance even if the socket stays silent; 0 for never. */
uint64_t progress_next_attempt(const gpuops_connection *connection);
/* Hangs up by choice. Every unfinished job ends with this status. */
void progress_hang_up(gpuops_connection *connection, gpuops_status status, const char *message);
