/* Compaction. With room for a copy, it is a put of each column's live rows and of a head with no
 * dead ones. Without, it takes rounds: each is a set that moves the last live rows into the first
 * dead ones, and cuts the columns short. */
#include "server/catalog/records.h"
#include "server/memory/staging.h"

enum {
    /* With the quarter that a growing array has spare, memory stays under twice the live rows. */
    LIVE_ROWS_FOR_EACH_DEAD = 4,
    /* New slabs take about a millisecond, which is not worth less than either of these. */
    LEAST_DEAD_ROWS = 1024,
    LEAST_DEAD_BYTES = 1 << 20,
    /* Rows for which the owner may go over its quota, or a full collection could never shrink. */
    ROUND_BYTES = 16 << 20,
    ROUND_ROWS = 1 << 15,
};

static struct collection *collection_of(const struct transaction *transaction) {
    return transaction->updates[0].entry->collection;
}

static int64_t dead_rows(const struct collection *collection) {
    return dead_row_count(&collection->head->contents.type);
}

static struct array whole(const struct contents *contents) {
    return (struct array){.buffer = &contents->version->buffer, .type = contents->type};
}

static struct array mask_of(const struct collection *collection) {
    return (struct array){.buffer = collection->masks[0].buffer, .type.dtype = GPUOPS_BOOL};
}

/* The scratch starts with row numbers. */
static struct array found_rows(const struct transaction *transaction) {
    return (struct array){.buffer = transaction->scratch, .type.dtype = GPUOPS_I64};
}

static void find_rows(struct transaction *transaction, struct operand flags, int64_t count) {
    struct array rows = found_rows(transaction);
    transaction_step(transaction, STEP_NONZERO)->nonzero =
        (struct nonzero_step){.mask = flags,
                              .output = transaction_operand(transaction, &rows),
                              .length = collection_rows(collection_of(transaction)),
                              .count = count};
}

static void gather_rows(struct transaction *transaction, size_t index, const struct array *rows,
                        int64_t count, const struct version *target, uint64_t offset) {
    struct array old = whole(&transaction->updates[index].entry->contents);
    struct array output = {(struct buffer *)&target->buffer, offset, old.type};
    struct gather_step *gather = &transaction_step(transaction, STEP_GATHER)->gather;
    *gather = gather_rows_step(&old.type, count).gather;
    gather->table = transaction_operand(transaction, &old);
    gather->indices = transaction_operand(transaction, rows);
    gather->output = transaction_operand(transaction, &output);
}

/* A new version of that length, for the caller to fill. */
static bool put_anew(struct transaction *transaction, size_t index, int64_t length) {
    struct target *target = &transaction->targets[index];
    const struct contents *now = &transaction->updates[index].entry->contents;
    target->kind = now->kind;
    target->source = (struct array){.type = now->type};
    target->source.type.shape[0] = length;
    return transaction_put(transaction, index, false);
}

static bool put_head(struct transaction *transaction, int64_t dead) {
    struct array old = whole(&transaction->updates[0].entry->contents);
    if (!put_anew(transaction, 0, SCHEMA_BYTES / (int64_t)sizeof(int64_t) + dead))
        return false;
    transaction_copy(transaction, &old, transaction->updates[0].next.version, 0, SCHEMA_BYTES);
    return true;
}

static void renumber(struct transaction *transaction) {
    collection_forget_rows(collection_of(transaction));
    transaction_publish_mask(transaction, collection_of(transaction));
    buffer_drop(transaction->scratch);
    transaction->scratch = NULL;
}

/* The change itself has succeeded, and the next one tries again. */
static enum job_state give_up(struct transaction *transaction) {
    transaction->job->error.status = GPUOPS_OK;
    return transaction->after_change(transaction->job);
}

static enum job_state prepare_and_run(struct transaction *transaction, bool past_quota,
                                      bool (*prepare)(struct transaction *), job_stage *then) {
    struct allocator *allocator = transaction->catalog->allocator;
    allocator->ignores_quotas = transaction->job->ignores_quotas = past_quota;
    bool prepared = prepare(transaction);
    allocator->ignores_quotas = false;
    return prepared ? transaction_run(transaction, then) : give_up(transaction);
}

/* By a copy */

static bool prepare_copy(struct transaction *transaction) {
    const struct collection *collection = collection_of(transaction);
    int64_t live = collection_length(collection);
    if (live && !job_alloc(transaction->job, PURPOSE_SCRATCH, (uint64_t)live * sizeof(int64_t),
                           &transaction->scratch))
        return false;
    struct array mask = mask_of(collection), rows = found_rows(transaction);
    if (live)
        find_rows(transaction, transaction_operand(transaction, &mask), live);
    for (size_t i = 1; i < transaction->count; i++) {
        if (!put_anew(transaction, i, live))
            return false;
        if (live)
            gather_rows(transaction, i, &rows, live, transaction->updates[i].next.version, 0);
    }
    return put_head(transaction, 0) && transaction_update_mask(transaction, NULL);
}

static enum job_state commit_copy(struct job *job) {
    transaction_commit(job->transaction);
    renumber(job->transaction);
    return job->transaction->after_change(job);
}

/* In place. `row_numbers` has three parts, each for as many rows as a round cuts off: the first
 * dead rows, the live ones among those that are cut off, and the mask of those. */

static int64_t rows_to_cut(const struct collection *collection) {
    int64_t fitting = (int64_t)(ROUND_BYTES / collection_row_bytes(collection));
    return MIN(dead_rows(collection), MIN(MAX(fitting, 1), ROUND_ROWS));
}

static struct array staged_part(const struct transaction *transaction, int part) {
    struct array array = transaction->row_numbers;
    array.offset = (uint64_t)part * ROUND_ROWS * sizeof(int64_t);
    return array;
}

static void copy_to_part(struct transaction *transaction, int part, const struct array *source,
                         int64_t offset, int64_t size) {
    struct array target = staged_part(transaction, part);
    struct copy_step *copy = &transaction_step(transaction, STEP_COPY)->copy;
    copy->source = transaction_operand(transaction, source);
    copy->source.offset = offset;
    copy->target = transaction_operand(transaction, &target);
    copy->size = (uint64_t)size;
}

static bool prepare_finding(struct transaction *transaction) {
    const struct collection *collection = collection_of(transaction);
    int64_t rows = collection_rows(collection), cut = rows_to_cut(collection);
    uint64_t listed = round_up((uint64_t)dead_rows(collection) * sizeof(int64_t), ARRAY_ALIGNMENT);
    if (!job_alloc(transaction->job, PURPOSE_SCRATCH, listed + (uint64_t)rows,
                   &transaction->scratch))
        return false;
    struct array mask = mask_of(collection), dead = found_rows(transaction);
    struct array flags = {transaction->scratch, listed, mask.type};
    struct map_step *invert = &transaction_step(transaction, STEP_MAP)->map;
    invert->elements.rank = 1;
    invert->elements.shape[0] = rows;
    invert->elements.inputs[0] = (struct strided){transaction_operand(transaction, &mask), {1}};
    invert->elements.formula = (struct formula){
        .length = 2,
        .input_count = 1,
        .result_dtype = GPUOPS_BOOL,
        .code = {{OP_INPUT, GPUOPS_BOOL, 0, 0, 0, 0}, {OP_LOGICAL_NOT, GPUOPS_BOOL, 0, 0, 0, 0}}};
    invert->output = (struct strided){transaction_operand(transaction, &flags), {1}};
    find_rows(transaction, invert->output.at, dead_rows(collection));
    copy_to_part(transaction, 0, &dead, 0, cut * (int64_t)sizeof(int64_t));
    copy_to_part(transaction, 2, &mask, rows - cut, cut);
    return true;
}

static bool prepare_moves(struct transaction *transaction) {
    const struct collection *collection = collection_of(transaction);
    int64_t cut = rows_to_cut(collection), length = collection_rows(collection) - cut, count = 0;
    struct array sources = staged_part(transaction, 1), flags = staged_part(transaction, 2);
    for (int64_t i = 0; i < cut; i++)
        if (((const uint8_t *)(uintptr_t)array_address(&flags))[i])
            ((int64_t *)(uintptr_t)array_address(&sources))[count++] = length + i;
    transaction->row_numbers.type.shape[0] = count;
    for (size_t i = 1; i < transaction->count; i++) {
        struct contents *next = &transaction->updates[i].next;
        next->type.shape[0] = length;
        if (!transaction_begin_redo(transaction, i))
            return false;
        if (count)
            gather_rows(transaction, i, &sources, count, next->redo,
                        redo_data_offset((uint64_t)count));
    }
    int64_t dead = dead_rows(collection) - cut;
    if (!put_head(transaction, dead))
        return false;
    struct array rows = found_rows(transaction);
    if (dead) {
        transaction_copy(transaction, &rows, transaction->updates[0].next.version, SCHEMA_BYTES,
                         (uint64_t)dead * sizeof(int64_t));
        transaction->steps[transaction->step_count - 1].copy.source.offset =
            count * (int64_t)sizeof(int64_t);
    }
    return transaction_update_mask(transaction, NULL);
}

static job_stage start_round;

static enum job_state end_round(struct job *job) {
    struct transaction *transaction = job->transaction;
    renumber(transaction);
    transaction_end_set(transaction);
    return dead_rows(collection_of(transaction)) ? start_round(job)
                                                 : transaction->after_change(job);
}

static enum job_state abandon_round(struct job *job) {
    transaction_end_set(job->transaction);
    return give_up(job->transaction);
}

static enum job_state apply_moves(struct job *job) {
    job->transaction->if_readers_stay = abandon_round;
    return transaction_apply_set(job->transaction, end_round);
}

static enum job_state stage_moves(struct job *job) {
    return prepare_and_run(job->transaction, true, prepare_moves, apply_moves);
}

static enum job_state start_round(struct job *job) {
    return prepare_and_run(job->transaction, true, prepare_finding, stage_moves);
}

bool collection_is_due_for_compaction(const struct collection *collection) {
    uint64_t dead = (uint64_t)dead_rows(collection);
    return dead * LIVE_ROWS_FOR_EACH_DEAD > (uint64_t)collection_length(collection) &&
           (dead >= LEAST_DEAD_ROWS || dead * collection_row_bytes(collection) >= LEAST_DEAD_BYTES);
}

enum job_state transaction_compact(struct transaction *transaction, job_stage *then) {
    const struct collection *collection = collection_of(transaction);
    struct account *owner = collection->head->owner->account;
    uint64_t live = (uint64_t)collection_length(collection);
    uint64_t row_bytes = collection_row_bytes(collection);
    transaction->after_change = then;
    /* With the rows' numbers and mask, and the rounding of slabs. An eighth stays free for others.
     */
    uint64_t copy_bytes = live * (row_bytes + 16) + (transaction->count + 2) * SLAB_GRAIN;
    if (live * row_bytes <= ROUND_BYTES ||
        copy_bytes + copy_bytes / 8 <= account_device_room(owner))
        return prepare_and_run(transaction, live * row_bytes <= ROUND_BYTES, prepare_copy,
                               commit_copy);
    transaction->row_numbers.type = (struct array_type){GPUOPS_I64, 1, {0}};
    if (!staging_alloc(owner, 3 * sizeof(int64_t) * ROUND_ROWS, &transaction->staging,
                       &transaction->job->error) ||
        !transaction->staging)
        return give_up(transaction);
    transaction->row_numbers.buffer = transaction->staging;
    return start_round(transaction->job);
}
