/* Making, opening, reading, writing and freeing arrays. */
#include "client/lib/array.h"

#include "client/lib/job.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

enum {
    /* From here on, huge pages make the first touch several times faster. */
    LARGE_HOST_BYTES = 4 << 20,
};

static gpuops_array *allocate(gpuops_connection *connection, gpuops_place place,
                              const struct array_type *type, size_t tail, struct error *error) {
    gpuops_array *array = malloc(sizeof *array + tail);
    if (!array) {
        (void)fail_no_memory(error);
        return NULL;
    }
    *array = (gpuops_array){
        .connection = connection, .references = 1, .place = place, .memfd = -1, .type = *type};
    list_append(&connection->arrays, &array->link);
    return array;
}

void array_destroy(gpuops_array *array) {
    gpuops_connection *connection = array->connection;
    if (array->epoch == connection->epoch)
        connection_release(connection, array->handle);
    close_fd(&array->memfd);
    list_remove(&array->link);
    if (array->mapped_bytes)
        munmap(array->data, array->mapped_bytes);
    free(array);
}

void array_drop(gpuops_array *array) {
    if (array && !--array->references)
        array_destroy(array);
}

void gpuops_array_free(gpuops_array *array) {
    if (!array || array->place == GPUOPS_HOST) {
        array_drop(array);
        return;
    }
    gpuops_connection *connection = array->connection;
    call_begin(connection);
    array_drop(array);
    call_end(connection, true);
}

gpuops_array *array_new_on_host(gpuops_connection *connection, const struct array_type *type,
                                struct error *error) {
    size_t size = array_type_bytes(type);
    bool large = size >= LARGE_HOST_BYTES;
    gpuops_array *array =
        allocate(connection, GPUOPS_HOST, type, large ? 0 : size + CACHE_LINE, error);
    if (!array)
        return NULL;
    if (!large) {
        array->data = (void *)round_up((uintptr_t)array->tail, CACHE_LINE);
        return array;
    }
    array->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (array->data == MAP_FAILED) {
        error_format(error, GPUOPS_NO_MEMORY, "out of host memory for an array of %s",
                     size_text(size).text);
        array_destroy(array);
        return NULL;
    }
    array->mapped_bytes = size;
    madvise(array->data, size, MADV_HUGEPAGE);
    return array;
}

gpuops_array *array_adopt(gpuops_connection *connection, const struct array_type *type,
                          uint64_t handle, struct error *error) {
    gpuops_array *array = allocate(connection, GPUOPS_DEVICE, type, 0, error);
    if (!array) {
        connection_release(connection, handle);
        return NULL;
    }
    array->handle = handle;
    array->epoch = connection->epoch;
    return array;
}

static gpuops_array *new_on_device(gpuops_connection *connection, struct array_type *type) {
    Gpuops__NewArray new_array = GPUOPS__NEW_ARRAY__INIT;
    new_array.dtype = (Gpuops__Dtype)type->dtype;
    new_array.n_shape = type->rank;
    new_array.shape = type->shape;
    const Gpuops__Reply *reply =
        connection_call(connection, REQUEST(NEW_ARRAY, new_array, &new_array), -1, false);
    return reply ? array_adopt(connection, type, reply->handle, &connection->error) : NULL;
}

static bool add_region(gpuops_array *array, __typeof__(connection_call) *ask) {
    Gpuops__AddRegion message = GPUOPS__ADD_REGION__INIT;
    const Gpuops__Reply *reply =
        ask(array->connection, REQUEST(ADD_REGION, add_region, &message), array->memfd, false);
    if (!reply)
        return false;
    array->handle = reply->handle;
    array->epoch = array->connection->epoch;
    return true;
}

static gpuops_array *new_shared(gpuops_connection *connection, const struct array_type *type) {
    gpuops_array *array = allocate(connection, GPUOPS_SHARED, type, 0, &connection->error);
    if (!array)
        return NULL;
    size_t size = round_up(MAX(array_type_bytes(type), 1), (size_t)sysconf(_SC_PAGESIZE));
    array->data = shared_memory_new(size, &array->memfd, &connection->error);
    array->mapped_bytes = array->data ? size : 0;
    list_remove(&array->link);
    list_append(&connection->shared_arrays, &array->link);
    if (array->data && add_region(array, connection_call))
        return array;
    array_destroy(array);
    return NULL;
}

static gpuops_array *new_array(gpuops_connection *connection, gpuops_place place,
                               struct array_type *type) {
    if (place == GPUOPS_DEVICE)
        return new_on_device(connection, type);
    if (place == GPUOPS_SHARED)
        return new_shared(connection, type);
    if (place != GPUOPS_HOST) {
        error_format(&connection->error, GPUOPS_INVALID, "unknown place number %d", (int)place);
        return NULL;
    }
    gpuops_array *array = array_new_on_host(connection, type, &connection->error);
    if (array && !array->mapped_bytes)
        memset(array->data, 0, array_type_bytes(type));
    return array;
}

gpuops_status gpuops_array_new(gpuops_connection *connection, gpuops_place place,
                               gpuops_dtype dtype, uint32_t rank, const int64_t *shape,
                               gpuops_array **array) {
    call_begin(connection);
    struct array_type type;
    gpuops_array *made = NULL;
    if (array_type_init(&type, dtype, rank, shape, &connection->error) &&
        (made = new_array(connection, place, &type)))
        *array = made;
    return call_end(connection, made);
}

gpuops_array *array_find_shared(gpuops_connection *connection, const void *data, size_t size) {
    LIST_FOR_EACH (gpuops_array, array, &connection->shared_arrays, link) {
        uintptr_t offset = (uintptr_t)data - (uintptr_t)array->data;
        if (offset < array->mapped_bytes && size <= array->mapped_bytes - offset)
            return array;
    }
    return NULL;
}

bool array_check_alive(gpuops_array *array) {
    gpuops_connection *connection = array->connection;
    if (array->place == GPUOPS_DEVICE && array->epoch != connection->epoch)
        return fail(&connection->error, GPUOPS_GONE, "the device array is gone: %s",
                    array->epoch ? "it does not outlive a fork, or a stop or crash of the daemon"
                                 : "a store took it");
    return true;
}

bool array_make_ready(gpuops_array *array) {
    if (!array)
        return true;
    return array_check_alive(array) &&
           (array->place != GPUOPS_SHARED || array->epoch == array->connection->epoch ||
            add_region(array, connection_exchange));
}

static bool describe(gpuops_array *array) {
    gpuops_connection *connection = array->connection;
    Gpuops__Describe message = GPUOPS__DESCRIBE__INIT;
    message.named = array->tail;
    const Gpuops__Reply *reply =
        connection_call(connection, REQUEST(DESCRIBE, describe, &message), -1, false);
    if (!reply)
        return false;
    if (reply->n_values != 1)
        return fail(&connection->error, GPUOPS_PROTOCOL, "gpuopsd did not describe the array");
    const Gpuops__Value *value = reply->values[0];
    array->revision = value->revision;
    array->generation = value->generation;
    return array_type_init(&array->type, value->dtype, value->n_shape, value->shape,
                           &connection->error);
}

gpuops_status gpuops_array_open(gpuops_connection *connection, const char *name,
                                gpuops_array **array) {
    call_begin(connection);
    size_t size = strlen(name) + 1;
    gpuops_array *made =
        allocate(connection, PLACE_NAMED, &(struct array_type){0}, size, &connection->error);
    if (!made)
        return call_end(connection, false);
    memcpy(made->tail, name, size);
    bool found = describe(made);
    if (found)
        *array = made;
    else
        array_destroy(made);
    return call_end(connection, found);
}

gpuops_status gpuops_array_view(gpuops_array *array, gpuops_view *view) {
    gpuops_status status = GPUOPS_OK;
    if (array->place != GPUOPS_HOST) {
        call_begin(array->connection);
        status = call_end(array->connection,
                          array->place == PLACE_NAMED ? describe(array) : array_check_alive(array));
    }
    if (status == GPUOPS_OK)
        *view = (gpuops_view){array->data, array->type.shape, array->type.rank, array->type.dtype};
    return status;
}

uint64_t gpuops_array_generation(const gpuops_array *array) {
    return array->generation;
}

static bool copy_range(gpuops_array *array, uint64_t offset, void *data, size_t size,
                       enum job_kind kind) {
    gpuops_connection *connection = array->connection;
    uint64_t bytes = array_type_bytes(&array->type);
    if (offset > bytes || size > bytes - offset)
        return fail(&connection->error, GPUOPS_INVALID,
                    "%zu bytes at offset %" PRIu64 " do not fit an array of %" PRIu64 " bytes",
                    size, offset, bytes);
    if (kind == JOB_WRITE && array->place == PLACE_NAMED)
        return fail(&connection->error, GPUOPS_INVALID,
                    "a named array changes only by a put, an append or a set");
    if (!array_check_alive(array))
        return false;
    if (!size)
        return true;
    if (!array->data)
        return job_run(job_new_transfer(array, offset, data, size, kind));
    if (!jobs_wait_for_array(array))
        return false;
    char *part = (char *)array->data + offset;
    memmove(kind == JOB_WRITE ? part : data, kind == JOB_WRITE ? data : part, size);
    return true;
}

gpuops_status gpuops_array_write(gpuops_array *array, uint64_t offset, const void *data,
                                 size_t size) {
    call_begin(array->connection);
    return call_end(array->connection, copy_range(array, offset, (void *)data, size, JOB_WRITE));
}

gpuops_status gpuops_array_read(gpuops_array *array, uint64_t offset, void *data, size_t size) {
    call_begin(array->connection);
    return call_end(array->connection, copy_range(array, offset, data, size, JOB_READ));
}
