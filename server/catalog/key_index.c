/* Open addressing with linear probing, at most half full. A key keeps its slot when it is deleted.
 */
#include "server/catalog/key_index.h"

#include "proto/util.h"

#include <sys/random.h>

enum {
    SLOTS_FOR_EACH_ROW = 2,
    LEAST_ROWS = 256,
};

static const uint32_t DELETED = 1U << 31;

static uint64_t bytes_for(const struct key_index *index, int64_t rows) {
    return (uint64_t)rows * (index->width + SLOTS_FOR_EACH_ROW * sizeof *index->slots);
}

struct key_index *key_index_new(struct account *owner, size_t width) {
    uint64_t secret;
    struct key_index *index =
        getrandom(&secret, sizeof secret, 0) == sizeof secret ? malloc(sizeof *index) : NULL;
    if (index)
        *index = (struct key_index){.owner = owner, .width = width, .multiplier = secret | 1};
    return index;
}

void key_index_free(struct key_index *index) {
    if (!index)
        return;
    account_refund(index->owner, RESOURCE_PINNED, bytes_for(index, index->reserved));
    free(index->keys);
    free(index->slots);
    free(index);
}

bool key_index_reserve(struct key_index *index, int64_t rows, struct error *error) {
    if (index->reserved && rows <= index->reserved)
        return true;
    int64_t least = MAX(rows, 1), wanted = MIN(MAX(rows + rows / 2, LEAST_ROWS), MAX_INDEXED_ROWS);
    struct error attempt;
    /* Less spare room will do, so an index that once fitted the quota can be built again. */
    while (!account_charge(index->owner, RESOURCE_PINNED,
                           bytes_for(index, wanted - index->reserved), &attempt)) {
        if (wanted == least) {
            *error = attempt;
            return false;
        }
        wanted = least + (wanted - least) / 2;
    }
    index->reserved = wanted;
    return true;
}

static uint64_t mix(uint64_t value, uint64_t multiplier) {
    unsigned __int128 product = (unsigned __int128)value * multiplier;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static const uint8_t *key_in(const struct key_index *index, uint32_t slot) {
    return index->keys + ((slot & ~DELETED) - 1) * index->width;
}

/* The slot that has the key, or else the empty one where it belongs. */
static uint32_t *slot_for(const struct key_index *index, const uint8_t *key) {
    uint64_t hash = index->multiplier, count = SLOTS_FOR_EACH_ROW * (uint64_t)index->capacity;
    for (size_t at = 0; at < index->width; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, key + at, MIN(sizeof word, index->width - at));
        hash = mix(hash ^ word, index->multiplier);
    }
    uint64_t place = (mix(hash, 0x9e3779b97f4a7c15) >> 32) * count >> 32;
    while (index->slots[place] &&
           memcmp(key_in(index, index->slots[place]), key, index->width) != 0)
        place = place + 1 < count ? place + 1 : 0;
    return &index->slots[place];
}

static int64_t row_in(uint32_t slot) {
    return slot & DELETED ? -1 : (int64_t)slot - 1;
}

bool key_index_grow(struct key_index *index) {
    if (index->capacity == index->reserved)
        return true;
    uint8_t *keys = realloc(index->keys, (size_t)index->reserved * index->width);
    if (!keys)
        return false;
    index->keys = keys;
    uint32_t *slots = calloc(SLOTS_FOR_EACH_ROW * (size_t)index->reserved, sizeof *slots);
    if (!slots)
        return false;
    uint32_t *old = index->slots;
    int64_t old_count = SLOTS_FOR_EACH_ROW * index->capacity;
    index->slots = slots;
    index->capacity = index->reserved;
    for (int64_t i = 0; i < old_count; i++)
        if (row_in(old[i]) >= 0)
            *slot_for(index, key_in(index, old[i])) = old[i];
    free(old);
    return true;
}

int64_t key_index_add(struct key_index *index, const uint8_t *key, bool is_live) {
    memcpy(index->keys + (size_t)index->rows++ * index->width, key, index->width);
    if (!is_live)
        return -1;
    uint32_t *slot = slot_for(index, key);
    int64_t replaced = row_in(*slot);
    *slot = (uint32_t)index->rows;
    return replaced;
}

int64_t key_index_find(const struct key_index *index, const uint8_t *key) {
    return row_in(*slot_for(index, key));
}

int64_t key_index_delete(struct key_index *index, const uint8_t *key) {
    uint32_t *slot = slot_for(index, key);
    int64_t row = row_in(*slot);
    if (row >= 0)
        *slot |= DELETED;
    return row;
}
