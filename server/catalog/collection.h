/* A collection: columns of equal length, of which the first is a unique key.
 *
 * Its own name is the head: an i64 array that holds the schema, and after it the numbers of the
 * dead rows, which were replaced or deleted. Column i is the hidden name "NAME:i". All of them only
 * grow, until a compaction puts them anew. So nobody waits for a reader, and the disk gets only
 * tails. docs/formats.md gives the format.
 *
 * Everything in this struct follows from those arrays, and is never saved. */
#pragma once

#include "server/catalog/catalog.h"
#include "server/catalog/key_index.h"

enum {
    COLLECTION_FORMAT = 1,
    MAX_KEY_BYTES = 1024,
    MASK_COUNT = 4,
};

struct schema {
    uint64_t format, column_count;
    struct {
        char name[MAX_NAME_LENGTH + 4];
        uint32_t is_text; /* each row is UTF-8, padded with zeroes */
    } columns[MAX_COLUMNS];
};

/* A bool for each row, which is true unless the row is among the first `dead` dead ones. It is true
 * past the last row too, so an append leaves it as it is. As many zeroes follow, for a scatter. */
struct live_mask {
    struct buffer *buffer;
    int64_t capacity, dead;
};

struct collection {
    struct schema schema;
    struct entry *head, *columns[MAX_COLUMNS];
    /* The first is current. The others are older, and serve again once their readers have ended. */
    struct live_mask masks[MASK_COUNT];
    struct key_index *index; /* null until it is needed, and while a job has it */
};

void collection_free(struct collection *collection);
struct name_key column_key(const struct name_key *head, size_t column);
/* The column's number, or -1 with the error set. */
int collection_find_column(const struct collection *collection, const char *name,
                           struct error *error);
/* Also of a collection that could not be opened. Null past the last, and for another kind of name.
 */
const struct entry *collection_column_entry(const struct entry *head, size_t column);
/* The entry's collection, or null with the error set. */
struct collection *entry_collection(const struct entry *entry, struct error *error);

/* Of a head of this type. */
static inline int64_t dead_row_count(const struct array_type *head) {
    return head->shape[0] - SCHEMA_BYTES / (int64_t)sizeof(int64_t);
}

/* Dead ones included. */
static inline int64_t collection_rows(const struct collection *collection) {
    return collection->columns[0]->contents.type.shape[0];
}

static inline int64_t collection_length(const struct collection *collection) {
    return collection_rows(collection) - dead_row_count(&collection->head->contents.type);
}

/* Of any name. Every change of a collection raises its head's or its key column's. */
static inline uint64_t entry_generation(const struct entry *entry) {
    const struct collection *collection = entry->collection;
    return entry->contents.generation +
           (collection ? collection->columns[0]->contents.generation : 0);
}

/* What one record takes. */
uint64_t collection_row_bytes(const struct collection *collection);

/* Takes out an older mask that nobody reads and that has room for the rows, if there is one. */
struct live_mask collection_take_spare_mask(struct collection *collection, int64_t rows);
/* Takes the mask, and makes it the current one. */
void collection_publish_mask(struct collection *collection, struct live_mask mask);
/* For when the rows have new numbers. */
void collection_forget_rows(struct collection *collection);

/* The step that picks `count` rows of a column, as buffer 1, by buffer 0, into buffer 2. */
struct step gather_rows_step(const struct array_type *column, int64_t count);
