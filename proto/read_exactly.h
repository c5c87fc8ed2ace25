/* Reading a known number of bytes from a user's file. */
#pragma once

#include "proto/error.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static inline bool read_exactly(FILE *file, void *buffer, size_t bytes, struct error *error) {
    return fread(buffer, 1, bytes, file) == bytes ||
           fail(error, GPUOPS_INVALID, "%s",
                ferror(file) ? strerror(errno) : "the file is cut short: copy or save it again");
}
