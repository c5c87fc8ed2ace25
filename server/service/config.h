/* The config file: `key = value` lines, then [user NAME] and [array NAME] sections. */
#pragma once

#include "proto/error.h"
#include "server/base/settings.h"

/* With a null path, the defaults. An error names the file and the line. */
bool config_load(const char *path, struct settings *settings, struct error *error);
/* Sets one of the top-level keys, as a flag does. */
bool config_set(struct settings *settings, const char *name, const char *value,
                struct error *error);
/* Takes from `fresh` all that may change while the daemon runs. */
void config_reload(struct settings *settings, const struct settings *fresh);
