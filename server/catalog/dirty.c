/* A bitmap of dirty blocks. */
#include "server/catalog/dirty.h"

#include "proto/util.h"

enum {
    LEAST_SHIFT = 8,
    /* Blocks grow with the array, so that its bitmap is quick to search. */
    MOST_BLOCKS = 1 << 20,
};

/* The tail only moves down while any block is marked, so a bitmap need not grow then. */
static bool cover(struct dirty *dirty) {
    if (dirty->tail <= (uint64_t)dirty->word_count * 64 << dirty->shift)
        return true;
    uint64_t bytes = dirty->tail + dirty->tail / 8;
    for (dirty->shift = LEAST_SHIFT; dirty->tail >> dirty->shift > MOST_BLOCKS;)
        dirty->shift++;
    dirty->word_count = (uint32_t)divide_up(bytes, 64ULL << dirty->shift);
    free(dirty->bits);
    if (!(dirty->bits = calloc(dirty->word_count, sizeof *dirty->bits)))
        dirty->word_count = 0;
    return dirty->bits;
}

void dirty_mark(struct dirty *dirty, uint64_t offset, uint64_t size) {
    if (offset >= dirty->tail || !size)
        return;
    if (!cover(dirty)) {
        dirty->tail = offset;
        return;
    }
    uint64_t last = (MIN(offset + size, dirty->tail) - 1) >> dirty->shift;
    for (uint64_t block = offset >> dirty->shift; block <= last; block++) {
        dirty->block_count += !(dirty->bits[block / 64] >> block % 64 & 1);
        dirty->bits[block / 64] |= 1ULL << block % 64;
    }
}

void dirty_mark_tail(struct dirty *dirty, uint64_t offset) {
    dirty->tail = MIN(dirty->tail, offset);
}

struct selection dirty_take(struct dirty *dirty, uint64_t array_bytes) {
    struct selection taken = {
        .shift = dirty->shift, .tail = MIN(dirty->tail, array_bytes), .array_bytes = array_bytes};
    if (dirty->block_count && !(taken.blocks = malloc(dirty->block_count * sizeof *taken.blocks)))
        taken.tail = 0;
    for (uint64_t *word = dirty->bits; dirty->block_count; word++)
        for (; *word; *word &= *word - 1, dirty->block_count--) {
            uint64_t block = (uint64_t)(word - dirty->bits) * 64 + (uint64_t)__builtin_ctzll(*word);
            if (taken.blocks && block << taken.shift < taken.tail)
                taken.blocks[taken.block_count++] = (int64_t)block;
        }
    dirty->tail = array_bytes;
    return taken;
}

void dirty_put_back(struct dirty *dirty, const struct selection *selection) {
    dirty_mark_tail(dirty, selection->tail);
    for (uint32_t i = 0; i < selection->block_count; i++)
        dirty_mark(dirty, (uint64_t)selection->blocks[i] << selection->shift,
                   1ULL << selection->shift);
}

uint64_t dirty_bytes(const struct dirty *dirty, uint64_t array_bytes) {
    return MIN(array_bytes, ((uint64_t)dirty->block_count << dirty->shift) + array_bytes -
                                MIN(dirty->tail, array_bytes));
}

bool selection_write(const struct selection *selection, uint64_t start, const uint8_t *bytes,
                     uint64_t size, struct extent_writer *writer) {
    uint64_t at = start, end = start + size, blocks_end = selection_block_bytes(selection);
    while (at < MIN(end, blocks_end)) {
        const int64_t *block = &selection->blocks[at >> selection->shift];
        uint64_t count = 1, offset = (uint64_t)*block << selection->shift;
        while (at + (count << selection->shift) < MIN(end, blocks_end) &&
               block[count] == *block + (int64_t)count)
            count++;
        if (!extents_write(writer, offset, bytes + (at - start),
                           MIN(count << selection->shift, selection->array_bytes - offset)))
            return false;
        at += count << selection->shift;
    }
    return at == end ||
           extents_write(writer, selection->tail + at - blocks_end, bytes + (at - start), end - at);
}
