/* Opening collections, and changing and getting their records. search.c searches them. */
#include "client/lib/call.h"
#include "client/lib/operand.h"
#include "client/lib/snapshot.h"
#include "client/lib/store.h"
#include "proto/compact.h"

static bool accept_columns(gpuops_job *job, struct error *error) {
    gpuops_connection *connection = job->connection;
    if (job->reply->n_columns > MAX_COLUMNS)
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd described too many columns");
    return connection->columns ||
           (connection->columns = calloc(MAX_COLUMNS, sizeof *connection->columns)) ||
           fail_no_memory(error);
}

static void deliver_info(gpuops_job *job) {
    gpuops_collection_info *info = job->outputs[0];
    if (job->status != GPUOPS_OK || !info)
        return;
    const Gpuops__Reply *reply = job->reply;
    gpuops_column *columns = job->connection->columns;
    for (size_t i = 0; i < reply->n_columns; i++) {
        const Gpuops__Column *column = reply->columns[i];
        columns[i] = (gpuops_column){column->name, column->shape, (uint32_t)column->n_shape,
                                     (gpuops_dtype)column->dtype, column->is_text != 0};
    }
    *info = (gpuops_collection_info){columns, reply->n_columns, reply->record_count};
}

static bool check_column_count(gpuops_connection *connection, size_t count) {
    return count <= MAX_COLUMNS ||
           fail(&connection->error, GPUOPS_LIMIT, "a collection has at most %d columns, not %zu",
                MAX_COLUMNS, count);
}

static bool open_collection(gpuops_connection *connection, const char *name,
                            const gpuops_column *columns, size_t count,
                            const gpuops_collection_options *given, gpuops_collection_info *info) {
    gpuops_collection_options options;
    if (!options_read(connection, given, &options, sizeof options) ||
        !check_column_count(connection, count))
        return false;
    Gpuops__Column messages[MAX_COLUMNS], *list[MAX_COLUMNS];
    for (size_t i = 0; i < count; i++) {
        if (!columns[i].name || (columns[i].rank && !columns[i].shape))
            return fail(&connection->error, GPUOPS_INVALID, "a column has a null pointer");
        gpuops__column__init(list[i] = &messages[i]);
        list[i]->name = (char *)columns[i].name;
        list[i]->dtype = (Gpuops__Dtype)columns[i].dtype;
        list[i]->n_shape = columns[i].rank;
        list[i]->shape = (int64_t *)columns[i].shape;
        list[i]->is_text = columns[i].is_text;
    }
    Gpuops__OpenCollection message = GPUOPS__OPEN_COLLECTION__INIT;
    message.named = (char *)name;
    message.n_columns = count;
    message.columns = list;
    message.temporary = options.temporary;
    message.no_sync = options.no_sync;
    Gpuops__Request *request = REQUEST(OPEN_COLLECTION, open_collection, &message);
    gpuops_job *job = call_request(connection, request, NULL);
    if (job) {
        job->request.creates = count != 0;
        job->accept = accept_columns;
        job->deliver = deliver_info;
        job->outputs[0] = info;
    }
    return call_run(job);
}

gpuops_status gpuops_collection_open(gpuops_connection *connection, const char *name,
                                     const gpuops_column *columns, size_t count,
                                     const gpuops_collection_options *options,
                                     gpuops_collection_info *info) {
    call_begin(connection);
    return call_end(connection, open_collection(connection, name, columns, count, options, info));
}

/* Null on failure. */
static gpuops_job *store_records(gpuops_connection *connection, const char *name,
                                 const gpuops_value *values, size_t count,
                                 const gpuops_collection_options *given) {
    gpuops_collection_options options;
    if (!options_read(connection, given, &options, sizeof options) ||
        !check_column_count(connection, count))
        return NULL;
    gpuops_job *job = job_new(connection, JOB_STORE, NULL, NULL, count);
    if (!job)
        return NULL;
    job->send_names = true;
    job->collection = name ? name : "";
    job->store.temporary = options.temporary;
    job->store.no_sync = options.no_sync;
    for (size_t i = 0; i < count; i++)
        if (!job_add_argument(job, &values[i])) {
            job_destroy(job);
            return NULL;
        }
    return job;
}

gpuops_status gpuops_collection_put(gpuops_connection *connection, const char *name,
                                    const gpuops_value *values, const bool *is_text, size_t count,
                                    const gpuops_collection_options *options) {
    call_begin(connection);
    gpuops_job *job = store_records(connection, name, values, count, options);
    if (job)
        job->store.puts_collection = job->store.take = true;
    for (size_t i = 0; job && is_text && i < count; i++)
        job->store.text_columns |= (uint32_t)is_text[i] << i;
    return call_end(connection, call_run(job));
}

static gpuops_job *make_upsert(gpuops_connection *connection, const gpuops_value *values,
                               size_t count, const struct store *store) {
    return store_records(connection, store->collection, values, count, store->options);
}

gpuops_status gpuops_collection_upsert(gpuops_connection *connection, const char *name,
                                       const gpuops_value *values, size_t count,
                                       const gpuops_collection_options *options) {
    call_begin(connection);
    struct store store = {.make_job = make_upsert, .options = options, .collection = name};
    return call_end(connection, store_run(connection, values, count, &store));
}

static bool set_keys(const gpuops_view *keys, Gpuops__Value *message, struct error *error) {
    struct array_type type;
    if (keys->rank && !keys->shape)
        return fail(error, GPUOPS_INVALID, "keys of rank %u have a null shape", keys->rank);
    if (!array_type_init(&type, keys->dtype, keys->rank, keys->shape, error))
        return false;
    uint64_t size = array_type_bytes(&type);
    if (size && !keys->data)
        return fail(error, GPUOPS_INVALID, "the keys have a null pointer");
    if (size > MAX_INLINE_BYTES)
        return fail(error, GPUOPS_LIMIT, "the keys of one request may take %s, not %s",
                    size_text(MAX_INLINE_BYTES).text, size_text(size).text);
    value_init(message);
    message->dtype = (Gpuops__Dtype)keys->dtype;
    message->n_shape = keys->rank;
    message->shape = (int64_t *)keys->shape;
    message->place_case = GPUOPS__VALUE__PLACE_DATA;
    message->data = (ProtobufCBinaryData){size, keys->data};
    return true;
}

static void deliver_count(gpuops_job *job) {
    if (job->status == GPUOPS_OK && job->outputs[0])
        *(int64_t *)job->outputs[0] = job->reply->record_count;
}

static bool delete_records(gpuops_connection *connection, const char *name, const gpuops_view *keys,
                           const gpuops_collection_options *given, int64_t *deleted) {
    gpuops_collection_options options;
    Gpuops__Value value;
    if (!options_read(connection, given, &options, sizeof options) ||
        !set_keys(keys, &value, &connection->error))
        return false;
    Gpuops__DeleteRecords message = GPUOPS__DELETE_RECORDS__INIT;
    message.named = (char *)name;
    message.keys = &value;
    message.no_sync = options.no_sync;
    Gpuops__Request *request = REQUEST(DELETE_RECORDS, delete_records, &message);
    gpuops_job *job = call_request(connection, request, NULL);
    if (job) {
        job->request.changes = true;
        job->deliver = deliver_count;
        job->outputs[0] = deleted;
    }
    return call_run(job);
}

gpuops_status gpuops_collection_delete(gpuops_connection *connection, const char *name,
                                       const gpuops_view *keys,
                                       const gpuops_collection_options *options, int64_t *deleted) {
    call_begin(connection);
    return call_end(connection, delete_records(connection, name, keys, options, deleted));
}

static bool accept_records(gpuops_job *job, struct error *error) {
    return job->reply->n_values == job->request.message->get_records->n_columns
               ? job_adopt_arrays(job, error)
               : fail(error, GPUOPS_PROTOCOL, "gpuopsd did not give each column");
}

static bool get_records(gpuops_connection *connection, const char *name, const gpuops_view *keys,
                        const char *const *columns, size_t count,
                        const gpuops_collection_options *given, gpuops_array **arrays) {
    gpuops_collection_options options;
    Gpuops__Value value;
    if (!options_read(connection, given, &options, sizeof options) ||
        !check_column_count(connection, count) || !set_keys(keys, &value, &connection->error))
        return false;
    Gpuops__GetRecords message = GPUOPS__GET_RECORDS__INIT;
    message.named = (char *)name;
    message.keys = &value;
    message.n_columns = count;
    message.columns = (char **)columns;
    message.missing_ok = options.missing_ok;
    Gpuops__Request *request = REQUEST(GET_RECORDS, get_records, &message);
    gpuops_job *job = job_new(connection, JOB_REQUEST, NULL, NULL, count);
    if (job) {
        job->request.message = request;
        job->accept = accept_records;
        job->deliver = job_deliver_arrays;
        job->outputs[0] = (void *)arrays;
    }
    return call_run(job);
}

gpuops_status gpuops_collection_get(gpuops_connection *connection, const char *name,
                                    const gpuops_view *keys, const char *const *columns,
                                    size_t count, const gpuops_collection_options *options,
                                    gpuops_array **arrays) {
    call_begin(connection);
    return call_end(connection,
                    get_records(connection, name, keys, columns, count, options, arrays));
}
