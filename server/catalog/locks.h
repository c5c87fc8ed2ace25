/* Locks on names, granted in order of arrival. A name need not exist to be locked. */
#pragma once

#include "server/catalog/catalog.h"

struct lock_request {
    struct name_key key;
    bool exclusive, granted;
    void (*on_grant)(void *context); /* called once, perhaps inside lock_acquire */
    void *context;
    struct name_lock *lock; /* null unless it is queued or granted */
    struct link link;
};

/* False if memory ran out. Requests that are all made in one turn cannot deadlock. */
bool lock_acquire(struct catalog *catalog, struct lock_request *request);
/* Whether or not it was granted, or even made. */
void lock_release(struct catalog *catalog, struct lock_request *request);
