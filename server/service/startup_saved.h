/* The state folder at start. */
#pragma once

#include "server/requests/server.h"

/* Finds the folder, locks it and reads its manifest. What is wrong with it goes to `failure` if the
 * daemon can do without, and else to the catalog's `trouble`. False if another daemon has it. */
bool open_state_folder(struct server *server, struct error *failure);
/* Once the catalog is restored: loads the saved names that it lacks, and starts the saver. */
bool load_saved_names(struct server *server, struct error *failure, struct error *error);
