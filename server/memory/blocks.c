/* Runs of equal blocks. */
#include "server/memory/blocks.h"

#include "proto/util.h"

/* The first block in [from, end) that is in the wanted state, or `end`. */
static size_t next_block(const uint64_t *taken, size_t from, size_t end, bool want_taken) {
    while (from < end) {
        uint64_t word = (want_taken ? taken[from / 64] : ~taken[from / 64]) >> (from % 64);
        if (word)
            return MIN(from + (size_t)__builtin_ctzll(word), end);
        from = round_up(from + 1, 64);
    }
    return end;
}

bool blocks_find(const uint64_t *taken, size_t total, size_t count, size_t *first) {
    for (size_t start = 0; (start = next_block(taken, start, total, false)) + count <= total;) {
        size_t obstacle = next_block(taken, start, start + count, true);
        if (obstacle == start + count) {
            *first = start;
            return true;
        }
        start = obstacle;
    }
    return false;
}

void blocks_flip(uint64_t *taken, size_t first, size_t count) {
    while (count) {
        size_t here = MIN(count, 64 - first % 64);
        taken[first / 64] ^= (UINT64_MAX >> (64 - here)) << (first % 64);
        first += here;
        count -= here;
    }
}
