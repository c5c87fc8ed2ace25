/* The state folder: a manifest, and the data files that it lists. docs/formats.md gives the format.
 *
 * A commit adds a record to the manifest, and is one write and one fsync. A small change travels
 * inside its record, as a patch. A checkpoint writes the patches to their data files, and replaces
 * the manifest with one that starts afresh.
 *
 * All of this blocks. One thread at a time may use a folder's table and manifest. */
#pragma once

#include "server/catalog/catalog_file.h"
#include "server/catalog/data_file.h"

#include <uthash.h>

/* A name, as a record of the manifest has it. */
struct stored {
    struct name_key key;
    struct audience audience;
    uint64_t stamp;  /* the catalog's commit that it is a copy of */
    uint64_t file;   /* 0: removed */
    uint64_t length; /* how much of that file counts */
    uint64_t patch_bytes;
    uint32_t kind, unused;
    uint32_t dtype, rank;
    int64_t shape[GPUOPS_MAX_RANK];
    char padding[16];
};

/* Bytes of a data file that so far are only in the manifest. */
struct patch {
    struct patch *next;
    uint64_t position, size;
    uint8_t bytes[];
};

struct stored_change {
    struct stored_change *next;
    struct stored stored;
    struct patch *patch; /* the end of the file, or null. A commit that succeeds takes it. */
};

struct stored_name {
    struct stored stored;
    struct patch *patches, *last_patch;
    UT_hash_handle hh;
};

struct state_folder {
    char path[1100];
    int fd, lock, manifest;
    struct stored_name *names;
    uint64_t last_file;  /* the highest id at opening */
    uint64_t last_stamp; /* no commit of any catalog has had a higher number */
    uint64_t nonce, end, size;
    /* The manifest may hold more than the table does. No data file may change until it is replaced.
     */
    bool needs_checkpoint;
    bool was_emptied; /* as the last commit found */
};

enum folder_result {
    FOLDER_OPEN,
    FOLDER_MISSING,    /* it cannot be made, so it has nothing to lose */
    FOLDER_IN_USE,     /* by another daemon */
    FOLDER_UNREADABLE, /* or damaged, or of another format */
};

/* Makes the folder if need be, locks it and reads the manifest. It changes no file. Close the
 * folder whatever this gives. */
enum folder_result state_folder_open(struct state_folder *folder, const char *path,
                                     struct error *error);
void state_folder_close(struct state_folder *folder);
/* The part of that which fills the table. */
bool state_folder_parse(struct state_folder *folder, const uint8_t *manifest, size_t size,
                        struct error *error);

struct stored_name *state_folder_find(const struct state_folder *folder,
                                      const struct name_key *key);
void state_folder_forget(struct state_folder *folder, struct stored_name *name);
struct array_type stored_type(const struct stored *stored);
/* Part of a name's data file with its patches. `fd` is -1 if there is no such file. */
bool stored_read(const struct stored_name *name, int fd, uint8_t *bytes, size_t size,
                 uint64_t position);

/* Whether someone has deleted the manifest since it was written, and so perhaps the data files. */
bool state_folder_was_emptied(const struct state_folder *folder);
/* Saves all of the changes or none. What their files have outside patches must be on disk. */
bool state_folder_commit(struct state_folder *folder, struct stored_change *changes,
                         uint64_t last_stamp, struct error *error);
/* Leaves `room` for records in the new manifest. */
bool state_folder_checkpoint(struct state_folder *folder, uint64_t room, struct error *error);
/* Deletes the data files that no name has. Only straight after a checkpoint at start. */
void state_folder_sweep(const struct state_folder *folder);

/* For any thread. Gives false, having explained errno. */
bool state_folder_fail(const struct state_folder *folder, const char *verb, const char *file,
                       struct error *error);
