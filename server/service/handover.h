/* What one daemon leaves to the next: the listening sockets, the named arrays and the connections.
 * They come from systemd (socket activation, the descriptor store) or across the daemon's own
 * `exec`. */
#pragma once

#include "server/service/sockets.h"

struct handover {
    struct sockets sockets;
    int config;      /* a copy of the last good config file, or -1 */
    int connections; /* packed (see handover_connections.h), or -1 */
    int parking;     /* a parking record (see parking_record.h), or -1 */
    struct inheritance *inheritance;
};

/* First thing at start: takes over the descriptors that were passed in. */
bool handover_receive(struct handover *handover, struct error *error);
/* Before any client is served: restores the catalog, and keeps it stored from now on.
 * With `loads_files` it also loads the config's arrays. A catalog that cannot be restored is left
 * as it is: see its `trouble`. */
bool handover_restore(struct handover *handover, struct server *server, bool loads_files,
                      struct error *error);
/* Last thing at start, so that a start that fails leaves them in the descriptor store. */
void handover_restore_connections(struct handover *handover, struct net *net);
/* With no job running. After that the daemon serves nobody, unless this logs why and is false. */
bool handover_pack_connections(struct handover *handover, struct net *net);
/* Whether a service manager keeps descriptors for a daemon in another process. */
bool handover_has_store(void);
/* Leaves the packed connections there. */
bool handover_store_connections(const struct handover *handover, struct error *error);
/* Copies a config file that was just found good, in case the next daemon finds it bad. */
void handover_keep_config(struct handover *handover, const char *path);
/* Whether the program is still there to be executed. */
bool handover_is_possible(const struct handover *handover, struct error *error);
/* With no job running and no sandbox left, maybe after a fatal error. Returns only if it fails. */
void handover_exec(struct handover *handover, const struct server *server, char **argv,
                   struct error *error);
/* After the server has closed. */
void handover_free(struct handover *handover);
