/* A snapshot: a named array as it was at one moment, held for a client that reads it in pieces.
 *
 * It counts as a reader of its version, so a set goes to a copy. Appends write only past its end.
 */
#pragma once

#include "server/catalog/catalog.h"

struct snapshot {
    struct link link; /* in the catalog, the newest first */
    struct name_key key;
    uint64_t revision; /* with the key, it identifies the slabs; 0 once it is revoked */
    struct version *version;
    struct array array; /* holds the version; has no buffer once it is revoked */
};

/* Of the entry as it is now. Null if memory ran out. */
struct snapshot *snapshot_take(struct catalog *catalog, const struct entry *entry,
                               struct account *reader);
void snapshot_free(void *object);
/* Ends those that hold the entry's present version, for a set that has no room for a copy. */
void snapshots_revoke(struct catalog *catalog, const struct entry *entry);

/* Handover */

/* Whether the catalog has its slabs, so that they need not be passed on with it. */
bool snapshot_is_current(const struct catalog *catalog, const struct snapshot *snapshot);
/* From the key, revision and type in `saved`, and its slabs unless it was current. It is revoked if
 * they are nowhere. The descriptors stay the caller's. */
struct snapshot *snapshot_restore(struct catalog *catalog, const struct snapshot *saved,
                                  struct account *reader, const struct slab_record *slabs,
                                  const int *fds, size_t count, struct error *error);
