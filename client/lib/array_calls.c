/* The public calls that make, open, read, write and free arrays. */
#include "client/lib/call.h"

#include <inttypes.h>
#include <string.h>

/* Does a job that makes job->array for the caller. */
static bool run_for_array(gpuops_job *job, gpuops_array **array) {
    if (job) {
        job->deliver = call_deliver_array;
        job->outputs[0] = (void *)array;
    }
    return call_run(job);
}

static bool accept_handle(gpuops_job *job, struct error *error) {
    const Gpuops__NewArray *asked = job->request.message->new_array;
    struct array_type type;
    return array_type_init(&type, asked->dtype, asked->n_shape, asked->shape, error) &&
           (job->array = array_adopt(job->connection, &type, job->reply->handle, error));
}

static bool new_on_device(gpuops_connection *connection, struct array_type *type,
                          gpuops_array **array) {
    Gpuops__NewArray message = GPUOPS__NEW_ARRAY__INIT;
    message.dtype = (Gpuops__Dtype)type->dtype;
    message.n_shape = type->rank;
    message.shape = type->shape;
    gpuops_job *job = call_request(connection, REQUEST(NEW_ARRAY, new_array, &message), NULL);
    if (job)
        job->accept = accept_handle;
    return run_for_array(job, array);
}

static bool new_array(gpuops_connection *connection, gpuops_place place, struct array_type *type,
                      gpuops_array **array) {
    if (place == GPUOPS_DEVICE)
        return new_on_device(connection, type, array);
    if (place == GPUOPS_SHARED) {
        gpuops_array *made = array_new_shared(connection, type, &connection->error);
        gpuops_job *job = made ? job_new(connection, JOB_SET_UP, NULL, made, 0) : NULL;
        array_drop(made);
        return run_for_array(job, array);
    }
    if (place != GPUOPS_HOST)
        return fail(&connection->error, GPUOPS_INVALID, "unknown place number %d", (int)place);
    gpuops_array *made = array_new_on_host(connection, type, &connection->error);
    if (!made)
        return false;
    if (!made->mapped_bytes)
        memset(made->data, 0, array_type_bytes(type));
    *array = made;
    return true;
}

gpuops_status gpuops_array_new(gpuops_connection *connection, gpuops_place place,
                               gpuops_dtype dtype, uint32_t rank, const int64_t *shape,
                               gpuops_array **array) {
    call_begin(connection);
    struct array_type type;
    return call_end(connection, array_type_init(&type, dtype, rank, shape, &connection->error) &&
                                    new_array(connection, place, &type, array));
}

void gpuops_array_free(gpuops_array *array) {
    if (!array || array->place == GPUOPS_HOST) {
        array_drop(array);
        return;
    }
    gpuops_connection *connection = array->connection;
    call_begin(connection);
    array_drop(array);
    call_leave(connection);
}

/* Describing */

static bool accept_description(gpuops_job *job, struct error *error) {
    if (job->reply->n_values != 1)
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd did not describe the array");
    const Gpuops__Value *value = job->reply->values[0];
    job->array->revision = value->revision;
    job->array->generation = value->generation;
    job->array->kind = (gpuops_name_kind)value->name_kind;
    return array_type_init(&job->array->type, value->dtype, value->n_shape, value->shape, error);
}

static bool describe(gpuops_array *array, void (*deliver)(gpuops_job *), void *output) {
    Gpuops__Describe message = GPUOPS__DESCRIBE__INIT;
    message.named = array->tail;
    gpuops_job *job = call_request(array->connection, REQUEST(DESCRIBE, describe, &message), array);
    if (job) {
        job->accept = accept_description;
        job->deliver = deliver;
        job->outputs[0] = output;
    }
    return call_run(job);
}

gpuops_status gpuops_array_open(gpuops_connection *connection, const char *name,
                                gpuops_array **array) {
    call_begin(connection);
    gpuops_array *made = array_new_named(connection, name, &connection->error);
    bool succeeded = made && describe(made, call_deliver_array, (void *)array);
    array_drop(made);
    return call_end(connection, succeeded);
}

static gpuops_view view_of(const gpuops_array *array) {
    return (gpuops_view){array->data, array->type.shape, array->type.rank, array->type.dtype};
}

static void deliver_view(gpuops_job *job) {
    if (job->status == GPUOPS_OK)
        *(gpuops_view *)job->outputs[0] = view_of(job->array);
}

gpuops_status gpuops_array_view(gpuops_array *array, gpuops_view *view) {
    gpuops_connection *connection = array->connection;
    if (array->data) {
        connection->deferred = NULL;
        *view = view_of(array);
        return GPUOPS_OK;
    }
    call_begin(connection);
    if (array->place == PLACE_NAMED)
        return call_end(connection, describe(array, deliver_view, view));
    bool alive = array_check_alive(array, &connection->error);
    if (alive)
        *view = view_of(array);
    return call_end(connection, alive);
}

gpuops_name_kind gpuops_array_kind(const gpuops_array *array) {
    return array->kind;
}

uint64_t gpuops_array_generation(const gpuops_array *array) {
    return array->generation;
}

/* Byte ranges */

static bool copy_range(gpuops_array *array, uint64_t offset, void *data, size_t size, bool write) {
    gpuops_connection *connection = array->connection;
    uint64_t bytes = array_type_bytes(&array->type);
    if (offset > bytes || size > bytes - offset)
        return fail(&connection->error, GPUOPS_INVALID,
                    "%zu bytes at offset %" PRIu64 " do not fit an array of %" PRIu64 " bytes",
                    size, offset, bytes);
    if (write && (array->place == PLACE_NAMED || array->is_snapshot))
        return fail(&connection->error, GPUOPS_INVALID,
                    "a named array changes only by a put, an append or a set");
    if (!array_check_alive(array, &connection->error))
        return false;
    if (!size)
        return true;
    /* As a job, it would also wait for unsent jobs that have nothing to do with the array. */
    if (array->data && !connection->deferred && !jobs_use_array(array, NULL)) {
        char *part = (char *)array->data + offset;
        memmove(write ? part : data, write ? data : part, size);
        return true;
    }
    enum job_kind on_host = write ? JOB_HOST_WRITE : JOB_HOST_READ;
    enum job_kind on_device = write ? JOB_WRITE : JOB_READ;
    gpuops_job *job = job_new(connection, array->data ? on_host : on_device, NULL, array, 1);
    if (!job)
        return false;
    job->transfer.offset = offset;
    job->transfer.revision = array->revision;
    job->operands[job->count++] =
        (struct operand){.value = gpuops_memory(NULL, data, GPUOPS_U8, 0, NULL),
                         .size = size,
                         .read = write,
                         .written = !write,
                         .route = ROUTE_CHUNKS};
    return call_run(job);
}

gpuops_status gpuops_array_write(gpuops_array *array, uint64_t offset, const void *data,
                                 size_t size) {
    call_begin(array->connection);
    return call_end(array->connection, copy_range(array, offset, (void *)data, size, true));
}

gpuops_status gpuops_array_read(gpuops_array *array, uint64_t offset, void *data, size_t size) {
    call_begin(array->connection);
    return call_end(array->connection, copy_range(array, offset, data, size, false));
}
