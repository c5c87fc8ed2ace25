/* The manifest: reading it, adding to it, and replacing it. */
#include "server/catalog/state_folder.h"

#include "proto/util.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>

enum {
    RECORD_ALIGNMENT = 32,
    /* A manifest has room for records of this fraction of all data, within these bounds. */
    ROOM_DIVISOR = 16,
    LEAST_ROOM = 256 << 10,
    MOST_ROOM = 8 << 20,
    /* Only for records with no patch, so that a name can be removed from a full disk. */
    RESERVED_ROOM = 32 << 10,
    MAX_MANIFEST_BYTES = 64 << 20,
};

struct header {
    char magic[8];
    uint32_t format, unused;
    uint64_t nonce, size, padding[3], checksum;
};

struct record_header {
    uint64_t checksum;
    uint64_t tag; /* the nonce plus its position, which no client can put in a patch */
    uint64_t size, last_stamp;
};

_Static_assert(sizeof(struct header) == 64 && sizeof(struct record_header) == RECORD_ALIGNMENT &&
                   sizeof(struct stored) == 320,
               "a change of layout needs a new DISK_FORMAT");

static const char MAGIC[8] = "GPUOPSDK";
static const char MANIFEST[] = "manifest", NEW_MANIFEST[] = "manifest.new", LOCK[] = "lock";

bool state_folder_fail(const struct state_folder *folder, const char *verb, const char *file,
                       struct error *error) {
    return fail(error, GPUOPS_DISK_FAILED, "cannot %s %.250s%s%s: %s", verb, folder->path,
                *file ? "/" : "", file, strerror(errno));
}

/* The table */

struct stored_name *state_folder_find(const struct state_folder *folder,
                                      const struct name_key *key) {
    struct stored_name *name;
    HASH_FIND(hh, folder->names, key, sizeof *key, name);
    return name;
}

static void drop_patches(struct stored_name *name) {
    while (name->patches) {
        struct patch *patch = name->patches;
        name->patches = patch->next;
        free(patch);
    }
}

void state_folder_forget(struct state_folder *folder, struct stored_name *name) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the name is in the table
    HASH_DEL(folder->names, name);
    drop_patches(name);
    free(name);
}

/* A new name has no file, which is the same as not being there. */
static bool make_room_for(struct state_folder *folder, const struct name_key *key) {
    struct stored_name *name = state_folder_find(folder, key);
    if (name || !(name = calloc(1, sizeof *name)))
        return name;
    name->stored.key = *key;
    HASH_ADD(hh, folder->names, stored.key, sizeof *key, name);
    if (name->hh.tbl)
        return true;
    free(name);
    return false;
}

static void apply(struct state_folder *folder, struct stored_change *change) {
    struct stored_name *name = state_folder_find(folder, &change->stored.key);
    if (!change->stored.file) {
        state_folder_forget(folder, name);
        return;
    }
    if (name->stored.file != change->stored.file)
        drop_patches(name);
    name->stored = change->stored;
    name->stored.patch_bytes = 0;
    if (!change->patch)
        return;
    *(name->patches ? &name->last_patch->next : &name->patches) = change->patch;
    name->last_patch = change->patch;
    change->patch = NULL;
}

struct array_type stored_type(const struct stored *stored) {
    struct array_type type = {.dtype = (gpuops_dtype)stored->dtype, .rank = stored->rank};
    memcpy(type.shape, stored->shape, stored->rank * sizeof type.shape[0]);
    return type;
}

bool stored_read(const struct stored_name *name, int fd, uint8_t *bytes, size_t size,
                 uint64_t position) {
    if (fd < 0)
        memset(bytes, 0, size);
    else if (!read_at(fd, bytes, size, position))
        return false;
    for (const struct patch *patch = name->patches; patch; patch = patch->next) {
        uint64_t start = MAX(position, patch->position),
                 end = MIN(position + size, patch->position + patch->size);
        if (start < end)
            memcpy(bytes + (start - position), patch->bytes + (start - patch->position),
                   end - start);
    }
    return true;
}

/* Reading */

static uint64_t header_checksum(const struct header *header) {
    return disk_checksum(header, offsetof(struct header, checksum), 0);
}

static uint64_t record_checksum(const uint8_t *record, uint64_t size) {
    return disk_checksum(record + sizeof(uint64_t), size - sizeof(uint64_t), 0);
}

/* False unless a whole record starts there. */
static bool read_record(const struct state_folder *folder, const uint8_t *manifest, uint64_t at,
                        struct record_header *record) {
    if (folder->size - at < sizeof *record)
        return false;
    memcpy(record, manifest + at, sizeof *record);
    return record->tag == folder->nonce + at && record->size >= sizeof *record &&
           record->size <= folder->size - at && record->size % RECORD_ALIGNMENT == 0 &&
           record->checksum == record_checksum(manifest + at, record->size);
}

static bool is_padded(const char *text, size_t size) {
    size_t length = strnlen(text, size);
    for (size_t i = length; i < size; i++)
        if (text[i])
            return false;
    return length < size;
}

static bool stored_is_sound(const struct stored *stored) {
    struct array_type type;
    struct error unused;
    if (!is_padded(stored->key.name, sizeof stored->key.name) || !name_is_valid(stored->key.name))
        return false;
    if (!stored->file)
        return !stored->patch_bytes;
    return memchr(stored->audience.text, '\0', sizeof stored->audience.text) &&
           stored->audience.kind <= AUDIENCE_GROUP && stored->kind <= LAST_NAME_KIND &&
           stored->file <= MAX_COMMIT && stored->length <= MAX_COMMIT &&
           stored->patch_bytes <= stored->length &&
           (stored->length | stored->patch_bytes) % EXTENT_ALIGNMENT == 0 &&
           array_type_init(&type, stored->dtype, stored->rank, stored->shape, &unused) &&
           array_type_bytes(&type) <= stored->length;
}

static bool fail_damaged(uint64_t at, struct error *error) {
    return fail(error, GPUOPS_DISK_FAILED, "its manifest is damaged after byte %" PRIu64, at);
}

static bool parse_changes(struct state_folder *folder, const uint8_t *manifest, uint64_t at,
                          uint64_t end, struct error *error) {
    while (at < end) {
        struct stored_change change = {0};
        if (end - at < sizeof change.stored)
            return fail_damaged(at, error);
        memcpy(&change.stored, manifest + at, sizeof change.stored);
        uint64_t size = change.stored.patch_bytes;
        if (!stored_is_sound(&change.stored) || size > end - at - sizeof change.stored)
            return fail_damaged(at, error);
        at += sizeof change.stored;
        if (!make_room_for(folder, &change.stored.key) ||
            (size && !(change.patch = malloc(sizeof *change.patch + size))))
            return fail_no_memory(error);
        if (size) {
            *change.patch = (struct patch){.position = change.stored.length - size, .size = size};
            memcpy(change.patch->bytes, manifest + at, size);
        }
        folder->last_file = MAX(folder->last_file, change.stored.file);
        apply(folder, &change);
        at += size;
    }
    return true;
}

bool state_folder_parse(struct state_folder *folder, const uint8_t *manifest, size_t size,
                        struct error *error) {
    struct header header = {0};
    memcpy(&header, manifest, MIN(size, sizeof header));
    bool has_magic = !memcmp(header.magic, MAGIC, sizeof MAGIC);
    if (size >= sizeof header && has_magic && header.format != DISK_FORMAT)
        return fail(error, GPUOPS_DISK_FAILED,
                    "its manifest has format %u, and this release reads %d", header.format,
                    DISK_FORMAT);
    if (size < sizeof header || !has_magic || header.checksum != header_checksum(&header))
        return fail_damaged(0, error);
    if (header.size != size)
        return fail(error, GPUOPS_DISK_FAILED,
                    "its manifest is damaged: it has %zu bytes, not %" PRIu64, size, header.size);
    folder->nonce = header.nonce;
    folder->size = size;
    struct record_header record;
    uint64_t at = sizeof header;
    for (; read_record(folder, manifest, at, &record); at += record.size) {
        if (record.last_stamp > MAX_COMMIT)
            return fail_damaged(at, error);
        if (!parse_changes(folder, manifest, at + sizeof record, at + record.size, error))
            return false;
        folder->last_stamp = MAX(folder->last_stamp, record.last_stamp);
    }
    /* A record is written only when all before it are on disk. So one that is torn is the last. */
    for (uint64_t later = at; later < size; later += RECORD_ALIGNMENT)
        if (read_record(folder, manifest, later, &record))
            return fail_damaged(at, error);
    return at > sizeof header || fail_damaged(at, error);
}

static bool sync_path(const char *path) {
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd >= 0 && !fsync(fd);
}

/* With its parents. */
static bool make_folder(const struct state_folder *folder) {
    char path[sizeof folder->path], parent[sizeof path + 3];
    for (size_t end = 1; end <= strlen(folder->path); end++) {
        if (folder->path[end] && folder->path[end] != '/')
            continue;
        snprintf(path, end + 1, "%s", folder->path);
        snprintf(parent, sizeof parent, "%s/..", path);
        if (access(path, F_OK) && (mkdir(path, 0700) ? errno != EEXIST : !sync_path(parent)))
            return false;
    }
    return true;
}

static void close_listing(DIR **listing) {
    if (*listing)
        closedir(*listing);
}

static bool next_data_file(DIR *listing, uint64_t *file) {
    errno = 0;
    for (const struct dirent *entry; (entry = readdir(listing)); errno = 0)
        if (data_file_name_parse(entry->d_name, file) && *file <= MAX_COMMIT)
            return true;
    return false;
}

static bool read_manifest(struct state_folder *folder, struct error *error) {
    CLEANUP(close_listing) DIR *listing = opendir(folder->path);
    for (uint64_t file; listing && next_data_file(listing, &file);)
        folder->last_file = MAX(folder->last_file, file);
    if (!listing || errno)
        return state_folder_fail(folder, "list", "", error);
    CLEANUP(close_fd) int fd = openat(folder->fd, MANIFEST, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == ENOENT)
        return !folder->last_file ||
               fail(error, GPUOPS_DISK_FAILED, "it has data files, but no manifest");
    struct stat status;
    if (fd < 0 || fstat(fd, &status))
        return state_folder_fail(folder, "read", MANIFEST, error);
    if (status.st_size > MAX_MANIFEST_BYTES)
        return fail_damaged(MAX_MANIFEST_BYTES, error);
    CLEANUP(free_pointer) uint8_t *manifest = malloc((size_t)status.st_size + 1);
    if (!manifest)
        return fail_no_memory(error);
    return read_at(fd, manifest, (size_t)status.st_size, 0)
               ? state_folder_parse(folder, manifest, (size_t)status.st_size, error)
               : state_folder_fail(folder, "read", MANIFEST, error);
}

/* This kind of lock is not inherited, so a child that has yet to execute does not prolong it. */
static enum folder_result lock_folder(struct state_folder *folder, struct error *error) {
    struct flock whole = {.l_type = F_WRLCK};
    folder->lock = openat(folder->fd, LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (folder->lock >= 0 && !fcntl(folder->lock, F_SETLK, &whole))
        return FOLDER_OPEN;
    if (folder->lock >= 0 && (errno == EAGAIN || errno == EACCES)) {
        fcntl(folder->lock, F_GETLK, &whole);
        error_format(error, GPUOPS_DISK_FAILED, "another daemon (pid %d) is using it", whole.l_pid);
        return FOLDER_IN_USE;
    }
    state_folder_fail(folder, "lock", LOCK, error);
    return faccessat(folder->fd, MANIFEST, F_OK, 0) && errno == ENOENT ? FOLDER_MISSING
                                                                       : FOLDER_UNREADABLE;
}

enum folder_result state_folder_open(struct state_folder *folder, const char *path,
                                     struct error *error) {
    *folder = (struct state_folder){.fd = -1, .lock = -1, .manifest = -1, .needs_checkpoint = true};
    snprintf(folder->path, sizeof folder->path, "%s", path);
    if (!make_folder(folder)) {
        state_folder_fail(folder, "make", "", error);
        return FOLDER_MISSING;
    }
    if ((folder->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0) {
        state_folder_fail(folder, "open", "", error);
        return FOLDER_UNREADABLE;
    }
    enum folder_result locked = lock_folder(folder, error);
    return locked == FOLDER_OPEN && !read_manifest(folder, error) ? FOLDER_UNREADABLE : locked;
}

void state_folder_close(struct state_folder *folder) {
    struct stored_name *name = folder->names;
    HASH_CLEAR(hh, folder->names);
    while (name) {
        struct stored_name *next = name->hh.next;
        drop_patches(name);
        free(name);
        name = next;
    }
    close_fd(&folder->manifest);
    close_fd(&folder->lock);
    close_fd(&folder->fd);
}

/* Writing */

static void finish_record(uint8_t *bytes, uint64_t size, uint64_t tag, uint64_t last_stamp) {
    struct record_header record = {.tag = tag, .size = size, .last_stamp = last_stamp};
    memcpy(bytes, &record, sizeof record);
    record.checksum = record_checksum(bytes, size);
    memcpy(bytes, &record, sizeof record);
}

/* After an fsync that failed, the bytes count as lost, so each attempt writes them all. */
static bool write_patches(const struct state_folder *folder, const struct stored_name *name,
                          struct error *error) {
    struct file_name file = data_file_name(name->stored.file);
    CLEANUP(close_fd) int fd = openat(folder->fd, file.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    bool written = fd >= 0;
    for (const struct patch *patch = name->patches; written && patch; patch = patch->next)
        written = write_at(fd, patch->bytes, patch->size, patch->position);
    return (written && !fdatasync(fd)) || state_folder_fail(folder, "write", file.text, error);
}

static bool write_all_patches(struct state_folder *folder, struct error *error) {
    bool any = false;
    for (const struct stored_name *name = folder->names; name; name = name->hh.next) {
        if (name->patches && !write_patches(folder, name, error))
            return false;
        any |= name->patches != NULL;
    }
    if (any && fsync(folder->fd))
        return state_folder_fail(folder, "write", "", error);
    for (struct stored_name *name = folder->names; name; name = name->hh.next)
        drop_patches(name);
    return true;
}

/* The room is written out, as zeroes, so that a commit's fsync has no metadata to write. */
static bool replace_manifest(struct state_folder *folder, const uint8_t *bytes, size_t size,
                             struct error *error) {
    int fd = openat(folder->fd, NEW_MANIFEST, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool written = fd >= 0;
    /* In pages, since a file system may later write back as much as one write brought. */
    for (size_t at = 0, page = (size_t)getpagesize(); written && at < size; at += page)
        written = write_at(fd, bytes + at, MIN(size - at, page), at);
    if (!written || fdatasync(fd)) {
        state_folder_fail(folder, "write", NEW_MANIFEST, error);
        unlinkat(folder->fd, NEW_MANIFEST, 0);
        close_fd(&fd);
        return false;
    }
    close_fd(&folder->manifest);
    folder->manifest = fd;
    folder->needs_checkpoint =
        renameat(folder->fd, NEW_MANIFEST, folder->fd, MANIFEST) || fsync(folder->fd);
    return !folder->needs_checkpoint || state_folder_fail(folder, "replace", MANIFEST, error);
}

bool state_folder_checkpoint(struct state_folder *folder, uint64_t room, struct error *error) {
    if (!write_all_patches(folder, error))
        return false;
    struct header header = {.format = DISK_FORMAT};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    if (getentropy(&header.nonce, sizeof header.nonce))
        return state_folder_fail(folder, "make a nonce for", MANIFEST, error);
    uint64_t end = sizeof header + sizeof(struct record_header);
    room += room ? RESERVED_ROOM : 0;
    uint8_t *bytes = calloc(1, end + HASH_COUNT(folder->names) * sizeof(struct stored) + room);
    if (!bytes)
        return fail_no_memory(error);
    for (const struct stored_name *name = folder->names; name; name = name->hh.next)
        if (name->stored.file) {
            memcpy(bytes + end, &name->stored, sizeof name->stored);
            end += sizeof name->stored;
        }
    header.size = end + room;
    header.checksum = header_checksum(&header);
    memcpy(bytes, &header, sizeof header);
    finish_record(bytes + sizeof header, end - sizeof header, header.nonce + sizeof header,
                  folder->last_stamp);
    bool is_replaced = replace_manifest(folder, bytes, header.size, error);
    free(bytes);
    if (!is_replaced)
        return false;
    folder->nonce = header.nonce;
    folder->end = end;
    folder->size = header.size;
    return true;
}

static uint64_t usual_room(const struct state_folder *folder) {
    uint64_t bytes = 0;
    for (const struct stored_name *name = folder->names; name; name = name->hh.next)
        bytes += name->stored.length;
    return round_up(MIN(MAX(bytes / ROOM_DIVISOR, (uint64_t)LEAST_ROOM), (uint64_t)MOST_ROOM),
                    RECORD_ALIGNMENT);
}

bool state_folder_was_emptied(const struct state_folder *folder) {
    struct stat status;
    return !fstat(folder->manifest, &status) && !status.st_nlink;
}

/* Writes to a manifest that someone has deleted would succeed. */
static bool has_room(struct state_folder *folder, uint64_t size) {
    folder->was_emptied = state_folder_was_emptied(folder);
    return !folder->needs_checkpoint && folder->end + size <= folder->size && !folder->was_emptied;
}

static bool append_record(struct state_folder *folder, uint8_t *record, uint64_t size,
                          struct error *error) {
    finish_record(record, size, folder->nonce + folder->end, folder->last_stamp);
    folder->needs_checkpoint =
        !write_at(folder->manifest, record, size, folder->end) || fdatasync(folder->manifest);
    if (folder->needs_checkpoint)
        return state_folder_fail(folder, "write", MANIFEST, error);
    folder->end += size;
    /* An empty record, which the next overwrites, lets a reader tell damage from a torn write. */
    uint8_t empty[sizeof(struct record_header)];
    finish_record(empty, sizeof empty, folder->nonce + folder->end, folder->last_stamp);
    write_at(folder->manifest, empty, sizeof empty, folder->end);
    return true;
}

bool state_folder_commit(struct state_folder *folder, struct stored_change *changes,
                         uint64_t last_stamp, struct error *error) {
    uint64_t size = sizeof(struct record_header), spare = sizeof(struct record_header);
    for (struct stored_change *change = changes; change; change = change->next) {
        change->stored.patch_bytes = change->patch ? change->patch->size : 0;
        size += sizeof change->stored + change->stored.patch_bytes;
        spare = change->patch ? RESERVED_ROOM : spare;
        if (!make_room_for(folder, &change->stored.key))
            return fail_no_memory(error);
    }
    folder->last_stamp = last_stamp;
    if (!has_room(folder, size + spare) &&
        !state_folder_checkpoint(folder, size + usual_room(folder), error))
        return false;
    uint8_t *record = malloc(size);
    if (!record)
        return fail_no_memory(error);
    uint8_t *at = record + sizeof(struct record_header);
    for (const struct stored_change *change = changes; change; change = change->next) {
        at = mempcpy(at, &change->stored, sizeof change->stored);
        if (change->patch)
            at = mempcpy(at, change->patch->bytes, change->patch->size);
    }
    bool is_committed = append_record(folder, record, size, error);
    free(record);
    for (struct stored_change *change = changes; is_committed && change; change = change->next)
        apply(folder, change);
    return is_committed;
}

void state_folder_sweep(const struct state_folder *folder) {
    CLEANUP(close_listing) DIR *listing = opendir(folder->path);
    for (uint64_t file; listing && next_data_file(listing, &file);) {
        const struct stored_name *name = folder->names;
        while (name && name->stored.file != file)
            name = name->hh.next;
        if (!name)
            unlinkat(folder->fd, data_file_name(file).text, 0);
    }
}
