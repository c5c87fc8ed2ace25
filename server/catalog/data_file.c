/* Extents, and their checksums. */
#include "server/catalog/data_file.h"

#include "proto/util.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    /* Copying this much on the host takes about as long as one more copy to the device. */
    LARGEST_MOVED_BYTES = 32 << 10
};

struct extent {
    uint64_t checksum;
    char magic[4];
    uint32_t format;
    uint64_t offset, size;
};

_Static_assert(sizeof(struct extent) == EXTENT_ALIGNMENT, "a header fits wherever an extent ends");

static const char MAGIC[4] = "GOEX";

struct file_name data_file_name(uint64_t file) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "%" PRIu64 ".data", file);
    return name;
}

bool data_file_name_parse(const char *text, uint64_t *file) {
    *file = strtoull(text, NULL, 10);
    return !strcmp(text, data_file_name(*file).text);
}

uint64_t disk_checksum(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

bool write_at(int fd, const void *bytes, size_t size, uint64_t position) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pwrite(fd, (const char *)bytes + done, size - done, (off_t)(position + done));
        if (count < 0 && errno != EINTR)
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}

bool read_at(int fd, void *bytes, size_t size, uint64_t position) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)bytes + done, size - done, (off_t)(position + done));
        if (count < 0 && errno != EINTR)
            return false;
        if (!count) {
            memset((char *)bytes + done, 0, size - done);
            break;
        }
        done += (size_t)MAX(count, 0);
    }
    return true;
}

/* It covers the place too, so that an extent of another file or position does not pass. */
static uint64_t extent_checksum(const struct extent *extent, const uint8_t *bytes, uint64_t file,
                                uint64_t position) {
    uint64_t place[] = {file, position, extent->offset, extent->size};
    return disk_checksum(bytes, extent->size, disk_checksum(place, sizeof place, 0));
}

static bool emit(struct extent_writer *writer, const void *bytes, size_t size) {
    if (writer->memory)
        writer->memory = mempcpy(writer->memory, bytes, size);
    else if (writer->fd >= 0 && !write_at(writer->fd, bytes, size, writer->position))
        return false;
    writer->position += size;
    return true;
}

bool extents_write(struct extent_writer *writer, uint64_t offset, const uint8_t *bytes,
                   uint64_t size) {
    static const uint8_t padding[EXTENT_ALIGNMENT];
    for (uint64_t done = 0; done < size;) {
        uint64_t room = WINDOW_BYTES - writer->position % WINDOW_BYTES - sizeof(struct extent);
        struct extent extent = {
            .format = DISK_FORMAT, .offset = offset + done, .size = MIN(size - done, room)};
        memcpy(extent.magic, MAGIC, sizeof MAGIC);
        if (writer->memory || writer->fd >= 0)
            extent.checksum =
                extent_checksum(&extent, bytes + done, writer->file, writer->position);
        if (!emit(writer, &extent, sizeof extent) || !emit(writer, bytes + done, extent.size) ||
            !emit(writer, padding, round_up(extent.size, EXTENT_ALIGNMENT) - extent.size))
            return false;
        done += extent.size;
    }
    return true;
}

static void add_range(uint8_t *window, struct window_range range, struct window_range *ranges,
                      size_t *count) {
    struct window_range *last = *count ? &ranges[*count - 1] : NULL;
    if (last && last->offset + last->size == range.offset && range.size <= LARGEST_MOVED_BYTES) {
        memmove(window + last->start + last->size, window + range.start, range.size);
        last->size += range.size;
    } else {
        ranges[(*count)++] = range;
    }
}

static bool is_zero(const uint8_t *bytes, size_t size) {
    while (size && !bytes[size - 1])
        size--;
    return !size;
}

bool window_parse(uint64_t file, uint64_t position, uint8_t *window, size_t size,
                  uint64_t array_bytes, struct window_range *ranges, size_t *count,
                  struct error *error) {
    *count = 0;
    for (size_t at = 0; at < size;) {
        struct extent extent;
        memcpy(&extent, window + at, sizeof extent);
        size_t start = at + sizeof extent;
        bool is_extent = !memcmp(extent.magic, MAGIC, sizeof MAGIC);
        if (is_extent && extent.format != DISK_FORMAT)
            return fail(error, GPUOPS_DISK_FAILED, "%s has format %u, and this release reads %d",
                        data_file_name(file).text, extent.format, DISK_FORMAT);
        if (!is_extent || extent.size > size - start ||
            extent.checksum != extent_checksum(&extent, window + start, file, position + at) ||
            !is_zero(window + start + extent.size, -extent.size % EXTENT_ALIGNMENT))
            return fail(error, GPUOPS_DISK_FAILED, "%s is damaged or cut short after byte %" PRIu64,
                        data_file_name(file).text, position + at);
        if (extent.size && extent.offset < array_bytes)
            add_range(window,
                      (struct window_range){(uint32_t)start,
                                            (uint32_t)MIN(extent.size, array_bytes - extent.offset),
                                            extent.offset},
                      ranges, count);
        at = start + round_up(extent.size, EXTENT_ALIGNMENT);
    }
    return true;
}
