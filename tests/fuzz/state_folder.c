/* Any bytes as a manifest, and as a window of a data file. The checksums are put right first, or no
 * input would get past them. What is accepted must describe only bytes that are there. */
#include "server/catalog/state_folder.h"

#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

enum {
    HEADER_BYTES = 64,
    LARGEST_READ = 1 << 16,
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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *manifest = memcpy(malloc(size + !size), data, size);
    mend_manifest(manifest, size);
    struct state_folder folder = {.fd = -1, .lock = -1, .manifest = -1};
    struct error error;
    if (state_folder_parse(&folder, manifest, size, &error))
        for (const struct stored_name *name = folder.names; name; name = name->hh.next)
            check_name(name);
    state_folder_close(&folder);
    free(manifest);
    return 0;
}
