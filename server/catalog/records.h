/* Transactions on a collection. Target 0 is its head, whose lock covers the columns, and target
 * i + 1 is column i. The functions that return false have set the job's error. */
#pragma once

#include "server/catalog/collection.h"
#include "server/catalog/transaction.h"

enum {
    COLLECTION_TARGETS = 1 + MAX_COLUMNS
};

/* collection_setup.c */

/* With the head locked: adds so many columns as targets, and finds all. */
bool transaction_find_columns(struct transaction *transaction, size_t count, bool create);
/* Only adds those that the head has, if it is a collection's, and even a damaged one. */
void transaction_add_all_columns(struct transaction *transaction);
/* Adds the steps that make transaction->mask fit the updates, unless the current mask will do.
 * With no collection it starts from nothing. */
bool transaction_update_mask(struct transaction *transaction, struct collection *collection);
/* After the commit. */
void transaction_publish_mask(struct transaction *transaction, struct collection *collection);
/* Gathers a put of each target that the schema has, and a removal of the other columns. The head's
 * source holds the schema. `given_up` has a bit for each column, as for transaction_put. */
bool transaction_put_collection(struct transaction *transaction, uint32_t given_up);
/* Makes the head's collection anew from that schema. Nothing may fail from here to the commit. */
bool transaction_attach_collection(struct transaction *transaction);
/* At start-up, for a head that was restored. Its source is SCHEMA_BYTES of staging. */
job_stage open_restored_collection;

/* records.c */

enum key_action {
    KEYS_UPSERT,
    KEYS_DELETE,
    KEYS_FIND,
    KEYS_PUT, /* those of a new key column, which must all differ */
};

/* Keys that are matched with a collection's, a piece at a time. The caller provides this part. */
struct key_match {
    enum key_action action;
    int64_t count;
    /* To delete and to find. They are of any integer dtype, or text as the key column has it. */
    const void *keys;
    gpuops_dtype dtype;
    int64_t *rows;      /* to find: gets each key's row, or -1 */
    struct array piece; /* in staging, of key_match_piece_type */
    int64_t dead_count; /* gets the number of rows that were replaced or deleted */
    job_stage *then;    /* runs after the commit, with the lock still held */
};

/* For matching `count` keys with a key column of that type. */
struct array_type key_match_piece_type(const struct array_type *keys, int64_t count);
/* For an upsert or a put, the steps that write the rows are gathered. `match` is borrowed. */
enum job_state transaction_match_keys(struct transaction *transaction, struct key_match *match);

/* compaction.c */

/* Whether it has enough dead rows to be worth it. */
bool collection_is_due_for_compaction(const struct collection *collection);
/* With nothing left to commit: gets rid of the dead rows. A lack of memory leaves some, and is no
 * error. */
enum job_state transaction_compact(struct transaction *transaction, job_stage *then);
