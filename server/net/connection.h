/* One connection: a socket, maybe a lane, and the client that they carry messages for. */
#pragma once

#include "proto/frame.h"
#include "proto/lane.h"
#include "server/net/net.h"
#include "server/requests/client.h"

/* Bytes that the socket has not taken yet. */
struct outbox {
    uint8_t *bytes;
    size_t start, end, capacity;
};

struct connection {
    /* What every turn looks at comes first. */
    struct link in_active, in_waking;
    struct lane *lane;
    uint32_t next_id, unanswered;
    uint64_t heard_ns;
    bool lane_awake;
    bool must_attend; /* the socket's side has work, or its state has to be brought up to date */
    bool reading, must_close;
    uint32_t spin_ns, yield_ns; /* as last advised */

    struct transport transport;
    struct client *client;
    struct net *net;
    struct link link;
    uint32_t charged_descriptors; /* of the reader's */
    int fd;
    int lane_fd;       /* with a lane: kept for a handover */
    bool is_tenant;    /* its user is the config's for the socket, and not the peer's own */
    bool had_long_job; /* while a handover waited */
    struct event *readable, *writable;
    struct frame_reader reader;
    struct outbox outbox;
    uint64_t buffered_bytes; /* as charged to the account */
};

/* connection.c */
/* Closes a socket that has no connection, and tells its client `why` unless that is null. */
void socket_refuse(int fd, const struct error *why);
/* Whether the config in force gives a connected socket the user that an earlier one gave it. */
bool socket_keeps_its_user(const struct net *net, int fd, bool was_tenant, uid_t uid,
                           struct error *why);
/* Takes the socket. Null if the connection is refused. */
struct connection *connection_open(struct net *net, int fd);
/* Lets its jobs start, or keeps them from it. */
void connection_update_hold(struct connection *connection);
void connection_activate(struct connection *connection);
void connection_attend_soon(struct connection *connection);
void connection_send(struct connection *connection, const struct frame_header *header,
                     const uint8_t *message);
/* Closes it. Unless `why` is null the client is told, if the socket takes that at once. */
void connection_close(struct connection *connection, const struct error *why);
bool connection_takes_requests(const struct connection *connection);
/* Each of these may close the connection, and is false then. */
bool connection_deliver(struct connection *connection, enum route route, const uint8_t *message,
                        size_t size, int descriptor);
bool connection_attend(struct connection *connection);

/* lanes.c */
bool lane_attach(struct transport *transport, int *fd, uint32_t layout, struct error *error);
void lane_detach(struct connection *connection);
void lane_wake_up(struct connection *connection);
/* False if it does not fit a slot. */
bool lane_reply(struct connection *connection, uint32_t id, const uint8_t *reply, size_t size);
void lane_note_socket_write(struct connection *connection);
bool lane_take_request(struct connection *connection);

static inline bool lane_has_request(const struct connection *connection) {
    uint32_t id = connection->next_id;
    return connection->lane && id &&
           atomic_load_explicit(&connection->lane->requests[id % LANE_SLOTS].id,
                                memory_order_acquire) == id;
}
