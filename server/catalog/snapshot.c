/* Snapshots of named arrays. */
#include "server/catalog/snapshot.h"

#include "server/memory/reader_charge.h"

#include <string.h>

static struct snapshot *snapshot_new(struct catalog *catalog, struct snapshot wanted,
                                     struct account *reader) {
    struct snapshot *snapshot = malloc(sizeof *snapshot);
    if (!snapshot ||
        (wanted.version && !(wanted.array.buffer = version_read(wanted.version, reader, true)))) {
        free(snapshot);
        return NULL;
    }
    *snapshot = wanted;
    list_append(catalog->snapshots.next, &snapshot->link);
    return snapshot;
}

struct snapshot *snapshot_take(struct catalog *catalog, const struct entry *entry,
                               struct account *reader) {
    return snapshot_new(catalog,
                        (struct snapshot){.key = entry->key,
                                          .revision = entry->contents.revision,
                                          .version = entry->contents.version,
                                          .array.type = entry->contents.type},
                        reader);
}

void snapshot_free(void *object) {
    struct snapshot *snapshot = object;
    list_remove(&snapshot->link);
    buffer_drop(snapshot->array.buffer);
    free(snapshot);
}

static bool is_of(const struct snapshot *snapshot, const struct name_key *key, uint64_t revision) {
    return snapshot->revision == revision && !memcmp(&snapshot->key, key, sizeof *key);
}

void snapshots_revoke(struct catalog *catalog, const struct entry *entry) {
    LIST_FOR_EACH (struct snapshot, snapshot, &catalog->snapshots, link)
        if (is_of(snapshot, &entry->key, entry->contents.revision)) {
            buffer_drop(snapshot->array.buffer);
            snapshot->array.buffer = NULL;
            snapshot->version = NULL;
            snapshot->revision = 0;
        }
}

static struct version *current_version(const struct catalog *catalog,
                                       const struct snapshot *snapshot) {
    struct error unused;
    const struct entry *entry = catalog_find(catalog, &snapshot->key, &unused);
    return entry && entry->contents.revision == snapshot->revision ? entry->contents.version : NULL;
}

bool snapshot_is_current(const struct catalog *catalog, const struct snapshot *snapshot) {
    return current_version(catalog, snapshot);
}

/* Snapshots of one old version share it, so that it is mapped and paid for once. */
static struct version *old_version(struct catalog *catalog, const struct snapshot *saved) {
    LIST_FOR_EACH (struct snapshot, other, &catalog->snapshots, link)
        if (other->version && is_of(other, &saved->key, saved->revision) &&
            other->version->buffer.span->size >= array_type_bytes(&saved->array.type))
            return other->version;
    return NULL;
}

struct snapshot *snapshot_restore(struct catalog *catalog, const struct snapshot *saved,
                                  struct account *reader, const struct slab_record *slabs,
                                  const int *fds, size_t count, struct error *error) {
    struct snapshot wanted = *saved;
    struct version *imported = NULL;
    wanted.version = current_version(catalog, saved);
    bool is_old = !wanted.version && (count || !array_type_bytes(&saved->array.type));
    if (is_old && !(wanted.version = old_version(catalog, saved))) {
        struct account *owner = allocator_account(catalog->allocator, saved->key.uid);
        if (!(owner ? version_import(catalog, owner, slabs, fds, count, &imported, error)
                    : fail_no_memory(error)))
            return NULL;
        wanted.version = imported;
    }
    struct snapshot *snapshot = snapshot_new(catalog, wanted, reader);
    if (is_old)
        reader_charges_begin(wanted.version->buffer.span);
    version_close(imported);
    if (!snapshot)
        (void)fail_no_memory(error);
    return snapshot;
}
