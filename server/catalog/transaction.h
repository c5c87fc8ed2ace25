/* A transaction: the one way that names change.
 *
 * It belongs to a job. It locks the names that the job writes and reads, before the job has looked
 * at any of them; fills memory that no reader sees; waits until the descriptor store has that
 * memory; and commits. The functions that return false have set the job's error. */
#pragma once

#include "server/catalog/locks.h"
#include "server/catalog/saver.h"
#include "server/engine/job.h"

/* A name that is written. */
struct target {
    struct name_key key;
    struct array source;   /* the new contents or rows, which the job holds */
    gpuops_name_kind kind; /* what a put makes the name */
    bool temporary;        /* a put makes it so */
    const char *column;    /* what messages call it, if it is a collection's */
    bool is_text;          /* it is a collection's column of text */
    bool adopted;          /* the source's slab becomes the array's */
    bool checked;          /* a step looks for values that the array's dtype cannot hold */
};

struct transaction {
    struct job *job;
    struct catalog *catalog;
    const struct identity *who;
    struct event_base *events;

    size_t count;
    struct target *targets;
    struct update *updates; /* one for each target; owns the versions that are not committed */

    struct lock_request *locks;
    size_t lock_count, locks_granted;
    bool waits_for_locks;

    struct step *steps;
    uint64_t *buffers;
    uint32_t step_count, buffer_count;

    int barrier;
    struct event *barrier_event;
    job_stage *then; /* null until it has first run */

    /* In staging, and the job's to provide. */
    struct array out_of_range; /* for an append or a set: a bool for each target */
    struct array row_numbers;  /* for a set: with room for an i64 each */

    struct executable *executable; /* that applies a set */
    job_stage *after_clearing;
    job_stage *after_set;
    job_stage *if_readers_stay; /* null for a set that must then fail */
    struct version *watched;
    struct wait_queue readers_gone;
    struct event *timer;
    uint64_t held_ns;
    bool may_copy;

    /* Of a change to a collection: see records.h. */
    bool takes_collections;
    size_t first_with_rows; /* the targets before this one are given none */
    struct buffer *mask, *scratch, *staging;
    int64_t mask_capacity;
    struct task *task;
    job_stage *after_change;

    bool written_in_place; /* by a kernel, so the generations rise however the job ends */
    bool is_released;      /* it holds no name any more, and only waits for the disk */
    struct disk_waiter waiter;
};

/* Sets job->transaction, with room for so many names of each sort. */
bool transaction_begin(struct job *job, struct catalog *catalog, const struct identity *who,
                       struct event_base *events, size_t writes, size_t reads);
/* Discards what was not committed, and unlocks. The job may have no transaction. */
void transaction_end(struct job *job);

/* Adds the next target. With `anyones`, another user's name is allowed. */
bool transaction_add_write(struct transaction *transaction, const char *name, bool anyones);
/* For a name that the job reads, after all that it writes. Another user's is not locked, as its
 * owner would then wait for that user. */
void transaction_add_read(struct transaction *transaction, const char *name);
/* For an argument that a kernel may write. Another user's is read-only, and left out. */
void transaction_add_write_in_place(struct transaction *transaction, const char *name);
enum job_state transaction_lock(struct transaction *transaction, job_stage *then);

/* With the locks held */

/* Fails with GPUOPS_CHANGED unless each target has its generation; 0 stands for no such name. */
bool transaction_check_generations(struct transaction *transaction, const uint64_t *generations);
/* Starts each update from what its name holds. With `create`, a missing name is no error. */
bool transaction_find(struct transaction *transaction, bool create);

/* Likewise, and makes each a removal. A name that is only on disk counts too. */
bool transaction_remove(struct transaction *transaction);

/* In place of that and of a commit, before a kernel runs. */
bool transaction_write_in_place(struct transaction *transaction);

/* An operand, and a step, for the work that the transaction is gathering. */
struct operand transaction_operand(struct transaction *transaction, const struct array *array);
struct step *transaction_step(struct transaction *transaction, enum step_kind kind);
/* With no source it zeroes; with no bytes it adds no step. */
void transaction_copy(struct transaction *transaction, const struct array *source,
                      const struct version *target, uint64_t offset, uint64_t size);
/* Runs those steps, while the descriptor store takes in any new slabs, and waits for both. */
enum job_state transaction_run(struct transaction *transaction, job_stage *then);
void transaction_commit(struct transaction *transaction);
/* The last thing after a commit: unlocks the names, and waits until the change is on disk. Writers
 * that wait together share an fsync. The updates and their entries are not to be used again. */
enum job_state transaction_await_disk(struct transaction *transaction, job_stage *then);

/* Each kind of change below only gathers steps: run them, and commit. */

/* put.c. `given_up` says that the source is a device array that nobody will use again. With no
 * buffer in the source, the caller fills the update's version. */
bool transaction_put(struct transaction *transaction, size_t index, bool given_up);
/* Makes a new version hold the source's `bytes`, if there is one, and only zeroes after those. */
void transaction_fill(struct transaction *transaction, const struct array *source,
                      const struct version *version, uint64_t bytes);

/* rows.c: appends, and the rows of sets */

/* Checks that each source is *count rows for its array. A lone row counts as `lone_count`. */
bool transaction_count_rows(struct transaction *transaction, int64_t lone_count, int64_t *count);
/* Adds the steps that write a target's rows, in its array's dtype, at `offset` of `version`. */
void transaction_write_rows(struct transaction *transaction, size_t index, int64_t count,
                            const struct version *version, uint64_t offset);
/* Adds a step that looks for bytes after a null, if the target is text. */
void transaction_check_text(struct transaction *transaction, size_t index);
/* After those have run: whether every value was in its dtype's range, and every text padded. */
bool transaction_rows_fitted(struct transaction *transaction);
/* Gives a target so many more rows, for the caller to write. */
bool transaction_extend(struct transaction *transaction, size_t index, int64_t count);
bool transaction_append(struct transaction *transaction, int64_t count);

/* set.c */

/* With the numbers in `row_numbers`: checks them, and widens them to i64. */
bool transaction_check_row_numbers(struct transaction *transaction);
/* Gives one target a redo with those numbers, if there are any, for the caller to add the rows. */
bool transaction_begin_redo(struct transaction *transaction, size_t index);
bool transaction_stage_set(struct transaction *transaction);
/* In place of a commit, once the job holds none of the arrays. It also finishes a set that an
 * earlier daemon committed. */
enum job_state transaction_apply_set(struct transaction *transaction, job_stage *then);
/* After that, for a transaction that goes on: lets readers in again. */
void transaction_end_set(struct transaction *transaction);
/* Ends a set's wait for readers, if there is one. */
void transaction_stop_watching(struct transaction *transaction);
