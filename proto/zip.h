/* Reads the members of a zip archive, as numpy.savez and savez_compressed write them. libzip would
 * bring OpenSSL into the start of every gpuopsctl. */
#pragma once

#include "proto/error.h"

#include <stdio.h>

struct zip_member {
    uint64_t offset, stored_bytes, bytes;
    uint32_t crc;
    bool is_deflated;
};

typedef bool zip_visitor(void *context, const char *name, const struct zip_member *member,
                         struct error *error);

/* Visits each member, until a visit fails. */
bool zip_list(FILE *archive, zip_visitor *visit, void *context, struct error *error);
/* The member's bytes, as a stream to close. Reading fails with EBADMSG where they are damaged. The
 * archive is not to be used until then. */
FILE *zip_open_member(FILE *archive, const struct zip_member *member, struct error *error);
