/* Shared memory, and the ring through which the caller's own memory reaches the daemon. */
#pragma once

#include "proto/error.h"

enum {
    MIN_STAGING_BYTES = 32 << 10,
    MAX_STAGING_BYTES = 4 << 20,
};

/* Replies come in order, so space is freed in the order that it was taken. */
struct staging {
    uint8_t *memory;
    size_t size;
    uint64_t region;
    uint64_t head, tail; /* both 0 when empty, so that a repeated job gets the same offsets */
    size_t wanted;
    uint8_t *offered; /* a larger ring that the daemon has yet to accept */
    size_t offered_size;
    bool refused;
};

struct staging_block {
    uint64_t offset;
    uint64_t end; /* taking the block is setting `head`, and the request's staging_end, to this */
};

/* Sealed, touched and mapped. *memfd is set only on success. */
void *shared_memory_new(size_t size, int *memfd, struct error *error);

bool staging_find(const struct staging *staging, size_t size, struct staging_block *block);
void staging_release(struct staging *staging, uint64_t end);
void staging_free(struct staging *staging);
