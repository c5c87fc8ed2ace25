/* Which bytes of an array a data file does not have yet: some blocks, and all from an offset on. A
 * zeroed one says that all are dirty. */
#pragma once

#include "server/catalog/data_file.h"

struct dirty {
    uint64_t tail; /* all from here on is dirty */
    uint64_t *bits;
    uint32_t shift, word_count, block_count;
};

/* What was dirty at one moment. Its bytes are laid out packed: whole blocks, and then the tail. */
struct selection {
    int64_t *blocks;
    uint32_t shift, block_count;
    uint64_t tail, array_bytes;
};

/* These cannot fail: with no memory, they mark more. */
void dirty_mark(struct dirty *dirty, uint64_t offset, uint64_t size);
void dirty_mark_tail(struct dirty *dirty, uint64_t offset);
/* Leaves the array clean. The caller frees the selection's blocks. */
struct selection dirty_take(struct dirty *dirty, uint64_t array_bytes);
void dirty_put_back(struct dirty *dirty, const struct selection *selection);

uint64_t dirty_bytes(const struct dirty *dirty, uint64_t array_bytes);

static inline uint64_t selection_block_bytes(const struct selection *selection) {
    return (uint64_t)selection->block_count << selection->shift;
}

static inline uint64_t selection_bytes(const struct selection *selection) {
    return selection_block_bytes(selection) + selection->array_bytes - selection->tail;
}

/* Writes `size` of the packed bytes, from `start` on, as extents. It splits no block. */
bool selection_write(const struct selection *selection, uint64_t start, const uint8_t *bytes,
                     uint64_t size, struct extent_writer *writer);
