/* A version: the memory of a named array, as slabs of its own that the descriptor store holds too.
 *
 * Readers hold `buffer`. Dropping it frees the daemon's mapping; only version_discard also lets
 * the descriptor store's descriptors go. */
#pragma once

#include "server/catalog/catalog_file.h"
#include "server/catalog/descriptor_store.h"
#include "server/memory/array.h"
#include "server/memory/span.h"

struct catalog;

struct version {
    struct buffer buffer;
    struct catalog *catalog;
    uint64_t serial; /* of all this process's versions */
    /* The same slabs at another address. It is held, so that its count includes these readers. */
    struct version *successor;
    size_t slabs_in_store;           /* known to be there, and so fit to be listed in a record */
    struct wait_queue *readers_gone; /* see version_watch */
    bool is_lent;                    /* a client may write to it at any moment */
    bool is_unsent;                  /* see version_send */
    uint64_t ids[MAX_VERSION_SLABS];
};

/* With room for `bytes`. Its span may be a recycled one. */
bool version_new(struct catalog *catalog, struct account *owner, uint64_t bytes,
                 struct version **version, struct error *error);
/* Takes a reference on a span from the pool, also when it fails. */
bool version_adopt(struct catalog *catalog, struct span *span, struct version **version,
                   struct error *error);
/* A new version's slab that is left to a worker goes to the descriptor store only by this call,
 * once it is cleared. Takes null too. */
bool version_send(struct version *version, struct error *error);
/* Of slabs that an earlier daemon had, with ids of 0 unless the descriptor store has them. The
 * descriptors stay the caller's. */
bool version_import(struct catalog *catalog, struct account *owner, const struct slab_record *slabs,
                    const int *fds, size_t count, struct version **version, struct error *error);
/* The same two for a named shared array, whose one slab is a memfd that only clients map. */
bool version_new_shared(struct catalog *catalog, struct account *owner, uint64_t bytes,
                        struct version **version, struct error *error);
bool version_import_shared(struct catalog *catalog, struct account *owner, struct slab_record slab,
                           int fd, struct version **version, struct error *error);

/* Makes room for `bytes` in all, without copying. It may put a successor in *version, also when it
 * fails. */
bool version_grow(struct version **version, uint64_t bytes, struct error *error);

/* Takes a version that no record lists, or null. */
void version_discard(struct version *version);
/* Takes a version, or null, and leaves its slabs with the descriptor store. */
void version_close(struct version *version);

/* A reference for a reader, or null if memory ran out. For `lasts`, see reader_charge_hold. */
struct buffer *version_read(struct version *version, struct account *reader, bool lasts);

static inline bool version_has_readers(const struct version *version) {
    return version->buffer.references > 1 || version->readers_gone;
}

/* Wakes the queue when the last of its readers has ended. Until then, or until version_unwatch, the
 * catalog's own reference is not counted, so readers pay nothing for this. */
void version_watch(struct version *version, struct wait_queue *readers_gone);
void version_unwatch(struct version *version);
