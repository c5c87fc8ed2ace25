/* The daemon's life: start, signals, systemd's notifications, the drain, and the way out. */
#pragma once

#include "proto/error.h"

/* From the command line; null where not given. */
struct daemon_options {
    const char *socket, *backend, *device, *config;
    char **argv;
};

/* Serves until told to stop. */
bool daemon_run(const struct daemon_options *options, struct error *error);
