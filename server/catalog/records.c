/* Upsert, delete and find. Each matches keys with the index, and appends the numbers of the rows
 * that it replaces or deletes to the head. A put builds a new index, which shows repeated keys.
 *
 * An upsert appends its rows first, and the index then takes in their keys from the key column, as
 * it takes in all the others after a restart. While the index is ahead of the catalog it belongs to
 * the job, so one that fails leaves no index, and the next job builds it again. */
#include "server/catalog/records.h"

#include <inttypes.h>

#include "kernels/scalar.h"

enum {
    PIECE_BYTES = 1 << 20,
    /* Work on more keys than take this much goes to a worker. */
    QUICK_BYTES = 8 << 10,
};

/* The state of one match, and the task that works on its pieces. */
struct matching {
    struct task task;
    struct key_match *match; /* not for the worker */
    struct key_index *index;
    struct buffer *piece;
    int64_t capacity;     /* of the piece, in keys */
    int64_t matched;      /* of the keys to delete or find */
    enum key_action step; /* what is done to the piece's keys */
    int64_t count, result_count;
    bool lacked_memory;
};

/* A piece has a row number, a key and a flag for each key. The flag is false for one to skip. */

static int64_t *piece_rows(const struct matching *matching) {
    return (int64_t *)(uintptr_t)matching->piece->address;
}

static uint8_t *piece_keys(const struct matching *matching) {
    return (uint8_t *)(piece_rows(matching) + matching->capacity);
}

static uint8_t *piece_flags(const struct matching *matching, size_t width) {
    return piece_keys(matching) + (size_t)matching->capacity * width;
}

/* As the transaction will leave it. */
static const struct contents *key_column(const struct job *job) {
    return &job->transaction->updates[1].next;
}

static size_t key_width(const struct job *job) {
    return bytes_per_row(&key_column(job)->type);
}

struct array_type key_match_piece_type(const struct array_type *keys, int64_t count) {
    int64_t each = (int64_t)(sizeof(int64_t) + bytes_per_row(keys) + 1);
    return (struct array_type){GPUOPS_U8, 2, {MIN(MAX(count, 1), PIECE_BYTES / each), each}};
}

static struct matching *matching_of(struct job *job) {
    return CONTAINER_OF(job->transaction->task, struct matching, task);
}

/* Null for a put, which starts from nothing. */
static struct collection *collection_of(struct job *job) {
    return matching_of(job)->match->action == KEYS_PUT
               ? NULL
               : job->transaction->updates[0].entry->collection;
}

static void match_piece(struct task *task) {
    struct matching *matching = CONTAINER_OF(task, struct matching, task);
    struct key_index *index = matching->index;
    matching->result_count = 0;
    if ((matching->lacked_memory = !key_index_grow(index)))
        return;
    const uint8_t *key = piece_keys(matching), *flags = piece_flags(matching, index->width);
    for (int64_t i = 0; i < matching->count; i++, key += index->width) {
        int64_t row = matching->step == KEYS_UPSERT   ? key_index_add(index, key, flags[i])
                      : !flags[i]                     ? -1
                      : matching->step == KEYS_DELETE ? key_index_delete(index, key)
                                                      : key_index_find(index, key);
        if (row >= 0 || matching->step == KEYS_FIND)
            piece_rows(matching)[matching->result_count++] = row;
    }
}

static void free_matching(struct task *task) {
    struct matching *matching = CONTAINER_OF(task, struct matching, task);
    key_index_free(matching->index);
    buffer_drop(matching->piece);
    free(matching);
}

/* It takes the index and about 10 bytes a row, and an owner at the quota must be able to delete. */
static void waive_quota_to_delete(struct job *job, bool waived) {
    job->transaction->catalog->allocator->ignores_quotas =
        waived && matching_of(job)->match->action == KEYS_DELETE;
}

static job_stage next_piece;

static enum job_state take_results(struct job *job) {
    struct transaction *transaction = job->transaction;
    struct matching *matching = matching_of(job);
    struct key_match *match = matching->match;
    int64_t count = matching->result_count;
    if (matching->lacked_memory)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory for the index of keys");
    if (matching->step == KEYS_FIND) {
        memcpy(match->rows + matching->matched - count, piece_rows(matching),
               (size_t)count * sizeof(int64_t));
        return next_piece(job);
    }
    if (count && match->action == KEYS_PUT)
        return job_fail(job, GPUOPS_INVALID, "row %" PRId64 " has the same key as a later one",
                        piece_rows(matching)[0]);
    struct contents *head = &transaction->updates[0].next;
    uint64_t end = array_type_bytes(&head->type);
    waive_quota_to_delete(job, true);
    bool has_room = !count || transaction_extend(transaction, 0, count);
    waive_quota_to_delete(job, false);
    if (!has_room)
        return JOB_DONE;
    transaction_copy(transaction, &match->piece, head->version, end,
                     (uint64_t)count * sizeof(int64_t));
    match->dead_count += count;
    return next_piece(job);
}

static enum job_state start_piece(struct job *job) {
    struct matching *matching = matching_of(job);
    struct collection *collection = collection_of(job);
    if (!transaction_rows_fitted(job->transaction))
        return JOB_DONE;
    if (!matching->index && collection) {
        matching->index = collection->index;
        collection->index = NULL;
    }
    if (!matching->index)
        matching->index =
            key_index_new(job->transaction->updates[0].entry->owner->account, key_width(job));
    struct key_index *index = matching->index;
    if (!index)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    waive_quota_to_delete(job, true);
    bool has_room = key_index_reserve(index, key_column(job)->type.shape[0], &job->error);
    waive_quota_to_delete(job, false);
    if (!has_room)
        return JOB_DONE;
    int64_t work = matching->count + (index->capacity < index->reserved ? index->reserved : 0);
    if ((uint64_t)work * index->width <= QUICK_BYTES) {
        match_piece(&matching->task);
        return take_results(job);
    }
    task_start(TASK_KEYS, &matching->task);
    return job_await_task(job, &matching->task, "the index of keys", take_results);
}

static void copy_to_piece(struct transaction *transaction, struct buffer *from, uint64_t offset,
                          const uint8_t *to, uint64_t size) {
    const struct matching *matching = matching_of(transaction->job);
    struct copy_step *copy = &transaction_step(transaction, STEP_COPY)->copy;
    copy->source =
        transaction_operand(transaction, &(struct array){.buffer = from, .type.dtype = GPUOPS_U8});
    copy->source.offset = (int64_t)offset;
    copy->target = transaction_operand(transaction, &matching->match->piece);
    copy->target.offset = (int64_t)((uintptr_t)to - matching->piece->address);
    copy->size = size;
}

/* Rows that are committed may be dead. Those of this upsert or put are all live. */
static void read_stored_keys(struct transaction *transaction, int64_t first) {
    struct matching *matching = matching_of(transaction->job);
    const struct collection *collection = collection_of(transaction->job);
    const struct contents *keys = key_column(transaction->job);
    size_t width = key_width(transaction->job);
    bool is_committed = collection && first < collection_rows(collection);
    int64_t end = is_committed ? collection_rows(collection) : keys->type.shape[0];
    matching->step = KEYS_UPSERT;
    matching->count = MIN(end - first, matching->capacity);
    size_t count = (size_t)matching->count;
    copy_to_piece(transaction, &keys->version->buffer, (uint64_t)first * width,
                  piece_keys(matching), count * width);
    if (is_committed)
        copy_to_piece(transaction, collection->masks[0].buffer, (uint64_t)first,
                      piece_flags(matching, width), count);
    else
        memset(piece_flags(matching, width), true, count);
}

/* False if the key column's dtype cannot hold it, so that no record has it. */
static bool convert_key(const struct key_match *match, int64_t at, gpuops_dtype dtype, void *key) {
    union scalar given = scalar_load(match->dtype, match->keys, at);
    uint64_t narrow = 0;
    memcpy(key, &given.u, dtype_size(dtype));
    memcpy(&narrow, key, dtype_size(dtype));
    return scalar_load(dtype, &narrow, 0).u == given.u &&
           (given.i >= 0 || dtype_is_signed(dtype) == dtype_is_signed(match->dtype));
}

static void take_given_keys(struct job *job) {
    struct matching *matching = matching_of(job);
    const struct key_match *match = matching->match;
    gpuops_dtype dtype = key_column(job)->type.dtype;
    size_t width = key_width(job), first = (size_t)matching->matched;
    uint8_t *keys = piece_keys(matching), *flags = piece_flags(matching, width);
    matching->step = match->action;
    matching->count = MIN(match->count - matching->matched, matching->capacity);
    matching->matched += matching->count;
    size_t count = (size_t)matching->count;
    if (dtype == match->dtype) {
        memcpy(keys, (const uint8_t *)match->keys + first * width, count * width);
        memset(flags, true, count);
        return;
    }
    for (size_t i = 0; i < count; i++)
        flags[i] = convert_key(match, (int64_t)(first + i), dtype, keys + i * width);
}

static enum job_state commit_records(struct job *job) {
    struct transaction *transaction = job->transaction;
    struct matching *matching = matching_of(job);
    enum key_action action = matching->match->action;
    if (action == KEYS_PUT && !transaction_attach_collection(transaction))
        return JOB_DONE;
    struct collection *collection = transaction->updates[0].entry->collection;
    if (action == KEYS_PUT || action == KEYS_UPSERT || matching->match->dead_count) {
        transaction_commit(transaction);
        transaction_publish_mask(transaction, collection);
    }
    if (matching->index)
        collection->index = matching->index;
    matching->index = NULL;
    return matching->match->then(job);
}

static enum job_state finish_mask(struct job *job) {
    waive_quota_to_delete(job, true);
    bool has_room = transaction_update_mask(job->transaction, collection_of(job));
    waive_quota_to_delete(job, false);
    return has_room ? transaction_run(job->transaction, commit_records)
                    : job_await_memory(job, finish_mask);
}

static enum job_state next_piece(struct job *job) {
    struct transaction *transaction = job->transaction;
    struct matching *matching = matching_of(job);
    const struct collection *collection = collection_of(job);
    const struct key_index *index =
        matching->index || !collection ? matching->index : collection->index;
    int64_t indexed = index ? index->rows : 0;
    if (indexed < key_column(job)->type.shape[0])
        read_stored_keys(transaction, indexed);
    else if (matching->match->action != KEYS_UPSERT && matching->matched < matching->match->count)
        take_given_keys(job);
    else
        return finish_mask(job);
    return transaction_run(transaction, start_piece);
}

enum job_state transaction_match_keys(struct transaction *transaction, struct key_match *match) {
    struct matching *matching = malloc(sizeof *matching);
    if (!matching)
        return job_fail(transaction->job, GPUOPS_NO_MEMORY, "out of host memory");
    *matching = (struct matching){.task = {.run = match_piece, .destroy = free_matching},
                                  .match = match,
                                  .piece = buffer_hold(match->piece.buffer),
                                  .capacity = match->piece.type.shape[0]};
    transaction->task = &matching->task;
    return next_piece(transaction->job);
}
