/* Who is at the other end of a socket. */
#pragma once

#include "server/memory/allocator.h"

/* Empty unless it is a Unix socket with a path. An accepted socket has its listener's. */
struct socket_path {
    char text[sizeof((struct tenant){0}.socket)];
};
struct socket_path socket_path(int fd);

/* Whose socket it is, or came from; null if the config gives it to nobody. */
const struct tenant *tenant_of(const struct settings *settings, int fd);
/* The tenant's user and groups, or with null the peer's own. The caller frees who->groups. */
bool identify(const struct settings *settings, const struct tenant *tenant, int fd,
              struct identity *who, struct error *error);
