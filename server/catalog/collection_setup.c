/* Putting a collection, opening one that was restored, and keeping its mask of live rows. */
#include "server/catalog/records.h"

#include <inttypes.h>

enum {
    MASK_GRAIN = 4096
};

bool transaction_find_columns(struct transaction *transaction, size_t count, bool create) {
    for (size_t i = 0; i < count; i++)
        transaction->targets[transaction->count++].key =
            column_key(&transaction->targets[0].key, i);
    transaction->takes_collections = true;
    return transaction_find(transaction, create);
}

void transaction_add_all_columns(struct transaction *transaction) {
    for (size_t i = 0; i < MAX_COLUMNS; i++) {
        struct name_key key = column_key(&transaction->targets[0].key, i);
        if (catalog_look_up(transaction->catalog, &key))
            transaction->targets[transaction->count++].key = key;
    }
}

static struct operand mask_operand(struct transaction *transaction, gpuops_dtype dtype) {
    return transaction_operand(transaction,
                               &(struct array){.buffer = transaction->mask, .type.dtype = dtype});
}

static bool make_mask(struct transaction *transaction, int64_t rows) {
    int64_t capacity = (int64_t)round_up((uint64_t)(rows + rows / 4 + 1), MASK_GRAIN);
    if (!job_alloc(transaction->job, PURPOSE_SCRATCH, 2 * (uint64_t)capacity, &transaction->mask))
        return false;
    struct map_step *ones = &transaction_step(transaction, STEP_MAP)->map;
    ones->elements.rank = 1;
    ones->elements.shape[0] = capacity / (int64_t)sizeof(uint64_t);
    ones->elements.constants[0] = 0x0101010101010101;
    ones->elements.formula = (struct formula){.length = 1,
                                              .constant_count = 1,
                                              .result_dtype = GPUOPS_U64,
                                              .code = {{OP_CONSTANT, GPUOPS_U64, 0, 0, 0, 0}}};
    ones->output = (struct strided){mask_operand(transaction, GPUOPS_U64), {1}};
    struct copy_step *zeroes = &transaction_step(transaction, STEP_COPY)->copy;
    zeroes->target = mask_operand(transaction, GPUOPS_U8);
    zeroes->target.offset = capacity;
    zeroes->size = (uint64_t)capacity;
    transaction->mask_capacity = capacity;
    return true;
}

bool transaction_update_mask(struct transaction *transaction, struct collection *collection) {
    const struct contents *head = &transaction->updates[0].next;
    int64_t rows = transaction->updates[1].next.type.shape[0], dead = dead_row_count(&head->type);
    struct live_mask from = {0};
    if (collection) {
        if (collection->masks[0].dead == dead && collection->masks[0].capacity >= rows)
            return true;
        from = collection_take_spare_mask(collection, rows);
    }
    transaction->mask = from.buffer;
    transaction->mask_capacity = from.capacity;
    if (!from.buffer && !make_mask(transaction, rows))
        return false;
    if (from.dead == dead)
        return true;
    struct array log = {.buffer = &head->version->buffer, .type = head->type};
    struct scatter_step *clear = &transaction_step(transaction, STEP_SCATTER)->scatter;
    clear->table = clear->source = mask_operand(transaction, GPUOPS_U8);
    clear->source.offset = clear->length = transaction->mask_capacity;
    clear->indices = transaction_operand(transaction, &log);
    clear->indices.offset = SCHEMA_BYTES + from.dead * (int64_t)sizeof(int64_t);
    clear->row_bytes = 1;
    clear->count = dead - from.dead;
    return true;
}

void transaction_publish_mask(struct transaction *transaction, struct collection *collection) {
    if (transaction->mask)
        collection_publish_mask(
            collection, (struct live_mask){transaction->mask, transaction->mask_capacity,
                                           dead_row_count(&collection->head->contents.type)});
    transaction->mask = NULL;
}

static const struct schema *schema_of(const struct transaction *transaction) {
    return (const struct schema *)(uintptr_t)array_address(&transaction->targets[0].source);
}

bool transaction_attach_collection(struct transaction *transaction) {
    struct collection *collection = calloc(1, sizeof *collection);
    if (!collection)
        return fail_no_memory(&transaction->job->error);
    collection->schema = *schema_of(transaction);
    collection->head = transaction->updates[0].entry;
    for (size_t i = 0; i < collection->schema.column_count; i++)
        collection->columns[i] = transaction->updates[i + 1].entry;
    collection_free(collection->head->collection);
    collection->head->collection = collection;
    return true;
}

bool transaction_put_collection(struct transaction *transaction, uint32_t given_up) {
    bool temporary = transaction->targets[0].temporary || transaction->updates[0].next.temporary;
    size_t count = 1 + schema_of(transaction)->column_count;
    for (size_t i = 0; i < count; i++) {
        transaction->targets[i].kind = i ? GPUOPS_NAME_COLUMN : GPUOPS_NAME_COLLECTION;
        transaction->targets[i].temporary = temporary;
        if (!transaction_put(transaction, i, i && given_up >> (i - 1) & 1))
            return false;
        transaction_check_text(transaction, i);
    }
    for (size_t i = count; i < transaction->count; i++)
        transaction->updates[i].next = (struct contents){0};
    return true;
}

/* Opening */

static enum job_state finish_opening(struct job *job) {
    struct transaction *transaction = job->transaction;
    if (transaction_attach_collection(transaction))
        transaction_publish_mask(transaction, transaction->updates[0].entry->collection);
    return JOB_DONE;
}

static bool columns_are_sound(const struct transaction *transaction) {
    const struct schema *schema = schema_of(transaction);
    const struct array_type *key = &transaction->updates[1].next.type;
    for (size_t i = 0; i < schema->column_count; i++) {
        const struct contents *column = &transaction->updates[i + 1].next;
        if (schema->columns[i].name[MAX_NAME_LENGTH] || column->kind != GPUOPS_NAME_COLUMN ||
            !column->type.rank || column->type.shape[0] != key->shape[0] ||
            !bytes_per_row(&column->type) ||
            (schema->columns[i].is_text &&
             (column->type.rank != 2 || column->type.dtype != GPUOPS_U8)))
            return false;
    }
    return key->shape[0] <= MAX_INDEXED_ROWS && bytes_per_row(key) <= MAX_KEY_BYTES &&
           (schema->columns[0].is_text || (key->rank == 1 && dtype_is_integer(key->dtype))) &&
           dead_row_count(&transaction->updates[0].next.type) <= key->shape[0];
}

static enum job_state check_schema(struct job *job) {
    struct transaction *transaction = job->transaction;
    const struct schema *schema = schema_of(transaction);
    if (schema->format != COLLECTION_FORMAT)
        return job_fail(job, GPUOPS_UNSUPPORTED,
                        "it has format %" PRIu64 ", and this release reads %d", schema->format,
                        COLLECTION_FORMAT);
    if (!schema->column_count || schema->column_count > MAX_COLUMNS)
        return job_fail(job, GPUOPS_INVALID, "its schema is damaged");
    if (!transaction_find_columns(transaction, schema->column_count, false))
        return JOB_DONE;
    if (!columns_are_sound(transaction))
        return job_fail(job, GPUOPS_INVALID, "its columns do not fit its schema");
    return transaction_update_mask(transaction, NULL) ? transaction_run(transaction, finish_opening)
                                                      : JOB_DONE;
}

enum job_state open_restored_collection(struct job *job) {
    struct transaction *transaction = job->transaction;
    if (!transaction_find_columns(transaction, 0, false))
        return JOB_DONE;
    const struct contents *head = &transaction->updates[0].next;
    if (head->type.dtype != GPUOPS_I64 || head->type.rank != 1 || dead_row_count(&head->type) < 0)
        return job_fail(job, GPUOPS_INVALID, "its schema is damaged");
    struct copy_step *copy = &transaction_step(transaction, STEP_COPY)->copy;
    copy->source = transaction_operand(
        transaction, &(struct array){.buffer = &head->version->buffer, .type = head->type});
    copy->target = transaction_operand(transaction, &transaction->targets[0].source);
    copy->size = sizeof(struct schema);
    return transaction_run(transaction, check_schema);
}
