/* Locks on names. */
#include "server/catalog/locks.h"

/* Exists while it has requests. Those that are granted come first. */
struct name_lock {
    struct name_key key;
    struct link requests;
    UT_hash_handle hh;
};

static void grant(struct name_lock *lock) {
    const struct lock_request *first = LIST_FIRST(&lock->requests, struct lock_request, link);
    LIST_FOR_EACH (struct lock_request, request, &lock->requests, link) {
        if (request != first && (first->exclusive || request->exclusive))
            return;
        if (!request->granted) {
            request->granted = true;
            request->on_grant(request->context);
        }
    }
}

static struct name_lock *find_or_add(struct catalog *catalog, const struct name_key *key) {
    struct name_lock *lock;
    HASH_FIND(hh, catalog->locks, key, sizeof *key, lock);
    if (lock || !(lock = malloc(sizeof *lock)))
        return lock;
    lock->key = *key;
    list_init(&lock->requests);
    HASH_ADD(hh, catalog->locks, key, sizeof *key, lock);
    if (lock->hh.tbl)
        return lock;
    free(lock);
    return NULL;
}

bool lock_acquire(struct catalog *catalog, struct lock_request *request) {
    if (!(request->lock = find_or_add(catalog, &request->key)))
        return false;
    list_append(&request->lock->requests, &request->link);
    grant(request->lock);
    return true;
}

void lock_release(struct catalog *catalog, struct lock_request *request) {
    struct name_lock *lock = request->lock;
    if (!lock)
        return;
    request->lock = NULL;
    list_remove(&request->link);
    if (!list_is_empty(&lock->requests)) {
        grant(lock);
        return;
    }
    HASH_DEL(catalog->locks, lock);
    free(lock);
}
