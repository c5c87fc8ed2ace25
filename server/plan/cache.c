/* A cache of reference-counted objects. */
#include "server/plan/cache.h"

void cache_init(struct cache *cache, size_t max_weight) {
    *cache = (struct cache){.max_weight = max_weight};
    list_init(&cache->by_age);
}

/* Finding an object only marks it, since moving it in the list would touch its neighbours too. */
static void shrink_to(struct cache *cache, size_t weight) {
    while (cache->weight > weight && cache->table) {
        struct cached *oldest = LIST_FIRST(&cache->by_age, struct cached, by_age);
        list_remove(&oldest->by_age);
        if (oldest->was_found) {
            oldest->was_found = false;
            list_append(&cache->by_age, &oldest->by_age);
            continue;
        }
        HASH_DEL(cache->table, oldest);
        cache->weight -= oldest->weight;
        cached_drop(oldest);
    }
}

void cache_clear(struct cache *cache) {
    shrink_to(cache, 0);
}

void *cache_find(struct cache *cache, const void *key, size_t size) {
    struct cached *cached;
    unsigned hash = hash_bytes(key, size);
    HASH_FIND_BYHASHVALUE(hh, cache->table, key, size, hash, cached);
    if (!cached)
        return NULL;
    cached->was_found = true;
    return cached_hold(cached);
}

void cache_add(struct cache *cache, struct cached *cached, const void *key, size_t size) {
    unsigned hash = hash_bytes(key, size);
    HASH_ADD_KEYPTR_BYHASHVALUE(hh, cache->table, key, size, hash, cached);
    if (!cached->hh.tbl)
        return;
    cached_hold(cached);
    cached->was_found = true;
    list_append(&cache->by_age, &cached->by_age);
    cache->weight += cached->weight;
    shrink_to(cache, cache->max_weight);
}
