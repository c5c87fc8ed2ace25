/* Brings the catalog and the state folder together. Where both have a name, the catalog's is the
 * newer, and nothing is read. */
#include "server/service/startup_saved.h"

#include "server/base/log.h"
#include "server/catalog/load.h"
#include "server/catalog/saver.h"
#include "server/service/startup_arrays.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>

enum {
    /* For the records of a few small changes. The first checkpoint makes more. */
    FIRST_ROOM = 32 << 10
};

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* A folder for each socket, under the socket's own name and a hash of its whole path. */
static bool default_path(const char *socket, char *path, size_t size, struct error *error) {
    const char *given = variable("STATE_DIRECTORY"), *xdg = variable("XDG_STATE_HOME"),
               *home = variable("HOME");
    xdg = xdg && *xdg == '/' ? xdg : NULL;
    if (!given && !xdg && !home)
        return fail(error, GPUOPS_DISK_FAILED,
                    "there is no state folder: set state_folder in the config, or $HOME");
    char parent[PATH_MAX], copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", socket);
    const char *slash = strrchr(socket, '/'), *written = dirname(copy);
    const char *folder = realpath(written, parent) ? parent : written;
    int length = given ? snprintf(path, size, "%.*s", (int)strcspn(given, ":"), given)
                       : snprintf(path, size, "%s%s/gpuops/%s-%016" PRIx64, xdg ? xdg : home,
                                  xdg ? "" : "/.local/state", slash ? slash + 1 : socket,
                                  disk_checksum(folder, strlen(folder), 0));
    return (size_t)length < size ||
           fail(error, GPUOPS_DISK_FAILED, "the state folder's path is too long");
}

bool open_state_folder(struct server *server, struct error *failure) {
    struct catalog *catalog = server->catalog;
    char path[sizeof catalog->disk.folder.path];
    snprintf(path, sizeof path, "%s", server->settings->state_folder);
    if (!*path ||
        (!strcmp(path, "auto") && !default_path(server->socket, path, sizeof path, failure)))
        return true;
    enum folder_result result = state_folder_open(&catalog->disk.folder, path, failure);
    if (result == FOLDER_MISSING)
        state_folder_close(&catalog->disk.folder);
    if (result == FOLDER_IN_USE || result == FOLDER_UNREADABLE)
        error_format(&catalog->trouble, GPUOPS_DISK_FAILED,
                     "named arrays are unavailable: cannot use the state folder %.150s: %.200s. "
                     "Nothing in it was touched: mend that or give another state_folder, and "
                     "restart the daemon",
                     path, failure->message);
    return result != FOLDER_IN_USE;
}

/* A column that its collection has lost leaves the disk only with that collection's next save. */
static bool goes_with_its_head(const struct catalog *catalog, const struct entry *entry) {
    struct name_key key = {.uid = entry->key.uid};
    memcpy(key.name, entry->key.name, strcspn(entry->key.name, ":"));
    const struct entry *head = catalog_look_up(catalog, &key);
    return head && replica_is_live(head->replica);
}

/* The last daemon may have ended between a removal and its save. Such a name gets an empty entry,
 * and stays unsaved until a commit, since the checkpoint may fail. */
static bool resume_removals(struct catalog *catalog, struct error *error) {
    struct state_folder *folder = &catalog->disk.folder;
    for (uint32_t slot = 0; slot < catalog->file.image->slot_count; slot++) {
        struct name_key key;
        uint64_t stamp = catalog_file_removal(&catalog->file, slot, &key);
        const struct stored_name *name = stamp ? state_folder_find(folder, &key) : NULL;
        if (!name || name->stored.stamp >= stamp || catalog_look_up(catalog, &key))
            continue;
        struct entry *entry = catalog_add(catalog, &key, slot, error);
        if (!entry)
            return false;
        entry->contents.stamp = stamp;
    }
    for (const struct entry *entry = catalog->entries; entry; entry = entry->hh.next) {
        struct stored_name *name = state_folder_find(folder, &entry->key);
        entry->replica->may_be_stored = name;
        if (name && !replica_is_live(entry->replica) && !goes_with_its_head(catalog, entry))
            state_folder_forget(folder, name);
    }
    return true;
}

static int compare_sizes(const struct stored_name *a, const struct stored_name *b) {
    return (a->stored.length > b->stored.length) - (a->stored.length < b->stored.length);
}

static bool list_as_unavailable(struct catalog *catalog, const struct stored *stored,
                                const struct error *cause, struct error *error) {
    struct entry *entry = catalog_claim(catalog, &stored->key, error);
    if (!entry || !(entry->unavailable = malloc(sizeof *entry->unavailable)))
        return entry && fail_no_memory(error);
    entry->contents = (struct contents){.type = stored_type(stored),
                                        .audience = stored->audience,
                                        .kind = (gpuops_name_kind)stored->kind,
                                        .stamp = stored->stamp};
    entry->replica->is_damaged = cause->status == GPUOPS_DISK_FAILED;
    error_format(entry->unavailable,
                 entry->replica->is_damaged ? GPUOPS_DISK_FAILED : GPUOPS_NO_MEMORY,
                 "@%s/%s is on disk, but was not loaded: %.250s. It stays there until it is "
                 "removed, and each start tries it again",
                 entry->owner->name.text, entry->key.name, cause->message);
    log_message(LOG_ERR, "%s", entry->unavailable->message);
    return true;
}

/* The smallest first, so that a smaller device gets as many names as it can. */
static bool load_missing(struct server *server, struct error *error) {
    struct catalog *catalog = server->catalog;
    size_t count = 0;
    uint64_t start_ns = now_ns();
    HASH_SORT(catalog->disk.folder.names, compare_sizes);
    for (struct stored_name *name = catalog->disk.folder.names; name; name = name->hh.next) {
        struct stored *stored = &name->stored;
        struct error unused;
        if (catalog_look_up(catalog, &stored->key))
            continue;
        struct load load = {.name = name, .fd = -1};
        bool loaded = run_startup_job(server, &load.job, stored->key.uid, NULL, load_start);
        load_end(&load);
        if (server->engine.fatal_error.status) {
            *error = server->engine.fatal_error;
            return false;
        }
        if (loaded)
            stored->stamp = catalog_find(catalog, &stored->key, &unused)->contents.stamp;
        else if (!list_as_unavailable(catalog, stored, &load.job.error, error))
            return false;
        count += loaded;
    }
    if (count)
        log_message(LOG_INFO, "loaded %zu named arrays from %s in %.3f s", count,
                    catalog->disk.folder.path, (double)(now_ns() - start_ns) / SECOND);
    return true;
}

/* With all the bytes that no patch has. */
static bool has_its_file(const struct state_folder *folder, const struct stored_name *name) {
    uint64_t needed = 0, patched = 0;
    for (const struct patch *patch = name->patches; patch; patch = patch->next) {
        needed = patch->position > patched ? patch->position : needed;
        patched = patch->position + patch->size;
    }
    needed = name->stored.length > patched ? name->stored.length : needed;
    struct stat status;
    return !needed || (!fstatat(folder->fd, data_file_name(name->stored.file).text, &status, 0) &&
                       (uint64_t)status.st_size >= needed);
}

/* Before the checkpoint, whose patches would give such a file its length back. */
static void note_missing_files(struct catalog *catalog) {
    struct state_folder *folder = &catalog->disk.folder;
    for (struct stored_name *name = folder->names; name; name = name->hh.next)
        if (catalog_look_up(catalog, &name->stored.key) && !has_its_file(folder, name))
            name->stored.stamp = 0;
}

/* What changed together is no longer known, so all that differs from the disk is one group. Only
 * removals are another, which no large save holds up. */
static void compare_with_disk(struct catalog *catalog) {
    const struct state_folder *folder = &catalog->disk.folder;
    struct replica *first_changed = NULL, *first_removed = NULL;
    for (struct entry *entry = catalog->entries, *next; entry; entry = next) {
        next = entry->hh.next;
        struct replica *replica = entry->replica;
        const struct stored_name *name = state_folder_find(folder, &entry->key);
        if (name) {
            replica->stored_file = name->stored.file;
            replica->may_be_stored = true;
            replica->may_be_shared = name->stored.audience.kind != AUDIENCE_NONE;
        }
        bool is_live = replica_is_live(replica);
        if (is_live || entry->unavailable)
            replica_charge(replica, array_type_bytes(&entry->contents.type));
        if (entry->unavailable || !(is_live || replica->may_be_stored))
            continue;
        if (is_live && name && name->stored.stamp == entry->contents.stamp) {
            replica->copy = (struct file_copy){name->stored.file,
                                               name->stored.length,
                                               {.tail = array_type_bytes(&entry->contents.type)}};
            continue;
        }
        struct replica **first = is_live || name ? &first_changed : &first_removed;
        replica_note(replica, entry->contents.stamp, *first);
        *first = *first ? *first : replica;
        catalog_release(catalog, entry);
    }
}

bool load_saved_names(struct server *server, struct error *failure, struct error *error) {
    struct catalog *catalog = server->catalog;
    struct state_folder *folder = &catalog->disk.folder;
    if (!*server->settings->state_folder)
        return true;
    if (!resume_removals(catalog, error))
        return false;
    note_missing_files(catalog);
    /* Past every number that a client may have seen, whatever the clock says. */
    catalog->file.image->committed = MAX(catalog->file.image->committed, folder->last_stamp);
    server->allocator.ignores_quotas = true;
    bool loaded = load_missing(server, error);
    server->allocator.ignores_quotas = false;
    if (!loaded)
        return false;
    folder->last_stamp = catalog->file.image->committed + STAMPS_AHEAD;
    if (!failure->status && state_folder_checkpoint(folder, FIRST_ROOM, failure))
        state_folder_sweep(folder);
    if (!saver_start(catalog, &server->engine, server->events, failure, error))
        return false;
    compare_with_disk(catalog);
    return true;
}
