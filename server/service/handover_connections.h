/* All connections as one descriptor: a socket in which their state and their descriptors wait to
 * be received. So they are passed on all or none, and restored at most once. If nobody receives
 * them, they close when that socket does. */
#pragma once

#include "server/net/net.h"

/* With no job running. On success, no connection may be served or closed any more. */
bool connections_pack(struct net *net, bool keeps_all, int *packed, struct error *error);
/* Before any client is served. A connection that cannot be restored is closed, and logged. */
void connections_unpack(struct net *net, int packed);
