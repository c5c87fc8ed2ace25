/* The choices made at start: the settings, the socket and the backend. */
#pragma once

#include "server/service/daemon.h"
#include "server/service/handover.h"

/* The config file, with the flags over it. */
bool startup_settings(const struct daemon_options *options, struct settings *settings,
                      struct error *error);
/* Limits, signals and the event base. */
bool startup_process(struct event_base **events, struct error *error);
/* Makes a socket unless one was handed over, and sets server->socket either way. */
bool startup_listener(const struct settings *settings, struct handover *handover,
                      struct server *server, struct error *error);
bool startup_backend(const struct settings *settings, struct server *server, struct error *error);
