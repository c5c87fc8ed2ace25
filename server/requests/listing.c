/* Describing and listing names. */
#include "server/requests/named.h"

#include "server/catalog/records.h"

#include <string.h>

/* A collection shows as its key column would with no dead rows, and with all its records' bytes. */
static struct array_type shown_type(const struct entry *entry, uint64_t *bytes) {
    const struct entry *column = collection_column_entry(entry, 0);
    if (!column || column->contents.type.rank == 0) {
        *bytes = array_type_bytes(&entry->contents.type);
        return entry->contents.type;
    }
    const struct array_type *keys = &column->contents.type;
    int64_t length = MAX(0, keys->shape[0] - MAX(0, dead_row_count(&entry->contents.type)));
    *bytes = 0;
    for (size_t i = 0; (column = collection_column_entry(entry, i)); i++)
        *bytes += (uint64_t)length * bytes_per_row(&column->contents.type);
    return (struct array_type){keys->dtype, 1, {length}};
}

enum job_state handle_describe(struct job *job) {
    struct request *request = request_of(job);
    const struct entry *entry =
        catalog_find_readable(request->client->server->catalog, &request->client->who,
                              request->message->describe->named, &job->error);
    if (!entry)
        return JOB_DONE;
    uint64_t bytes;
    struct array_type type = shown_type(entry, &bytes);
    Gpuops__Value *value = request_reply_value(request, &type);
    if (value) {
        value->revision = entry->contents.revision;
        value->generation = entry_generation(entry);
        value->name_kind = (Gpuops__NameKind)entry->contents.kind;
    }
    return JOB_DONE;
}

/* From the best to the worst. */
enum state {
    SAVED,
    TEMPORARY,
    UNSAVED,
    NOT_LOADED,
    DAMAGED
};

static const char *const state_names[] = {"saved", "temporary", "unsaved", "not loaded", "damaged"};

static enum state own_state(const struct entry *entry) {
    const struct replica *replica = entry->replica;
    if (entry->unavailable)
        return replica->is_damaged ? DAMAGED : NOT_LOADED;
    if (entry->contents.temporary || !replica->catalog->disk.is_enabled)
        return TEMPORARY;
    return replica_lacks(replica, UINT64_MAX) ? UNSAVED : SAVED;
}

/* With a collection's columns. */
static enum state state_of(const struct entry *entry, uint64_t *unsaved_bytes) {
    enum state state = own_state(entry);
    *unsaved_bytes = saver_unsaved_bytes(entry->replica);
    const struct entry *column;
    for (size_t i = 0; (column = collection_column_entry(entry, i)); i++) {
        state = MAX(state, own_state(column));
        *unsaved_bytes += saver_unsaved_bytes(column->replica);
    }
    return state;
}

static const char *const kind_names[LAST_NAME_KIND + 1] = {
    [GPUOPS_NAME_ARRAY] = "array",           [GPUOPS_NAME_BUNDLE] = "bundle",
    [GPUOPS_NAME_FUNCTION] = "function",     [GPUOPS_NAME_COLUMN] = "column",
    [GPUOPS_NAME_COLLECTION] = "collection", [GPUOPS_NAME_SHARED] = "shared",
};

static json_t *describe_entry(const struct entry *entry) {
    const struct contents *contents = &entry->contents;
    uint64_t bytes, unsaved_bytes;
    enum state state = state_of(entry, &unsaved_bytes);
    struct array_type type = shown_type(entry, &bytes);
    json_t *shape = json_array();
    for (uint32_t axis = 0; axis < type.rank; axis++)
        if (json_array_append_new(shape, json_integer(type.shape[axis]))) {
            json_decref(shape);
            return NULL;
        }
    return json_pack("{ss ss sI ss so sI ss sI ss sb ss sI}", "name", entry->key.name, "owner",
                     entry->owner->name.text, "uid", (json_int_t)entry->key.uid, "dtype",
                     dtype_name(type.dtype), "shape", shape, "bytes", (json_int_t)bytes, "sharing",
                     contents->audience.text, "generation", (json_int_t)entry_generation(entry),
                     "kind", kind_names[contents->kind], "temporary", contents->temporary, "state",
                     state_names[state], "unsaved_bytes", (json_int_t)unsaved_bytes);
}

static int compare_entries(const struct entry *a, const struct entry *b) {
    int by_owner = strcmp(a->owner->name.text, b->owner->name.text);
    return by_owner ? by_owner : strcmp(a->key.name, b->key.name);
}

static bool is_listed(const struct entry *entry, const struct identity *who, bool all) {
    return (entry->contents.version || entry->unavailable) &&
           entry->contents.kind != GPUOPS_NAME_COLUMN &&
           (entry->key.uid == who->uid ||
            (all && (who->uid == 0 || entry_is_shared_with(entry, who))));
}

json_t *named_list(const struct client *client, bool all) {
    struct catalog *catalog = client->server->catalog;
    HASH_SORT(catalog->entries, compare_entries);
    json_t *list = json_array();
    for (const struct entry *entry = catalog->entries; list && entry; entry = entry->hh.next)
        if (is_listed(entry, &client->who, all) &&
            json_array_append_new(list, describe_entry(entry))) {
            json_decref(list);
            list = NULL;
        }
    return list;
}
