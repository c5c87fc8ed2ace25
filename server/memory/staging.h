/* Staging: pinned host memory of the daemon's own, for data that travels inside messages. */
#pragma once

#include "server/memory/allocator.h"
#include "server/memory/array.h"

bool staging_open(struct allocator *allocator, struct error *error);
void staging_close(struct allocator *allocator);
/* Whether staging_alloc would find room now. Others give theirs back as their jobs end. */
bool staging_has_room(const struct account *owner, uint64_t size);
/* It holds other uids' old bytes: whatever is sent from it must have been written first. */
bool staging_alloc(struct account *owner, uint64_t size, struct buffer **buffer,
                   struct error *error);
