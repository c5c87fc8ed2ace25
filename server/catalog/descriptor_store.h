/* The keeper: the process that holds the daemon's descriptors, by systemd's protocol for its
 * descriptor store. Without $NOTIFY_SOCKET there is none, and all of this succeeds at once. */
#pragma once

#include "proto/error.h"

enum {
    BARRIER_SECONDS = 30
};

/* A descriptor is known by a slab's id, which is never reused, or by this. */
#define CATALOG_ID 0

struct kept {
    uint64_t id;
    int fd;
};

struct kept_name {
    char text[32];
};
struct kept_name kept_name(uint64_t id);
/* False for a name that kept_name does not give. */
bool kept_name_parse(const char *name, uint64_t *id);

bool keeper_store(uint64_t id, int fd, struct error *error);
void keeper_remove(uint64_t id);
/* Gives a descriptor that becomes readable once the keeper has taken in all that was sent, or -1.
 */
bool keeper_barrier(int *fd, struct error *error);
void keeper_explain_silence(struct error *error);
