/* A cache of reference-counted objects. */
#include "server/plan/cache.h"

enum {
    FIRST_BUCKET_COUNT = 64
};

void cache_init(struct cache *cache, size_t max_weight) {
    *cache = (struct cache){.max_weight = max_weight};
    list_init(&cache->by_age);
}

static struct cached **bucket_of(const struct cache *cache, uint32_t hash) {
    return &cache->buckets[hash & (cache->bucket_count - 1)];
}

static void add_to_bucket(struct cache *cache, struct cached *cached) {
    struct cached **bucket = bucket_of(cache, cached->hash);
    cached->next = *bucket;
    *bucket = cached;
}

/* Keeps at least half of the buckets empty. */
static bool make_room(struct cache *cache) {
    if (2 * cache->count < cache->bucket_count)
        return true;
    size_t bucket_count = MAX(2 * cache->bucket_count, (size_t)FIRST_BUCKET_COUNT);
    struct cached **buckets = calloc(bucket_count, sizeof *buckets);
    if (!buckets)
        return false;
    free(cache->buckets);
    cache->buckets = buckets;
    cache->bucket_count = bucket_count;
    LIST_FOR_EACH (struct cached, cached, &cache->by_age, by_age)
        add_to_bucket(cache, cached);
    return true;
}

/* Finding an object only marks it, since moving it in the list would touch its neighbours too. */
static void shrink_to(struct cache *cache, size_t weight) {
    while (cache->weight > weight && cache->count) {
        struct cached *oldest = LIST_FIRST(&cache->by_age, struct cached, by_age);
        list_remove(&oldest->by_age);
        if (oldest->was_found) {
            oldest->was_found = false;
            list_append(&cache->by_age, &oldest->by_age);
            continue;
        }
        struct cached **place = bucket_of(cache, oldest->hash);
        while (*place != oldest)
            place = &(*place)->next;
        *place = oldest->next;
        cache->count--;
        cache->weight -= oldest->weight;
        cached_drop(oldest);
    }
}

void cache_clear(struct cache *cache) {
    LIST_FOR_EACH (struct cached, cached, &cache->by_age, by_age)
        cached_drop(cached);
    free(cache->buckets);
    cache_init(cache, cache->max_weight);
}

INLINE void *cache_find(struct cache *cache, const void *key, size_t size) {
    if (!cache->count)
        return NULL;
    uint32_t hash = hash_bytes(key, size);
    for (struct cached *cached = *bucket_of(cache, hash); cached; cached = cached->next)
        if (cached->hash == hash && cached->key_size == size && !memcmp(cached->key, key, size)) {
            cached->was_found = true;
            return cached_hold(cached);
        }
    return NULL;
}

bool cache_add(struct cache *cache, struct cached *cached, const void *key, size_t size) {
    if (!make_room(cache))
        return false;
    cached->hash = hash_bytes(key, size);
    cached->key = key;
    cached->key_size = (uint32_t)size;
    cached->was_found = true;
    add_to_bucket(cache, cached_hold(cached));
    list_append(&cache->by_age, &cached->by_age);
    cache->count++;
    cache->weight += cached->weight;
    shrink_to(cache, cache->max_weight);
    return true;
}
