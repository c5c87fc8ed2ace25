/* From descriptors to a catalog, and back. */
#include "server/catalog/catalog.h"

#include "server/base/log.h"

#include <string.h>

struct inherited {
    const struct stored_fd *kept; /* by id */
    size_t count;
};

static int compare_ids(const void *a, const void *b) {
    uint64_t left = ((const struct stored_fd *)a)->id, right = ((const struct stored_fd *)b)->id;
    return (left > right) - (left < right);
}

static int find_fd(struct inherited inherited, uint64_t id) {
    struct stored_fd key = {.id = id};
    const struct stored_fd *found =
        inherited.count ? bsearch(&key, inherited.kept, inherited.count, sizeof key, compare_ids)
                        : NULL;
    return found ? found->fd : -1;
}

/* The record's descriptors, with the redo's last. False if the descriptor store has lost one. */
static bool find_fds(struct inherited inherited, const struct slot_record *record,
                     int fds[MAX_VERSION_SLABS + 1]) {
    for (size_t i = 0; i < record->slab_count + (record->redo_rows > 0); i++) {
        fds[i] = find_fd(inherited, i < record->slab_count ? record->slabs[i].id : record->redo.id);
        if (fds[i] < 0)
            return false;
    }
    return true;
}

static bool restore_record(struct catalog *catalog, uint32_t slot, const struct slot_record *record,
                           const int *fds, struct error *error) {
    struct name_key key = {.uid = record->owner};
    memcpy(key.name, record->name, strlen(record->name));
    struct entry *entry = catalog_add(catalog, &key, slot, error);
    if (!entry)
        return false;
    struct contents *contents = &entry->contents;
    *contents = (struct contents){.type = record_type(record),
                                  .audience = record->audience,
                                  .kind = (gpuops_name_kind)record->kind,
                                  .temporary = record->temporary,
                                  .revision = record->revision,
                                  .generation = record->generation,
                                  .stamp = record->stamp,
                                  .redo_rows = record->redo_rows};
    struct account *owner = entry->owner->account;
    if (contents->kind == GPUOPS_NAME_SHARED)
        return version_import_shared(catalog, owner, record->slabs[0], fds[0], &contents->version,
                                     error);
    return version_import(catalog, owner, record->slabs, fds, record->slab_count,
                          &contents->version, error) &&
           (!record->redo_rows ||
            version_import(catalog, owner, &record->redo, fds + record->slab_count, 1,
                           &contents->redo, error));
}

/* Only now, with all that can be restored in hand, is the file written to. */
static void remove_lost_names(struct catalog *catalog) {
    catalog_file_recover(&catalog->file);
    for (uint32_t slot = 0; slot < catalog->file.image->slot_count; slot++) {
        const struct slot_record *record = catalog_file_read(&catalog->file, slot);
        if (!record || catalog->slot_is_taken[slot])
            continue;
        log_message(LOG_ERR,
                    "@%u/%s is lost, but for what was saved: the descriptor store did not keep its "
                    "memory. Is "
                    "FileDescriptorStoreMax above %d?",
                    record->owner, record->name, MAX_STORED_SLABS);
        catalog_file_write(&catalog->file, slot);
        catalog_file_commit(&catalog->file);
    }
}

/* A collection is restored whole or not at all, since the disk's copy of a part may be older. Its
 * columns are NAME:0 and so on. */
static bool lacks_a_part(const struct catalog_file *file, const bool *is_lost,
                         const struct slot_record *record) {
    size_t length = strcspn(record->name, ":");
    for (uint32_t slot = 0; slot < file->image->slot_count; slot++) {
        const struct slot_record *lost = is_lost[slot] ? catalog_file_read(file, slot) : NULL;
        if (lost && lost->owner == record->owner && strcspn(lost->name, ":") == length &&
            !memcmp(lost->name, record->name, length))
            return true;
    }
    return false;
}

static bool restore_file(struct catalog *catalog, struct inherited inherited, struct error *error) {
    if (!catalog_file_attach(&catalog->file, find_fd(inherited, CATALOG_ID),
                             catalog->allocator->backend, error))
        return false;
    bool is_lost[MAX_NAMES], any_is_lost = false;
    int fds[MAX_VERSION_SLABS + 1];
    for (uint32_t slot = 0; slot < catalog->file.image->slot_count; slot++) {
        const struct slot_record *record = catalog_file_read(&catalog->file, slot);
        is_lost[slot] = record && !find_fds(inherited, record, fds);
        any_is_lost |= is_lost[slot];
    }
    for (uint32_t slot = 0; slot < catalog->file.image->slot_count; slot++) {
        const struct slot_record *record = catalog_file_read(&catalog->file, slot);
        if (record && !(any_is_lost && lacks_a_part(&catalog->file, is_lost, record)) &&
            find_fds(inherited, record, fds) && !restore_record(catalog, slot, record, fds, error))
            return false;
    }
    remove_lost_names(catalog);
    return true;
}

static bool start_file(struct catalog *catalog, struct error *error) {
    if (!catalog_file_create(&catalog->file, catalog->allocator->backend, error))
        return false;
    if (descriptor_store_add(CATALOG_ID, catalog->file.fd, error))
        return true;
    close_fd(&catalog->file.fd);
    return false;
}

static void list_slabs(const struct version *version, struct stored_fd *list, size_t *count) {
    for (size_t i = 0; version && i < MAX_VERSION_SLABS && version->ids[i]; i++)
        list[(*count)++] = (struct stored_fd){version->ids[i], version->buffer.span->slabs[i].fd};
}

static size_t list_descriptors(const struct catalog *catalog, struct stored_fd *list) {
    size_t count = 0;
    list[count++] = (struct stored_fd){CATALOG_ID, catalog->file.fd};
    for (const struct entry *entry = catalog->entries; entry; entry = entry->hh.next) {
        list_slabs(entry->contents.version, list, &count);
        list_slabs(entry->contents.redo, list, &count);
    }
    return count;
}

struct stored_fd *catalog_descriptors(const struct catalog *catalog, size_t *count) {
    struct stored_fd *list =
        calloc(1 + catalog->allocator->used[RESOURCE_STORED_SLABS], sizeof *list);
    if (list)
        *count = list_descriptors(catalog, list);
    return list;
}

/* An orphan was stored for a change that never committed, or replaced by one just before a crash.
 */
static void sweep_orphans(struct catalog *catalog, struct stored_fd *kept, size_t count) {
    struct inherited live = {0};
    CLEANUP(free_pointer) struct stored_fd *list = catalog_descriptors(catalog, &live.count);
    if (list)
        qsort(list, live.count, sizeof *list, compare_ids);
    live.kept = list;
    for (size_t i = 0; i < count; i++) {
        if (list && find_fd(live, kept[i].id) < 0)
            descriptor_store_remove(kept[i].id);
        if (kept[i].fd != catalog->file.fd)
            close(kept[i].fd);
        kept[i].fd = -1;
    }
}

bool catalog_restore(struct catalog *catalog, struct stored_fd *kept, size_t count) {
    if (count)
        qsort(kept, count, sizeof *kept, compare_ids);
    struct inherited inherited = {kept, count};
    struct error cause;
    if (find_fd(inherited, CATALOG_ID) < 0 ? start_file(catalog, &cause)
                                           : restore_file(catalog, inherited, &cause)) {
        sweep_orphans(catalog, kept, count);
        return true;
    }
    catalog_forget_all(catalog);
    catalog_file_detach(&catalog->file);
    return fail(&catalog->trouble, GPUOPS_UNSUPPORTED,
                "named arrays are unavailable: %.300s. Nothing stored was touched: mend that and "
                "send the daemon SIGUSR2, or stop it and start it to begin with what is on disk",
                cause.message);
}
