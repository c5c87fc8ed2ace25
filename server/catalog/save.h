/* A save: a job that takes one group of names as they are at one moment, and brings their data
 * files up to that moment. saver.c starts it, and commits what it has made.
 *
 * It holds the names' locks only to note that moment. Up to SMALL_SAVE_BYTES it also reads the
 * bytes then, and they become patches. More is read afterwards, while the names go on changing: a
 * put or an append leaves those bytes alone. If they are overwritten, the file keeps what it got,
 * but there is no commit, and the next save first copies its bytes aside on the device. */
#pragma once

#include "server/catalog/locks.h"

enum {
    SMALL_SAVE_BYTES = 256 << 10
};

/* One name's part in a save. */
struct part {
    struct replica *replica;
    struct lock_request lock;
    struct stored_change change;
    struct selection selection;
    uint64_t start;           /* the file's length before */
    struct span *span;        /* the array's memory, held without counting as a reader */
    struct buffer *set_aside; /* or else a copy of the selection */
    bool was_overwritten, is_safe;
};

enum save_outcome {
    SAVE_NOT_BEGUN,
    SAVE_UNDONE,      /* it failed or was stopped, and the files are as before */
    SAVE_OVERWRITTEN, /* the files have gained, but a name was overwritten meanwhile */
    SAVE_WRITTEN,     /* and ready for its commit */
};

struct save {
    struct job job;
    struct job_queue queue;
    struct catalog *catalog;
    struct link link, in_commit;
    /* Called once, when the job and all of its writing have ended. */
    void (*on_end)(struct save *save, enum save_outcome outcome);
    struct error failure;
    bool is_rewrite, is_large, has_begun, keeps_locks, waits_for_locks;
    uint64_t bytes;
    size_t locks_granted;

    struct buffer *staging;
    struct step *steps;
    uint64_t *buffers;
    uint32_t step_count;
    size_t current; /* the part that is being read */
    uint64_t done;  /* of its packed bytes, or of the staging */
    int fd;
    uint32_t task_count;
    struct wait_queue task_ended;
    void (*after_tasks)(struct save *save); /* set once the job has ended */

    size_t count;
    struct part parts[];
};

/* For the group that this name leads, none of which is in a save. False if memory ran out. */
bool save_start(struct replica *leader,
                void (*on_end)(struct save *save, enum save_outcome outcome));
/* Makes the names dirty again, and their files as long as they were. For a small save whose commit
 * has failed. */
void save_put_back(struct save *save);
void save_free(struct save *save);
/* Stops the save if it holds device memory that nothing else does, of `owner` or else of anyone. */
bool save_reclaim(struct save *save, const struct account *owner);

/* On a worker. With `keep`, the file only gets another name. */
void data_file_discard(struct disk *disk, uint64_t file, bool keep);
