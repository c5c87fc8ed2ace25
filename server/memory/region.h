/* A region: a client's sealed memfd, which the device reads and writes in place. */
#pragma once

#include "server/memory/array.h"
#include "server/memory/span.h"

/* Checks that a client's descriptor is memory that cannot be cut short under a mapping. */
bool sealed_memory_size(int fd, uint64_t *size, struct error *error);
/* Maps a memfd (with -1: new private memory) at a multiple of HOST_PIECE_BYTES. Null sets errno. */
void *map_in_pieces(int fd, uint64_t size);

/* Takes *fd on success. Steps may use the buffer once it is registered. */
bool region_open(struct account *owner, int *fd, struct buffer **buffer, struct error *error);
/* Maps the next piece's pages, many with each fault; the driver would take one fault for each. */
void region_touch_piece(struct buffer *buffer);
/* One piece a call, since the driver blocks everyone meanwhile. */
bool region_register_piece(struct buffer *buffer, struct error *error);
static inline bool region_is_registered(const struct buffer *buffer) {
    return buffer->span->size == buffer->size;
}

/* Unregisters one piece of a dying region. The device must be drained. */
void region_reclaim_piece(struct allocator *allocator);
