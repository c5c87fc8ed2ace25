/* Staging memory, registered once at start. */
#include "server/memory/staging.h"

#include "proto/limits.h"
#include "server/memory/blocks.h"
#include "server/memory/region.h"

#include <sys/mman.h>

enum {
    STAGING_BYTES = 32 << 20,
    STAGING_BLOCKS = STAGING_BYTES / BLOCK_BYTES,
    /* Enough for any one request, and never so much that other uids have to wait for this one. */
    BYTES_FOR_EACH_UID = 3 * MAX_INLINE_BYTES,
};

struct staging {
    char *memory;
    size_t registered;
    uint64_t taken[STAGING_BLOCKS / 64];
};

struct staged {
    struct buffer buffer;
    struct account *owner;
    size_t first, blocks;
};

bool staging_open(struct allocator *allocator, struct error *error) {
    struct staging *staging = allocator->staging = calloc(1, sizeof *staging);
    if (!staging || !(staging->memory = map_in_pieces(-1, STAGING_BYTES)))
        return fail_no_memory(error);
    for (; staging->registered < STAGING_BYTES; staging->registered += HOST_PIECE_BYTES)
        if (!allocator->backend->ops->host_register(
                allocator->backend, staging->memory + staging->registered, HOST_PIECE_BYTES, error))
            return false;
    return true;
}

void staging_close(struct allocator *allocator) {
    struct staging *staging = allocator->staging;
    if (staging && staging->memory) {
        for (size_t at = 0; at < staging->registered; at += HOST_PIECE_BYTES)
            allocator->backend->ops->host_unregister(allocator->backend, staging->memory + at);
        munmap(staging->memory, STAGING_BYTES);
    }
    free(staging);
}

static bool find_room(const struct account *owner, size_t blocks, size_t *first) {
    return owner->staged_bytes + blocks * BLOCK_BYTES <= BYTES_FOR_EACH_UID &&
           blocks_find(owner->allocator->staging->taken, STAGING_BLOCKS, blocks, first);
}

bool staging_has_room(const struct account *owner, uint64_t size) {
    size_t first;
    return find_room(owner, divide_up(MAX(size, 1), BLOCK_BYTES), &first);
}

static void give_back(struct buffer *buffer) {
    struct staged *staged = CONTAINER_OF(buffer, struct staged, buffer);
    blocks_flip(staged->owner->allocator->staging->taken, staged->first, staged->blocks);
    staged->owner->staged_bytes -= staged->blocks * BLOCK_BYTES;
    free(staged);
}

bool staging_alloc(struct account *owner, uint64_t size, struct buffer **buffer,
                   struct error *error) {
    struct staging *staging = owner->allocator->staging;
    size_t blocks = divide_up(MAX(size, 1), BLOCK_BYTES), first;
    if (!find_room(owner, blocks, &first))
        return fail(error, GPUOPS_NO_MEMORY, "no room for %s in the daemon's staging memory",
                    size_text(size).text);
    struct staged *staged = malloc(sizeof *staged);
    if (!staged)
        return fail_no_memory(error);
    blocks_flip(staging->taken, first, blocks);
    owner->staged_bytes += blocks * BLOCK_BYTES;
    uint64_t address = (uintptr_t)staging->memory + first * BLOCK_BYTES;
    *staged = (struct staged){{1, true, address, size, NULL, give_back}, owner, first, blocks};
    *buffer = &staged->buffer;
    return true;
}
