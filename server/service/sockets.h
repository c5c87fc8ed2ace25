/* The listening sockets: the main one, and one for each tenant. */
#pragma once

#include "server/net/identity.h"
#include "server/net/net.h"

enum socket_role {
    SOCKET_UNNAMED, /* passed in, under a name that does not say */
    SOCKET_MAIN,
    SOCKET_TENANT, /* refuses everyone while the config has no section for it */
};

struct listening_socket {
    int fd;
    enum socket_role role;
    bool is_own; /* the daemon made its file, and removes it */
    struct socket_path path;
};

struct sockets {
    struct listening_socket *each;
    size_t count;
};

/* Takes a socket that was passed in. Its name is from sockets_name, or a service manager's. */
bool sockets_inherit(struct sockets *sockets, const char *name, int fd, struct error *error);
const char *sockets_name(const struct listening_socket *socket);

/* Settles every role, makes the main socket if none was passed in, and sets server->socket. */
bool sockets_find_main(struct sockets *sockets, struct server *server, int *fd,
                       struct error *error);
/* Listens on the tenants' sockets that were passed in. */
bool sockets_watch_tenants(const struct sockets *sockets, struct net *net, struct error *error);
/* Makes and removes tenants' sockets to match the config. A failure is the server's
 * `socket_trouble` until the next call, and stops nothing else. */
void sockets_follow_config(struct sockets *sockets, struct net *net);
/* If the main socket's file is gone, listens on a new one. */
void sockets_renew_main(struct sockets *sockets, struct net *net);
/* Of those that the daemon made. */
void sockets_remove_files(const struct sockets *sockets);
void sockets_free(struct sockets *sockets);
