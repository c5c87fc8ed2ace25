/* The choices made at start: the settings and the backend. */
#pragma once

#include "server/requests/server.h"
#include "server/service/daemon.h"

/* The config file, with the flags over it. */
bool startup_settings(const struct daemon_options *options, struct settings *settings,
                      struct error *error);
/* Limits, signals and the event base. */
bool startup_process(struct event_base **events, struct error *error);
bool startup_backend(const struct settings *settings, struct server *server, struct error *error);
