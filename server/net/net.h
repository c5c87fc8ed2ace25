/* The transport: a listening socket, its connections, and their lanes. */
#pragma once

#include "server/requests/server.h"

struct net {
    struct server *server;
    struct event *listening, *backoff;
    struct link connections;
    struct link active; /* looked at every turn: those with an awake lane, or with work left */
    struct link waking; /* those with a reply in the lane, whose clients may be asleep */
    uint32_t awake_lanes, cores;
    bool paused;  /* reads no further request */
    bool stirred; /* a socket has had something to say since the last turn */
};

/* Makes the socket, replacing a stale one but never one that a daemon listens on. */
bool listener_create(const char *path, mode_t mode, int *fd, struct error *error);
/* Removes what listener_create left in the file system. */
void listener_remove(const char *path);

/* Borrows `listener`, which may be -1. */
bool net_open(struct net *net, struct server *server, int listener, struct error *error);
/* Serves a connected socket, which it takes. */
void net_adopt(struct net *net, int fd);
/* True if something happened. */
bool net_turn(struct net *net);
/* Tells lanes to ring the doorbell from now on. False if there turns out to be work after all. */
bool net_prepare_to_sleep(struct net *net);
/* Stops, or goes on, taking connections and requests. */
void net_pause(struct net *net, bool paused);
/* Whether replies still wait for clients to take them. */
bool net_has_unsent(const struct net *net);
/* Closes every connection. One with no job running is told `why`, and that its other requests never
 * ran. */
void net_dismiss(struct net *net, const char *why);
void net_close(struct net *net);
