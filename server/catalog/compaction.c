/* Compaction: a put of each column's live rows, and of a head with no dead ones. */
#include "server/catalog/records.h"

enum {
    /* With the quarter that a growing array has spare, this keeps memory under twice the live rows.
     */
    LIVE_ROWS_FOR_EACH_DEAD = 4,
    /* New slabs take about a millisecond, which is not worth less than either of these. */
    LEAST_DEAD_ROWS = 1024,
    LEAST_DEAD_BYTES = 1 << 20,
};

static bool is_due(const struct collection *collection) {
    uint64_t live = (uint64_t)collection_length(collection);
    uint64_t dead = (uint64_t)collection_rows(collection) - live;
    uint64_t row_bytes = collection_row_bytes(collection);
    return dead * LIVE_ROWS_FOR_EACH_DEAD > live &&
           (dead >= LEAST_DEAD_ROWS || dead * row_bytes >= LEAST_DEAD_BYTES) &&
           live * row_bytes <= account_device_room(collection->head->owner->account);
}

static struct array whole(const struct contents *contents) {
    return (struct array){.buffer = &contents->version->buffer, .type = contents->type};
}

static void gather_live_rows(struct transaction *transaction, const struct collection *collection) {
    struct array mask = {.buffer = collection->masks[0].buffer, .type.dtype = GPUOPS_BOOL};
    struct array rows = {.buffer = transaction->scratch, .type.dtype = GPUOPS_I64};
    struct nonzero_step *find = &transaction_step(transaction, STEP_NONZERO)->nonzero;
    find->mask = transaction_operand(transaction, &mask);
    find->output = transaction_operand(transaction, &rows);
    find->length = collection_rows(collection);
    find->count = collection_length(collection);
    for (size_t i = 1; i < transaction->count; i++) {
        struct array old = whole(&transaction->updates[i].entry->contents);
        struct array live = whole(&transaction->updates[i].next);
        struct gather_step *gather = &transaction_step(transaction, STEP_GATHER)->gather;
        *gather = gather_rows_step(&old.type, find->count).gather;
        gather->table = transaction_operand(transaction, &old);
        gather->indices = find->output;
        gather->output = transaction_operand(transaction, &live);
    }
}

static bool gather_steps(struct transaction *transaction, const struct collection *collection) {
    int64_t live = collection_length(collection);
    for (size_t i = 0; i < transaction->count; i++) {
        struct target *target = &transaction->targets[i];
        const struct contents *now = &transaction->updates[i].entry->contents;
        target->kind = now->kind;
        target->source = i ? (struct array){.type = now->type} : whole(now);
        target->source.type.shape[0] = i ? live : now->type.shape[0] - dead_row_count(&now->type);
        if (!transaction_put(transaction, i, false))
            return false;
    }
    if (live && !job_alloc(transaction->job, PURPOSE_SCRATCH, (uint64_t)live * sizeof(int64_t),
                           &transaction->scratch))
        return false;
    if (live)
        gather_live_rows(transaction, collection);
    return transaction_update_mask(transaction, NULL);
}

static enum job_state commit_compaction(struct job *job) {
    struct transaction *transaction = job->transaction;
    struct collection *collection = transaction->updates[0].entry->collection;
    transaction_commit(transaction);
    collection_forget_rows(collection);
    transaction_publish_mask(transaction, collection);
    return transaction->after_change(job);
}

enum job_state transaction_compact(struct transaction *transaction, job_stage *then) {
    const struct collection *collection = transaction->updates[0].entry->collection;
    if (!is_due(collection))
        return then(transaction->job);
    transaction->after_change = then;
    if (gather_steps(transaction, collection))
        return transaction_run(transaction, commit_compaction);
    /* The change itself has succeeded, and the next one tries again. */
    transaction->job->error.status = GPUOPS_OK;
    return then(transaction->job);
}
