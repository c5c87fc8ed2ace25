/* What the daemon keeps of a collection besides its arrays. */
#include "server/catalog/collection.h"

#include <stdio.h>

_Static_assert(sizeof(struct schema) <= SCHEMA_BYTES, "the dead rows follow the schema");

void collection_forget_rows(struct collection *collection) {
    for (size_t i = 0; i < MASK_COUNT; i++)
        buffer_drop(collection->masks[i].buffer);
    memset(collection->masks, 0, sizeof collection->masks);
    key_index_free(collection->index);
    collection->index = NULL;
}

void collection_free(struct collection *collection) {
    if (collection)
        collection_forget_rows(collection);
    free(collection);
}

struct name_key column_key(const struct name_key *head, size_t column) {
    struct name_key key = {.uid = head->uid};
    snprintf(key.name, sizeof key.name, "%.*s:%zu", MAX_NAME_LENGTH, head->name,
             column % MAX_COLUMNS);
    return key;
}

int collection_find_column(const struct collection *collection, const char *name,
                           struct error *error) {
    for (size_t i = 0; i < collection->schema.column_count; i++)
        if (!strcmp(collection->schema.columns[i].name, name))
            return (int)i;
    error_format(error, GPUOPS_INVALID, "@%s has no column '%.100s'", collection->head->key.name,
                 name);
    return -1;
}

const struct entry *collection_column_entry(const struct entry *head, size_t column) {
    if (head->contents.kind != GPUOPS_NAME_COLLECTION || column >= MAX_COLUMNS)
        return NULL;
    if (head->collection)
        return column < head->collection->schema.column_count ? head->collection->columns[column]
                                                              : NULL;
    struct name_key key = column_key(&head->key, column);
    const struct replica *replica = replica_find(&head->replica->catalog->disk, &key);
    return replica ? replica->entry : NULL;
}

static const char *why_unopened(const struct entry *head) {
    const struct entry *column;
    for (size_t i = 0; (column = collection_column_entry(head, i)); i++)
        if (column->unavailable)
            return column->unavailable->message;
    return "see its log";
}

struct collection *entry_collection(const struct entry *entry, struct error *error) {
    if (entry->contents.kind != GPUOPS_NAME_COLLECTION)
        error_format(error, GPUOPS_INVALID, "@%s is not a collection", entry->key.name);
    else if (!entry->collection)
        error_format(error, GPUOPS_UNSUPPORTED,
                     "the collection @%s could not be opened when the daemon started: %.350s",
                     entry->key.name, why_unopened(entry));
    return entry->collection;
}

uint64_t collection_row_bytes(const struct collection *collection) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < collection->schema.column_count; i++)
        bytes += bytes_per_row(&collection->columns[i]->contents.type);
    return bytes;
}

struct live_mask collection_take_spare_mask(struct collection *collection, int64_t rows) {
    for (size_t i = 1; i < MASK_COUNT; i++) {
        struct live_mask mask = collection->masks[i];
        if (mask.buffer && mask.buffer->references == 1 && mask.capacity >= rows) {
            collection->masks[i].buffer = NULL;
            return mask;
        }
    }
    return (struct live_mask){0};
}

void collection_publish_mask(struct collection *collection, struct live_mask mask) {
    size_t last = 0;
    while (last + 1 < MASK_COUNT && collection->masks[last].buffer)
        last++;
    buffer_drop(collection->masks[last].buffer);
    memmove(collection->masks + 1, collection->masks, last * sizeof mask);
    collection->masks[0] = mask;
}

struct step gather_rows_step(const struct array_type *column, int64_t count) {
    return (struct step){
        .kind = STEP_GATHER,
        .gather = {.indices = {0, GPUOPS_I64, 0, false},
                   .table = {1, column->dtype, 0, false},
                   .output = {2, column->dtype, 0, false},
                   .outer = 1,
                   .length = column->shape[0],
                   .inner = (int64_t)(bytes_per_row(column) / dtype_size(column->dtype)),
                   .count = count},
    };
}
