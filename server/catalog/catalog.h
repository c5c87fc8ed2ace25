/* The catalog: names, and the version of an array that each points to. */
#pragma once

#include "server/base/users.h"
#include "server/catalog/replica.h"
#include "server/catalog/version.h"

/* Someone who has, or has had, a name. */
struct owner {
    struct owner *next;
    struct account *account;
    struct user_name name;
};

/* What a name stands for. */
struct contents {
    struct version *version; /* null where there is no such array */
    struct array_type type;
    struct audience audience;
    gpuops_name_kind kind;
    bool temporary; /* never saved */
    uint64_t revision, generation;
    uint64_t stamp;       /* the last commit that had the name */
    struct version *redo; /* the rows of a `set` that is committed and perhaps not yet applied */
    uint64_t redo_rows;
};

static inline bool name_kind_is_bundle(gpuops_name_kind kind) {
    return kind == GPUOPS_NAME_BUNDLE || kind == GPUOPS_NAME_FUNCTION;
}

struct entry {
    struct name_key key;
    const struct owner *owner;
    uint32_t slot;
    bool held; /* new readers wait */
    struct contents contents;
    struct collection *collection; /* if this is the head of one */
    struct replica *replica;
    /* Why a name that is on disk has no version. It can only be listed and removed. */
    struct error *unavailable;
    UT_hash_handle hh;
};

struct catalog {
    struct allocator *allocator;
    struct catalog_file file;
    struct entry *entries;
    struct owner *owners;
    bool slot_is_taken[MAX_NAMES];
    uint64_t last_serial;
    struct link snapshots;
    struct disk disk;
    struct wait_queue set_ended; /* readers of entries that are held */
    struct name_lock *locks;     /* see catalog/locks.h */
    /* Has a status if the stored catalog could not be restored. Every name is refused then. */
    struct error trouble;
};

/* The catalog has no file until catalog_restore. */
bool catalog_open(struct allocator *allocator, struct catalog **catalog, struct error *error);
/* Lets go of the memory without removing a name: whoever holds the descriptors keeps it all. */
void catalog_close(struct catalog *catalog);

/* Reading. `name` is "name" or "owner/name", where the owner is a user's name or number. */

/* Null, with the error set, unless the array exists and `who` may read it. */
const struct entry *catalog_find_readable(const struct catalog *catalog, const struct identity *who,
                                          const char *name, struct error *error);
bool entry_is_shared_with(const struct entry *entry, const struct identity *who);

/* Changing, for transactions. */

/* A name that is `who`'s to change, whether or not it exists. */
bool catalog_own_key(struct catalog *catalog, const struct identity *who, const char *name,
                     bool anyones, struct name_key *key, struct error *error);
/* Null, with the error set, unless the array exists. */
struct entry *catalog_find(const struct catalog *catalog, const struct name_key *key,
                           struct error *error);
/* Whatever state it is in, or null. */
struct entry *catalog_look_up(const struct catalog *catalog, const struct name_key *key);
/* The entry for a put, which is made, empty, if there is none. */
struct entry *catalog_claim(struct catalog *catalog, const struct name_key *key,
                            struct error *error);
/* Frees the entry if it is empty, as after a put that failed, or a removal. */
void catalog_release(struct catalog *catalog, struct entry *entry);
/* Waits for the name service, and so is for a worker or for start-up. */
bool audience_parse(const char *text, struct audience *audience, struct error *error);

struct update {
    struct entry *entry;
    struct contents next; /* a revision or a generation of 0 stands for this commit's number */
    /* With a new revision, the rows that differ from the last one's, so that only those are saved;
     * null for all. Numbers past the end are ignored. Rows that are added at the end need no
     * mention, nor do those that are dropped from there. */
    const int64_t *rows;
    size_t row_count;
    bool is_written_in_place; /* anywhere, by a kernel */
    uint64_t reserved_bytes;  /* of the disk quota */
};

/* Makes all the updates at once, and discards the versions that they replace. */
void catalog_commit(struct catalog *catalog, const struct update *updates, size_t count);
/* Commits the entry as it is, so that its copy on disk no longer counts as current. It needs no
 * lock. */
void catalog_touch(struct catalog *catalog, struct entry *entry, bool is_written_in_place);

/* The step that applies a redo, with the array as buffer 0 and the redo as buffer 1. */
struct step redo_step(const struct array_type *type, uint64_t rows);

/* Handover (restore.c) */

/* Restores the catalog among `kept`, or starts one if there is none, and removes the orphans. It
 * then closes the descriptors. On failure it sets `trouble`, and leaves all that as it was. */
bool catalog_restore(struct catalog *catalog, struct stored_fd *kept, size_t count);
/* All that catalog_restore needs. The descriptors stay the catalog's; the caller frees the list. */
struct stored_fd *catalog_descriptors(const struct catalog *catalog, size_t *count);

/* For restore.c: adds an empty entry, whatever the quota, or removes all and their memory.
 */
struct entry *catalog_add(struct catalog *catalog, const struct name_key *key, uint32_t slot,
                          struct error *error);
void catalog_forget_all(struct catalog *catalog);
