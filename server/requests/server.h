/* Everything that a handler can reach. */
#pragma once

#include "server/engine/engine.h"
#include "server/requests/parked.h"

struct server {
    const struct settings *settings;
    struct event_base *events;
    struct backend *backend;
    char backend_reason[600];
    char socket[108];
    struct error socket_trouble; /* has a status while a tenant's socket could not be made */
    uint64_t started_ns;
    struct parked parked;

    struct allocator allocator;
    struct engine engine;
    struct catalog *catalog;
    struct compiler *compiler;
    struct kernels *kernels;
    struct plans *plans;

    struct link clients, loans;
    uint64_t last_client_id;
    struct link spare_requests;
    size_t spare_request_count;
};

/* `settings`, `events` and `backend` are set by the caller, and the rest is zero. */
bool server_open(struct server *server, struct error *error);
/* Has the named arrays that are on loan saved again: one uid's, or with null everyone's. */
void loans_note_writes(struct server *server, const struct account *owner);
bool loans_hold_device_memory(const struct server *server);
/* With no client left. False if memory was leaked. */
bool server_close(struct server *server);
