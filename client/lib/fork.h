/* Keeps a forked child from holding its parent's connections. */
#pragma once

#include <gpuops.h>

bool fork_watch(gpuops_connection *connection);
void fork_forget(gpuops_connection *connection);
