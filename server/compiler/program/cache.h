/* The disk cache of outcomes: a file for each, named by its key. Several processes use it at once.
 * It is only ever a shortcut, so a damaged entry is a miss and a failed write is ignored. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct digest {
    uint8_t bytes[32];
};

/* Makes *digest depend on these bytes too. */
void digest_add(struct digest *digest, const void *bytes, size_t size);

/* Makes the folder if need be. Gives -1 unless it is this user's, and nobody else may write it. */
int cache_open(const char *path);
/* For the caller to free; or null. */
char *cache_find(int folder, const struct digest *key, size_t *size);
void cache_add(int folder, const struct digest *key, const char *bytes, size_t size);
/* Removes the least recently used entries until the rest fit. */
void cache_trim(int folder, uint64_t limit);
