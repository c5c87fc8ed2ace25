/* Upsert, delete and get. */
#include "kernels/scalar.h"
#include "proto/padding.h"
#include "server/requests/collections.h"

#include <inttypes.h>

enum {
    MAX_GIVEN_KEYS = MAX_INLINE_BYTES / sizeof(int64_t)
};

struct records {
    struct key_match match;
    const struct collection *collection;
    bool no_sync;
    struct array rows; /* of a get, in staging */
};

static struct records *records_of(struct job *job) {
    return request_of(job)->state;
}

/* With the head locked. */
static struct records *find_records(struct job *job, const char *name, enum key_action action) {
    struct request *request = request_of(job);
    const struct collection *collection = request_collection(request, name);
    struct records *records = collection ? request_alloc(request, 1, sizeof *records) : NULL;
    if (!records ||
        !transaction_find_columns(job->transaction, collection->schema.column_count, false))
        return NULL;
    records->collection = collection;
    records->match.action = action;
    return request->state = records;
}

static bool stage_piece(struct job *job) {
    struct records *records = records_of(job);
    const struct collection *collection = records->collection;
    int64_t unindexed = collection->index ? 0 : collection_rows(collection) + 1;
    struct array_type type = key_match_piece_type(&collection->columns[0]->contents.type,
                                                  MAX(records->match.count, unindexed));
    return request_staged_array(request_of(job), &type, &records->match.piece);
}

static enum job_state await_disk(struct job *job) {
    return records_of(job)->no_sync ? JOB_DONE
                                    : transaction_await_disk(job->transaction, job_succeed);
}

static enum job_state after_change(struct job *job) {
    request_of(job)->reply.record_count = records_of(job)->match.dead_count;
    return collection_is_due_for_compaction(records_of(job)->collection)
               ? transaction_compact(job->transaction, await_disk)
               : await_disk(job);
}

/* Upsert */

static bool bind_columns(struct job *job, const Gpuops__Upsert *upsert) {
    struct transaction *transaction = job->transaction;
    const struct collection *collection = records_of(job)->collection;
    struct target *columns = transaction->targets + 1;
    for (size_t i = 0; i < upsert->n_values; i++) {
        const Gpuops__Value *value = upsert->values[i];
        int index = collection_find_column(collection, value->name, &job->error);
        if (index < 0)
            return false;
        struct target *target = &columns[index];
        if (target->column)
            return fail(&job->error, GPUOPS_INVALID, "the column '%s' is given twice", value->name);
        target->column = value->name;
        target->is_text = collection->schema.columns[index].is_text;
        if (!store_bind_value(request_of(job), value, &target->source))
            return false;
        if (target->is_text && target->source.type.dtype != GPUOPS_U8)
            return fail(&job->error, GPUOPS_INVALID, "the column '%s' holds text, not %s",
                        value->name, dtype_name(target->source.type.dtype));
    }
    for (size_t i = 0; i < collection->schema.column_count; i++)
        if (!columns[i].column)
            return fail(&job->error, GPUOPS_INVALID,
                        "an upsert replaces whole records, and has no values for the column '%s'",
                        collection->schema.columns[i].name);
    struct array_type flags = {GPUOPS_BOOL, 1, {(int64_t)transaction->count}};
    transaction->first_with_rows = 1;
    return transaction_count_rows(transaction, 1, &records_of(job)->match.count) &&
           request_staged_array(request_of(job), &flags, &transaction->out_of_range);
}

static enum job_state start_upsert(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Upsert *upsert = request->message->upsert;
    struct records *records = find_records(job, upsert->named, KEYS_UPSERT);
    if (!records || !bind_columns(job, upsert) || !stage_piece(job))
        return request_restart_or_fail(request);
    if (!records->match.count)
        return JOB_DONE;
    if (records->match.count > MAX_INDEXED_ROWS - collection_rows(records->collection))
        return job_fail(job, GPUOPS_LIMIT, "a collection has at most %d rows", MAX_INDEXED_ROWS);
    if (!transaction_append(job->transaction, records->match.count)) {
        request_block_on_memory(request);
        return request_restart_or_fail(request);
    }
    records->no_sync = upsert->no_sync;
    records->match.then = after_change;
    return transaction_match_keys(job->transaction, &records->match);
}

enum job_state handle_upsert(struct job *job) {
    const Gpuops__Upsert *upsert = request_of(job)->message->upsert;
    return lock_for_columns(job, upsert->named, upsert->values, upsert->n_values, start_upsert);
}

/* Delete */

static bool take_keys(struct job *job, const Gpuops__Value *keys) {
    struct records *records = records_of(job);
    struct error *error = &job->error;
    const struct array_type *column = &records->collection->columns[0]->contents.type;
    bool is_text = records->collection->schema.columns[0].is_text;
    struct array_type type;
    if (!keys || keys->place_case != GPUOPS__VALUE__PLACE_DATA)
        return fail(error, GPUOPS_INVALID, "the keys must be in the request itself");
    if (!array_type_init(&type, keys->dtype, keys->n_shape, keys->shape, error))
        return false;
    if (keys->data.len != array_type_bytes(&type))
        return fail(error, GPUOPS_INVALID, "the keys' data does not fit their dtype and shape");
    if (is_text ? type.dtype != GPUOPS_U8 || type.rank < 1 || type.rank > 2 ||
                      type.shape[type.rank - 1] != column->shape[1]
                : type.rank > 1 || (keys->data.len && !dtype_is_integer(type.dtype)))
        return fail(error, GPUOPS_INVALID, "the keys of @%s are %s, not %s of shape %s",
                    records->collection->head->key.name, describe_column(column, is_text).text,
                    dtype_name(type.dtype), shape_text(type.rank, type.shape).text);
    if (keys->data.len > MAX_INLINE_BYTES)
        return fail(error, GPUOPS_LIMIT, "the keys of one request may take %s",
                    size_text(MAX_INLINE_BYTES).text);
    if (is_text && !texts_are_padded(keys->data.data, keys->data.len, (size_t)column->shape[1]))
        return fail(error, GPUOPS_INVALID, "the key '%s' " BADLY_PADDED,
                    records->collection->schema.columns[0].name);
    records->match.count = type.rank == column->rank ? type.shape[0] : 1;
    records->match.keys = keys->data.data;
    records->match.dtype = type.dtype;
    return records->match.count <= MAX_GIVEN_KEYS ||
           fail(error, GPUOPS_LIMIT, "one request may have %d keys, not %" PRId64, MAX_GIVEN_KEYS,
                records->match.count);
}

static enum job_state start_delete(struct job *job) {
    const Gpuops__DeleteRecords *message = request_of(job)->message->delete_records;
    struct records *records = find_records(job, message->named, KEYS_DELETE);
    if (!records || !take_keys(job, message->keys) || !stage_piece(job))
        return request_restart_or_fail(request_of(job));
    records->no_sync = message->no_sync;
    records->match.then = after_change;
    return transaction_match_keys(job->transaction, &records->match);
}

enum job_state handle_delete_records(struct job *job) {
    return named_lock(job, request_of(job)->message->delete_records->named, false, start_delete);
}

/* Get */

static enum job_state refuse_missing(struct job *job, int64_t at) {
    const struct records *records = records_of(job);
    const struct collection *collection = records->collection;
    const char *name = collection->head->key.name;
    if (collection->schema.columns[0].is_text) {
        int64_t width = collection->columns[0]->contents.type.shape[1];
        return job_fail(job, GPUOPS_NOT_FOUND, "@%s has no record '%.*s'", name,
                        (int)MIN(width, 200), (const char *)records->match.keys + at * width);
    }
    union scalar key = scalar_load(records->match.dtype, records->match.keys, at);
    bool is_negative = dtype_is_signed(records->match.dtype) && key.i < 0;
    return job_fail(job, GPUOPS_NOT_FOUND, "@%s has no record %s%" PRIu64, name,
                    is_negative ? "-" : "", is_negative ? 0 - key.u : key.u);
}

struct gathered {
    struct step steps[MAX_COLUMNS];
    uint64_t buffers[1 + 2 * MAX_COLUMNS];
    struct array results[MAX_COLUMNS];
};

static enum job_state give_columns(struct job *job) {
    struct request *request = request_of(job);
    const struct gathered *gathered = request->state;
    Gpuops__Value **values = request->reply.values;
    for (size_t i = 0; i < request->reply.n_values; i++) {
        values[i]->place_case = GPUOPS__VALUE__PLACE_ARRAY;
        if (handle_add_array(request->client, &gathered->results[i], &values[i]->array,
                             &job->error))
            continue;
        while (i--)
            handle_release(request->client, values[i]->array);
        break;
    }
    return JOB_DONE;
}

static bool add_gather(struct job *job, struct gathered *gathered, uint32_t at, int64_t count) {
    struct request *request = request_of(job);
    const struct collection *collection = records_of(job)->collection;
    int index =
        collection_find_column(collection, request->message->get_records->columns[at], &job->error);
    struct array column, *result = &gathered->results[at];
    if (index < 0 || !request_column(request, collection, (size_t)index, &column))
        return false;
    struct array_type type = column.type;
    type.shape[0] = count;
    if (!array_type_init(&result->type, type.dtype, type.rank, type.shape, &job->error) ||
        !request_device_array(request, &type, result) || !request_reply_value(request, &type))
        return false;
    gathered->steps[at] = gather_rows_step(&column.type, count);
    struct gather_step *gather = &gathered->steps[at].gather;
    gather->indices = array_operand(&records_of(job)->rows, 0);
    gathered->buffers[gather->table.buffer += 2 * at] = array_address(&column);
    gathered->buffers[gather->output.buffer += 2 * at] = array_address(result);
    return true;
}

static enum job_state gather_columns(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__GetRecords *message = request->message->get_records;
    const struct records *records = records_of(job);
    int64_t *rows = records->match.rows, found = 0;
    for (int64_t i = 0; i < records->match.count; i++) {
        if (rows[i] >= 0)
            rows[found++] = rows[i];
        else if (!message->missing_ok)
            return refuse_missing(job, i);
    }
    struct gathered *gathered = request_alloc(request, 1, sizeof *gathered);
    if (!gathered)
        return JOB_DONE;
    gathered->buffers[0] = array_address(&records->rows);
    for (uint32_t i = 0; i < message->n_columns; i++)
        if (!add_gather(job, gathered, i, found))
            return request_restart_or_fail(request);
    /* Stored rows never change, so writers need not wait for the rest. */
    transaction_end(job);
    request->state = gathered;
    return job_run_steps(job, gathered->steps, found ? message->n_columns : 0, gathered->buffers,
                         give_columns);
}

static enum job_state start_get(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__GetRecords *message = request->message->get_records;
    struct records *records = find_records(job, message->named, KEYS_FIND);
    if (!records || !take_keys(job, message->keys) || !stage_piece(job) ||
        !request_staged_array(request, &(struct array_type){GPUOPS_I64, 1, {records->match.count}},
                              &records->rows))
        return request_restart_or_fail(request);
    records->match.rows = (int64_t *)(uintptr_t)array_address(&records->rows);
    records->match.then = gather_columns;
    return transaction_match_keys(job->transaction, &records->match);
}

enum job_state handle_get_records(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__GetRecords *message = request->message->get_records;
    if (message->n_columns > MAX_COLUMNS)
        return job_fail(job, GPUOPS_LIMIT, "a get gives at most %d columns, not %zu", MAX_COLUMNS,
                        message->n_columns);
    /* Before the lock too, so that only those who may read it can take it. */
    return request_collection(request, message->named)
               ? named_lock(job, message->named, true, start_get)
               : request_restart_or_fail(request);
}
