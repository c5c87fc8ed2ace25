/* A data file: the bytes of one saved name, as a series of extents. docs/formats.md gives the
 * format. It only grows, and a later extent overrides an earlier one.
 *
 * No extent crosses the end of a window of the file, so windows can be read and checked at once. */
#pragma once

#include "proto/error.h"

enum {
    WINDOW_BYTES = 2 << 20,
    EXTENT_ALIGNMENT = 32,
    DISK_FORMAT = 1,
};

struct file_name {
    char text[32];
};

struct file_name data_file_name(uint64_t file);
bool data_file_name_parse(const char *text, uint64_t *file);

uint64_t disk_checksum(const void *bytes, size_t size, uint64_t seed);
/* All of it, or false with errno set. */
bool write_at(int fd, const void *bytes, size_t size, uint64_t position);
/* Zeroes stand for what is past the end of the file. */
bool read_at(int fd, void *bytes, size_t size, uint64_t position);

/* Writes to `memory` if there is any, else to `fd`. With neither it only counts. */
struct extent_writer {
    uint64_t file, position;
    uint8_t *memory;
    int fd;
};

/* Adds `size` bytes that belong at `offset` of the array. False with errno set. */
bool extents_write(struct extent_writer *writer, uint64_t offset, const uint8_t *bytes,
                   uint64_t size);

/* Bytes of a window, and where they belong in the array. */
struct window_range {
    uint32_t start, size;
    uint64_t offset;
};

/* Checks a window, and lists what it has of an array of `array_bytes`, in order. It moves
 * neighbours together. `ranges` needs room for one in each 2 * EXTENT_ALIGNMENT of `size`. */
bool window_parse(uint64_t file, uint64_t position, uint8_t *window, size_t size,
                  uint64_t array_bytes, struct window_range *ranges, size_t *count,
                  struct error *error);
