/* The device pool: buffers cut from slabs that stay with their uid until they have long been idle.
 */
#pragma once

#include "server/memory/allocator.h"
#include "server/memory/array.h"

struct pool_slab;

/* At a multiple of 256. It may hold the owner's old bytes, and nobody else's. */
bool pool_alloc(struct account *owner, enum purpose purpose, uint64_t size, struct buffer **buffer,
                struct error *error);
/* A slab of arrays that the last daemon exported, whatever the quota. Takes *fd on success. The
 * slab is idle, and may be trimmed, until a buffer is cut from it. */
bool pool_import(struct account *owner, int *fd, uint64_t size, struct pool_slab **slab,
                 struct error *error);
/* The buffer that the last daemon had at that place in the slab. */
bool pool_cut(struct pool_slab *slab, uint64_t offset, uint64_t size, struct buffer **buffer,
              struct error *error);
/* Whether the buffer is the pool's, and has a whole span to itself. */
bool pool_is_whole(const struct buffer *buffer);
/* Keeps such a buffer's slab from being used again: the pool drops the span with the buffer. */
void pool_detach(struct buffer *buffer);
/* Takes a version's reference. A span that can serve again turns idle instead of being freed. */
void pool_retire(struct span *span);
/* A span with one slab of `size` bytes, or with none for 0: a retired one, or else a new one with
 * `reserved` bytes of addresses. */
bool pool_span(struct account *owner, enum purpose purpose, uint64_t size, uint64_t reserved,
               struct span **span, struct error *error);
uint64_t pool_idle_bytes(const struct account *owner);
/* Gives the longest idle slab of `owner` (null: of anyone) back to the driver, if there is one. */
bool pool_trim_one(struct allocator *allocator, const struct account *owner);

bool pool_open(struct allocator *allocator, struct event_base *events, struct error *error);
void pool_close(struct allocator *allocator);
