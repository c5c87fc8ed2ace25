/* The catalog as it is stored: a memfd that is consistent at every instruction, so that a daemon
 * may die at any. docs/formats.md gives the format.
 *
 * A name has a slot of two records. A commit overwrites the older record of each slot that it
 * changes, stamped with its own number, and then publishes that number with one store. */
#pragma once

#include "kernels/backend.h"
#include "proto/limits.h"
#include "proto/shape.h"

#include <sys/types.h>

enum {
    CATALOG_FORMAT = 1,
    MAX_NAMES = 4096,
    /* Their names must fit in one variable of the next daemon's environment. */
    MAX_STORED_SLABS = 4096,
    MAX_VERSION_SLABS = MAX_ARRAY_SLABS,
    LAST_NAME_KIND = GPUOPS_NAME_SHARED,
};

/* Far more than can be counted to, and far from overflow. */
#define MAX_COMMIT (1ULL << 62)

struct name_key {
    uid_t uid;
    char name[MAX_NAME_LENGTH + 4]; /* padded with zeroes */
};

enum audience_kind {
    AUDIENCE_NONE,
    AUDIENCE_ALL,
    AUDIENCE_GROUP,
};

struct audience {
    uint32_t kind, group;
    char text[48]; /* "none", "all" or "group:GROUP" */
};

struct slab_record {
    uint64_t id, size;
};

struct slot_record {
    uint64_t stamp; /* 0: never written */
    uint32_t owner;
    char name[MAX_NAME_LENGTH + 4]; /* empty: removed */
    struct audience audience;
    uint64_t revision, generation;
    uint32_t dtype, rank;
    int64_t shape[GPUOPS_MAX_RANK];
    uint64_t redo_rows; /* 0 unless a `set` is committed and perhaps not yet applied */
    struct slab_record redo;
    uint64_t slab_count;
    struct slab_record slabs[MAX_VERSION_SLABS];
    uint32_t kind, temporary;
    char removed[MAX_NAME_LENGTH + 4]; /* in a free slot, the name that it had */
    char unused[116];
};

struct catalog_image {
    char magic[8];
    uint32_t format;
    uint32_t slot_count;
    uint64_t committed;
    uint64_t last_slab_id;
    char backend[16];
    char device[48];
    struct slot_record slots[][2];
};

struct catalog_file {
    int fd;
    struct catalog_image *image;
};

/* As it is stored, so a column's "NAME:0" is. */
bool name_is_valid(const char *name);

/* A redo slab holds the rows' numbers, as i64, and from this offset the rows. */
static inline uint64_t redo_data_offset(uint64_t rows) {
    return (rows * sizeof(int64_t) + 255) / 256 * 256;
}

static inline uint64_t bytes_per_row(const struct array_type *type) {
    uint64_t bytes = dtype_size(type->dtype);
    for (uint32_t axis = 1; axis < type->rank; axis++)
        bytes *= (uint64_t)type->shape[axis];
    return bytes;
}

bool catalog_file_create(struct catalog_file *file, const struct backend *backend,
                         struct error *error);
/* Checks all of a stored catalog, and changes nothing in it. The descriptor stays the caller's. */
bool catalog_file_attach(struct catalog_file *file, int fd, const struct backend *backend,
                         struct error *error);
/* Erases what an unfinished commit wrote. Needed before the first commit to an attached file. */
void catalog_file_recover(struct catalog_file *file);
void catalog_file_detach(struct catalog_file *file);

/* What the slot holds, or null if it is free. */
const struct slot_record *catalog_file_read(const struct catalog_file *file, uint32_t slot);
/* The commit that freed the slot by removing a name, or 0. */
uint64_t catalog_file_removal(const struct catalog_file *file, uint32_t slot, struct name_key *key);
struct array_type record_type(const struct slot_record *record);

/* Adds a slot, with its memory, so that no commit can fail. */
bool catalog_file_extend(struct catalog_file *file, struct error *error);
/* Gives a blank record to fill in. It counts from the next commit on. */
struct slot_record *catalog_file_write(struct catalog_file *file, uint32_t slot);
void catalog_file_commit(struct catalog_file *file);
