/* Staging memory, registered once at start. */
#include "server/memory/staging.h"

#include "proto/limits.h"
#include "server/memory/blocks.h"
#include "server/memory/region.h"

#include <sys/mman.h>

enum {
    STAGING_BYTES = 32 << 20,
    STAGING_BLOCKS = STAGING_BYTES / BLOCK_BYTES,
    /* Enough for any one request. */
    BYTES_FOR_EACH_UID = 3 * MAX_INLINE_BYTES,
    /* What a uid may hold of the reserve, which keeps small requests going beside large ones. */
    RESERVE_FOR_EACH_UID = 64 << 10,
};

enum part {
    PART_RESERVE,
    PART_REPORTS,
    PART_COMMON,
    PART_COUNT,
};

static const size_t part_starts[PART_COUNT + 1] = {0, (3 << 20) / BLOCK_BYTES,
                                                   (4 << 20) / BLOCK_BYTES, STAGING_BLOCKS};

struct staging {
    char *memory;
    size_t registered;
    struct wait_queue room;
    uint64_t wait_count;
    bool others_had_the_room; /* why the last refusal came */
    const void *first_in_line;
    const struct account *first_in_line_owner;
    uint64_t taken[STAGING_BLOCKS / 64];
};

struct staged {
    struct buffer buffer;
    struct account *owner;
    enum part part;
    size_t first, blocks;
    uint64_t earlier_wait_count;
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

static bool find_room(const struct staging *staging, enum part part, size_t blocks, size_t *first) {
    size_t start = part_starts[part];
    if (!blocks_find(staging->taken + start / 64, part_starts[part + 1] - start, blocks, first))
        return false;
    *first += start;
    return true;
}

static void tally(const struct staged *staged, int64_t sign) {
    struct account *owner = staged->owner;
    uint64_t bytes = (uint64_t)sign * staged->blocks * BLOCK_BYTES;
    blocks_flip(owner->allocator->staging->taken, staged->first, staged->blocks);
    if (staged->part == PART_COMMON)
        owner->staged_bytes += bytes;
    if (staged->part == PART_RESERVE)
        owner->staged_reserve_bytes += bytes;
}

static void give_back(struct buffer *buffer) {
    struct staged *staged = CONTAINER_OF(buffer, struct staged, buffer);
    struct staging *staging = staged->owner->allocator->staging;
    tally(staged, -1);
    /* Those that found no room before this was taken would find none now. Waking them anyway would
     * let two requests that each get half of what they need wake each other for ever. */
    if (staged->earlier_wait_count != staging->wait_count)
        wait_queue_wake(&staging->room);
    free(staged);
}

static bool take(struct account *owner, enum part part, size_t first, uint64_t size,
                 struct buffer **buffer, struct error *error) {
    const struct staging *staging = owner->allocator->staging;
    struct staged *staged = malloc(sizeof *staged);
    if (!staged)
        return fail_no_memory(error);
    uint64_t address = (uintptr_t)staging->memory + first * BLOCK_BYTES;
    *staged = (struct staged){.buffer = {1, true, address, size, NULL, give_back},
                              .owner = owner,
                              .part = part,
                              .first = first,
                              .blocks = divide_up(MAX(size, 1), BLOCK_BYTES),
                              .earlier_wait_count = staging->wait_count};
    tally(staged, 1);
    *buffer = &staged->buffer;
    return true;
}

bool staging_alloc(struct account *owner, uint64_t size, struct buffer **buffer,
                   struct error *error) {
    struct staging *staging = owner->allocator->staging;
    *buffer = NULL;
    if (size > BYTES_FOR_EACH_UID)
        return fail(error, GPUOPS_LIMIT, "no room for %s in the daemon's staging memory",
                    size_text(size).text);
    size_t blocks = divide_up(MAX(size, 1), BLOCK_BYTES), bytes = blocks * BLOCK_BYTES, first;
    if (owner->staged_reserve_bytes + bytes <= RESERVE_FOR_EACH_UID &&
        find_room(staging, PART_RESERVE, blocks, &first))
        return take(owner, PART_RESERVE, first, size, buffer, error);
    bool is_within_limit = owner->staged_bytes + bytes <= BYTES_FOR_EACH_UID;
    bool has_turn = !staging->first_in_line || staging->first_in_line_owner == owner;
    if (is_within_limit && has_turn && find_room(staging, PART_COMMON, blocks, &first))
        return take(owner, PART_COMMON, first, size, buffer, error);
    staging->others_had_the_room = is_within_limit;
    return true;
}

bool staging_alloc_report(struct account *owner, struct buffer **buffer, struct error *error) {
    size_t first;
    *buffer = NULL;
    return !find_room(owner->allocator->staging, PART_REPORTS, 1, &first) ||
           take(owner, PART_REPORTS, first, sizeof(struct step_report), buffer, error);
}

struct wait_queue *staging_queue(struct allocator *allocator) {
    allocator->staging->wait_count++;
    return &allocator->staging->room;
}

void staging_join_line(struct account *owner, const void *waiter) {
    struct staging *staging = owner->allocator->staging;
    if (staging->first_in_line || !staging->others_had_the_room)
        return;
    staging->first_in_line = waiter;
    staging->first_in_line_owner = owner;
}

void staging_leave_line(struct allocator *allocator, const void *waiter) {
    struct staging *staging = allocator->staging;
    if (staging->first_in_line != waiter)
        return;
    staging->first_in_line = NULL;
    wait_queue_wake(&staging->room);
}
