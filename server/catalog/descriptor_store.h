/* The descriptor store: the process that holds the daemon's descriptors, by systemd's protocol for
 * its descriptor store. Without $NOTIFY_SOCKET there is none, and all of this succeeds at once. */
#pragma once

#include "proto/error.h"

enum {
    BARRIER_SECONDS = 30
};

/* A descriptor is known by a slab's id, which is never reused, or by this. */
#define CATALOG_ID 0

struct stored_fd {
    uint64_t id;
    int fd;
};

struct stored_fd_name {
    char text[32];
};
struct stored_fd_name stored_fd_name(uint64_t id);
/* False for a name that stored_fd_name does not give. */
bool stored_fd_name_parse(const char *name, uint64_t *id);

bool descriptor_store_add(uint64_t id, int fd, struct error *error);
void descriptor_store_remove(uint64_t id);
/* Gives a descriptor that becomes readable once the descriptor store has taken in all that was
 * sent, or -1.
 */
bool descriptor_store_barrier(int *fd, struct error *error);
void descriptor_store_explain_silence(struct error *error);
