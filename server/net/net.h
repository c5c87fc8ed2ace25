/* The transport: listening sockets, their connections, and their lanes. */
#pragma once

#include "server/requests/saved.h"

/* Which connections start no job, while a handover waits for those that run. */
enum holding {
    HOLDING_NONE,
    HOLDING_LONG, /* those that had a job of over 1 ms running whenever this was chosen */
    HOLDING_ALL,
};

struct net {
    struct server *server;
    struct link listeners;
    struct event *backoff;
    struct link connections;
    struct link active; /* looked at every turn: those with an awake lane, or with work left */
    struct link waking; /* those with a reply in the lane, whose clients may be asleep */
    uint32_t awake_lanes, cores;
    uint64_t keeps_core_until_ns;
    enum holding holding;
    bool paused;           /* reads no further request */
    bool had_socket_event; /* since the last turn */
};

/* Makes the socket, replacing a stale one but never one that a daemon listens on. */
bool listener_create(const char *path, mode_t mode, int *fd, struct error *error);
/* While the socket is still open: removes its files, unless they are another daemon's by now. */
void listener_remove(const char *path);
/* Whether the path leads to a socket that this process listens on. */
bool listener_is_at(const char *path);
bool listener_set_mode(const char *path, mode_t mode, struct error *error);

/* Borrows `listener`, which may be -1. */
bool net_open(struct net *net, struct server *server, int listener, struct error *error);
/* Borrows `fd`. One that is for a tenant refuses everyone while the config names none for it. */
bool net_add_listener(struct net *net, int fd, bool is_for_tenant, struct error *error);
void net_remove_listener(struct net *net, int fd);
/* Makes `fd` a copy of `fresh`. */
void net_replace_listener(struct net *net, int fd, int fresh);
/* After a reload: closes the connections whose socket is now another user's, or nobody's, and gives
 * the others their tenant's groups. */
void net_review_tenants(struct net *net);
/* Serves a connected socket, which it takes. */
void net_adopt(struct net *net, int fd);
/* True if something happened. */
bool net_turn(struct net *net);
/* Now and then, while clients take turns on the cores, gives a turn to those on this one. */
void net_share_core(struct net *net);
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

/* Requests are still read, and a Cancel is answered. */
void net_hold_jobs(struct net *net, enum holding holding);
/* HOLDING_LONG no longer applies to those whose job has ended. */
void net_release_idle(struct net *net);
/* Whether a connection that HOLDING_LONG applies to has a job running. */
bool net_has_long_jobs(const struct net *net);
/* With no job running: fills in saved->connections. If one cannot be saved it is dismissed, or with
 * `keeps_all` this fails. */
bool net_save(struct net *net, bool keeps_all, struct saving *saving,
              Gpuops__SavedConnections *saved);
/* Dismisses the connection if it cannot be restored. */
void net_restore(struct net *net, const Gpuops__SavedConnection *saved,
                 struct restoring *restoring);
