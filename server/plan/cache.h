/* A cache of reference-counted objects, by key. Past a total weight it evicts those not used
 * lately, by the second-chance algorithm. */
#pragma once

#include "proto/list.h"

/* The first member of what is cached. */
struct cached {
    uint32_t references;
    bool was_found; /* since it last went to the end of by_age */
    uint32_t hash, key_size;
    const void *key;
    struct cached *next; /* in its bucket */
    size_t weight;
    void (*destroy)(struct cached *cached);
    struct link by_age;
};

/* Not uthash, whose chains grow to ten objects, each on a cache line of its own. */
struct cache {
    struct cached **buckets;
    size_t bucket_count, count; /* the first is 0 or a power of two */
    struct link by_age;
    size_t weight, max_weight;
};

void cache_init(struct cache *cache, size_t max_weight);
void cache_clear(struct cache *cache);
/* Gives a reference, or null. */
void *cache_find(struct cache *cache, const void *key, size_t size);
/* The key lives inside the object. Out of memory, it is false, and the object is not remembered. */
bool cache_add(struct cache *cache, struct cached *cached, const void *key, size_t size);

static inline void *cached_hold(void *object) {
    ((struct cached *)object)->references++;
    return object;
}

static inline void cached_drop(void *object) {
    struct cached *cached = object;
    if (cached && !--cached->references)
        cached->destroy(cached);
}
