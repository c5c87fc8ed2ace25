/* A replica: a name on disk, and what that lacks. Commits note their changes here, and saver.c acts
 * on them.
 *
 * Names with unsaved changes from one transaction form a group, which is saved in one commit. */
#pragma once

#include "server/catalog/dirty.h"
#include "server/catalog/state_folder.h"
#include "server/engine/job.h"

struct catalog;
struct entry;
struct update;

/* A data file, and how it differs from the array. Only a commit makes it count. */
struct file_copy {
    uint64_t file, length;
    struct dirty dirty;
};

/* Each entry has one, which outlasts it until the disk knows of the removal. */
struct replica {
    struct name_key key;
    struct catalog *catalog;
    struct entry *entry; /* or null */
    uint32_t slot;
    struct account *account;
    uint64_t charged_bytes;

    struct file_copy copy;
    struct file_copy new_copy; /* takes its place once it is written; no file if there is none */
    uint64_t stored_file;      /* the one that the manifest lists */
    bool may_be_stored, may_be_shared; /* on disk, counting commits whose outcome is unknown */
    bool is_damaged;

    /* Stamps, or 0: of the oldest change that no save has taken, of the oldest in the save that
     * runs, and of the newest that someone waits for. */
    uint64_t first_unsaved, first_in_save, wanted;
    uint64_t changed_ns, saved_ns, last_saved_bytes, bytes_in_save;
    uint64_t failure; /* the number of its last one, or 0 if it has been saved since */
    struct replica *leader;
    struct link in_group, in_unsaved;

    struct save *save;
    struct job *large_save, *rewrite; /* to stop them */
    bool is_read_in_place;            /* the save's memory is still the name's */
    bool was_overwritten;             /* there, since the last save began */
    bool was_removed;                 /* since the last save began */
    bool was_reclaimed;               /* the last save had to give its memory back */
    UT_hash_handle hh;
};

struct disk {
    bool is_enabled;
    struct state_folder folder; /* the commit's alone while one runs, but for `path` and `fd` */
    struct replica *names;
    struct link unsaved;
    struct event *timer;
    uint64_t timer_ns; /* when it goes off, or 0 */
    uint64_t last_file;
    uint64_t last_stamp; /* as the manifest has it */

    struct engine *engine;
    struct account account; /* for staging and device memory */
    struct link saves, to_commit;
    uint32_t job_count, large_count;
    bool is_committing, needs_checkpoint;
    bool is_flushing, starts_nothing_large, is_halted;
    struct wait_queue progress;

    struct error last_failure;
    uint64_t failure_count, failed_ns;
    uint64_t failure; /* the number of the last one that holds up every name, or 0 */
};

/* How long a change waits for others to share its save. */
#define SAVE_DELAY_NS (200 * MILLISECOND)
/* The manifest reserves this many commit numbers, and is renewed when half are left. */
#define STAMPS_AHEAD (1ULL << 32)

void disk_init(struct disk *disk, struct allocator *allocator);

struct replica *replica_find(const struct disk *disk, const struct name_key *key);
/* Null if memory ran out. */
struct replica *replica_attach(struct catalog *catalog, struct entry *entry);
/* Frees it, and its slot, if it has no entry and nothing left to do. */
void replica_release(struct replica *replica);
void replica_free_all(struct disk *disk);

/* Before the entries get their new contents. */
void replica_note_commit(struct catalog *catalog, const struct update *updates, size_t count,
                         uint64_t stamp);
/* Notes a change that needs a save, and joins the name's group to that of `with`, unless null. */
void replica_note(struct replica *replica, uint64_t stamp, struct replica *with);
/* For when the data files may be gone: every name that is in memory is to be saved anew. */
void replica_note_loss(struct disk *disk);
/* Moves its changes to the save that is starting, and takes it out of its group. */
void replica_begin(struct replica *replica);
void replica_charge(struct replica *replica, uint64_t bytes);

/* The bytes of the array, or 0 if it is temporary or removed. */
uint64_t replica_array_bytes(const struct replica *replica);
uint64_t replica_dirty_bytes(const struct replica *replica);
bool replica_is_live(const struct replica *replica);

static inline bool replica_lacks(const struct replica *replica, uint64_t stamp) {
    return (replica->first_unsaved && replica->first_unsaved <= stamp) ||
           (replica->first_in_save && replica->first_in_save <= stamp);
}

/* Null after the last. */
static inline struct replica *replica_next_in_group(const struct replica *replica) {
    struct replica *next = CONTAINER_OF(replica->in_group.next, struct replica, in_group);
    return next == replica->leader ? NULL : next;
}

/* Has saver.c look for work by that time. */
void disk_wake_by(struct disk *disk, uint64_t time_ns);
