/* Runs of equal blocks, handed out first fit from a bitmap. Giving one back cannot fail. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK_BYTES = 256
};

/* `total` is a multiple of 64. */
bool blocks_find(const uint64_t *taken, size_t total, size_t count, size_t *first);
/* Takes a free run, or frees a taken one. */
void blocks_flip(uint64_t *taken, size_t first, size_t count);
