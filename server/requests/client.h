/* A client: one connection as the handlers see it, with its handles and jobs and no transport. */
#pragma once

#include "proto/limits.h"
#include "server/requests/server.h"

enum route {
    ROUTE_SOCKET,
    ROUTE_LANE,
};

/* How a client's messages travel. */
struct transport {
    /* `route` is what came with the request. */
    void (*send)(struct transport *transport, uint32_t id, int route, const uint8_t *reply,
                 size_t size);
    /* Takes *fd on success. */
    bool (*open_lane)(struct transport *transport, int *fd, uint32_t layout, struct error *error);
    /* The lane's, or null. A reply may be packed in its slot, and then be sent from there. */
    struct lane_slot *reply_slots;
};

enum handle_kind {
    HANDLE_ARRAY,      /* struct array */
    HANDLE_REGION,     /* struct buffer */
    HANDLE_EXPRESSION, /* struct program */
    HANDLE_KERNEL,
    HANDLE_SNAPSHOT,
    HANDLE_KIND_COUNT,
};

struct handle {
    uint64_t id;
    enum handle_kind kind;
    void *object;
    void (*drop)(void *object);
    UT_hash_handle hh;
};

enum {
    RECENT_HANDLES = 16
};

struct client {
    struct job_queue queue;
    struct server *server;
    struct transport *transport; /* null once the connection has closed */
    uint64_t requests, request_ns;
    uint64_t queued_bytes;
    bool greeted, closing;
    bool has_twin_regions; /* of one memfd, so addresses do not show which of its jobs conflict */
    /* By the id's low bits, or null. A look-up in `handles` reads five cache lines. */
    struct handle *recent_handles[RECENT_HANDLES];

    struct link link;
    uint64_t id;
    struct identity who;
    struct account *account;
    char label[MAX_LABEL_LENGTH + 1];
    struct handle *handles;
    struct kernel *owners; /* of its kernels' variables, the newest first */
    uint64_t last_handle;
    uint32_t handle_counts[HANDLE_KIND_COUNT];
    uint64_t device_bytes, pinned_bytes;
};

/* Takes who->groups on success. */
bool client_open(struct server *server, const struct identity *who, struct transport *transport,
                 struct client **client, struct error *error);
/* Cancels its jobs. It goes once they have ended. */
void client_close(struct client *client);
void client_stop_jobs(struct client *client);
/* Frees a closed client that has no job left. */
void client_settle(struct client *client);

/* One message, which need not outlive the call. Takes `descriptor` (or -1). Every request gets one
 * reply, maybe inside this call; false means that there was no memory even for that. */
bool client_request(struct client *client, uint32_t id, int route, const uint8_t *message,
                    size_t size, int descriptor);

/* On success the client owns `object`, and calls `drop` on release. A handle cannot go away while
 * one of the client's jobs runs, unless that job releases it. */
bool handle_add(struct client *client, enum handle_kind kind, void *object,
                void (*drop)(void *object), uint64_t *handle, struct error *error);
/* Adds a copy of `array`, with a reference of its own. */
bool handle_add_array(struct client *client, const struct array *array, uint64_t *handle,
                      struct error *error);
/* Likewise with a reference of its own. */
bool handle_add_region_buffer(struct client *client, struct buffer *region, uint64_t *handle,
                              struct error *error);
/* Null, with the error set, unless there is such a handle of that kind. */
void *handle_find(struct client *client, enum handle_kind kind, uint64_t id, struct error *error);
bool handle_release(struct client *client, uint64_t handle);
void handles_release_all(struct client *client);
