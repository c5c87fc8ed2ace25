/* The index of a collection's keys: a hash table in host memory, from a key to its live row.
 *
 * It is derived from the key column, and never saved. Only key_index_new, key_index_reserve and
 * key_index_free touch an account, so a worker may make the other calls. */
#pragma once

#include "server/memory/allocator.h"

enum {
    /* A slot holds a row's number plus one, below a bit that marks it as deleted. */
    MAX_INDEXED_ROWS = INT32_MAX - 1
};

struct key_index {
    struct account *owner;
    size_t width;  /* of a key, in bytes */
    int64_t rows;  /* of the key column that it has taken in, dead ones included */
    uint8_t *keys; /* a copy of those */
    uint32_t *slots;
    int64_t capacity, reserved; /* in rows: what is allocated, and what is charged */
    uint64_t multiplier;        /* secret, so that nobody can choose keys that collide */
};

struct key_index *key_index_new(struct account *owner, size_t width);
void key_index_free(struct key_index *index);
/* Charges the owner for room for so many rows in all. */
bool key_index_reserve(struct key_index *index, int64_t rows, struct error *error);
/* Allocates that room, which takes time in proportion to the rows. False if memory ran out. */
bool key_index_grow(struct key_index *index);

/* These give the row that had the key until now, or -1. */

/* Takes in the key column's next row. */
int64_t key_index_add(struct key_index *index, const uint8_t *key, bool is_live);
int64_t key_index_find(const struct key_index *index, const uint8_t *key);
int64_t key_index_delete(struct key_index *index, const uint8_t *key);
