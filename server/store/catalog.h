/* The catalog: names, and the version of an array that each points to. */
#pragma once

#include "server/store/array.h"
#include "server/store/store.h"

struct catalog;

bool catalog_open(struct store *store, struct catalog **catalog, struct error *error);
/* Lets go of the memory without removing a name: whoever holds the descriptors keeps it all. */
void catalog_close(struct catalog *catalog);

/* Whether new readers of the name must wait, because a `set` is about to be applied. */
bool catalog_is_held(const struct catalog *catalog, const struct identity *who, const char *name);
/* The array as it is now, with a reference on its buffer for the caller. */
bool catalog_read(struct catalog *catalog, const struct identity *who, const char *name,
                  struct array *array, uint64_t *revision, struct error *error);
