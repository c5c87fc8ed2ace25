/* A cache of counted objects. */
#include "server/plan/cache.h"

void cache_init(struct cache *cache, size_t max_weight) {
    *cache = (struct cache){.max_weight = max_weight};
    list_init(&cache->by_age);
}

static void shrink_to(struct cache *cache, size_t weight) {
    LIST_FOR_EACH (struct cached, oldest, &cache->by_age, by_age) {
        if (cache->weight <= weight || !cache->table)
            break;
        HASH_DEL(cache->table, oldest);
        list_remove(&oldest->by_age);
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
    list_remove(&cached->by_age);
    list_append(&cache->by_age, &cached->by_age);
    return cached_hold(cached);
}

void cache_add(struct cache *cache, struct cached *cached, const void *key, size_t size) {
    unsigned hash = hash_bytes(key, size);
    HASH_ADD_KEYPTR_BYHASHVALUE(hh, cache->table, key, size, hash, cached);
    if (!cached->hh.tbl)
        return;
    cached_hold(cached);
    list_append(&cache->by_age, &cached->by_age);
    cache->weight += cached->weight;
    shrink_to(cache, cache->max_weight);
}
