/* Any bytes as a manifest, whose patches are the data files. The checksums are put right first, or
 * no input would get past them. What is accepted must describe only bytes that are there. A daemon
 * then loads it, and gets the rest of the input as requests. */
#include "server/catalog/state_folder.h"

#include "proto/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/live_daemon.h"

#include <fcntl.h>

enum {
    HEADER_BYTES = 64,
    LARGEST_READ = 1 << 16,
    MOST_NAMES = 8,
};

static uint64_t word(const uint8_t *bytes, size_t at) {
    uint64_t value;
    memcpy(&value, bytes + at, sizeof value);
    return value;
}

static void set_word(uint8_t *bytes, size_t at, uint64_t value) {
    memcpy(bytes + at, &value, sizeof value);
}

static void mend_manifest(uint8_t *bytes, size_t size) {
    if (size < HEADER_BYTES)
        return;
    set_word(bytes, 24, size);
    set_word(bytes, 56, disk_checksum(bytes, 56, 0));
    for (size_t at = HEADER_BYTES, length; size - at >= 32; at += length) {
        length = word(bytes, at + 16);
        if (length < 32 || length > size - at)
            return;
        set_word(bytes, at + 8, word(bytes, 16) + at);
        set_word(bytes, at, disk_checksum(bytes + at + 8, length - 8, 0));
    }
}

static void mend_window(uint8_t *bytes, size_t size, uint64_t file) {
    for (size_t at = 0; at < size && word(bytes, at + 24) <= size - at - 32;) {
        uint64_t length = word(bytes, at + 24), place[] = {file, at, word(bytes, at + 16), length};
        set_word(bytes, at,
                 disk_checksum(bytes + at + 32, length, disk_checksum(place, sizeof place, 0)));
        at += 32 + round_up(length, EXTENT_ALIGNMENT);
    }
}

static void check_name(const struct stored_name *name) {
    const struct stored *stored = &name->stored;
    struct array_type type = stored_type(stored);
    uint64_t bytes = array_type_bytes(&type);
    REQUIRE(stored->file && name_is_valid(stored->key.name) && bytes <= stored->length);
    size_t size = MIN(stored->length, LARGEST_READ), count;
    CLEANUP(free_pointer) uint8_t *window = malloc(size + !size);
    CLEANUP(free_pointer)
    struct window_range *ranges = malloc((size / EXTENT_ALIGNMENT / 2 + 1) * sizeof *ranges);
    REQUIRE(stored_read(name, -1, window, size, 0));
    mend_window(window, size, stored->file);
    struct error error;
    if (!window_parse(stored->file, 0, window, size, bytes, ranges, &count, &error))
        return;
    for (const struct window_range *range = ranges; range < ranges + count; range++)
        REQUIRE(range->start + range->size <= size && range->offset < bytes &&
                range->size <= bytes - range->offset);
}

/* No daemon writes such a file, and it leaves part of the array as its memory was before. */
static bool has_gap(const struct stored *stored, const uint8_t *window) {
    static uint8_t copy[LARGEST_READ];
    static struct window_range ranges[LARGEST_READ / EXTENT_ALIGNMENT / 2 + 1];
    struct array_type type = stored_type(stored);
    uint64_t bytes = array_type_bytes(&type), covered = 0;
    size_t count;
    if (!window_parse(stored->file, 0, memcpy(copy, window, stored->length), stored->length, bytes,
                      ranges, &count, &(struct error){0}))
        return false;
    for (size_t i = 0; i < count && ranges[i].offset <= covered; i++)
        covered = MAX(covered, ranges[i].offset + ranges[i].size);
    return covered < bytes;
}

/* Gives each name a data file of its own, in place of its patches. */
static void fill_folder(const char *path, void *context) {
    const struct state_folder *parsed = context;
    struct state_folder folder;
    struct error error;
    REQUIRE(state_folder_open(&folder, path, &error) == FOLDER_OPEN);
    uint64_t file = 0;
    for (const struct stored_name *name = parsed->names; name; name = name->hh.next) {
        static uint8_t window[LARGEST_READ];
        struct stored_change change = {.stored = name->stored};
        if (change.stored.length > sizeof window || file == MOST_NAMES)
            continue;
        /* Other users would be looked up. */
        change.stored.key.uid = getuid();
        change.stored.file = ++file;
        REQUIRE(stored_read(name, -1, window, change.stored.length, 0));
        mend_window(window, change.stored.length, file);
        if (has_gap(&change.stored, window))
            continue;
        CLEANUP(close_fd)
        int fd = openat(folder.fd, data_file_name(file).text, O_WRONLY | O_CREAT, 0600);
        REQUIRE(write_at(fd, window, change.stored.length, 0));
        REQUIRE(state_folder_commit(&folder, &change, 0, &error));
    }
    state_folder_close(&folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t manifest_size = size < HEADER_BYTES ? size : MIN(word(data, 24), size);
    uint8_t *manifest = memcpy(malloc(manifest_size + !manifest_size), data, manifest_size);
    mend_manifest(manifest, manifest_size);
    struct state_folder folder = {.fd = -1, .lock = -1, .manifest = -1};
    struct error error;
    if (state_folder_parse(&folder, manifest, manifest_size, &error)) {
        for (const struct stored_name *name = folder.names; name; name = name->hh.next)
            check_name(name);
        live_load(fill_folder, &folder);
        live_send_requests(live_connect(), data + manifest_size, size - manifest_size);
        live_disconnect();
    }
    state_folder_close(&folder);
    free(manifest);
    return 0;
}
