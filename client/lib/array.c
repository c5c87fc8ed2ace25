/* The memory and the handle of each kind of array. */
#include "client/lib/array.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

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

static size_t shared_bytes(const struct array_type *type) {
    return round_up(MAX(array_type_bytes(type), 1), (size_t)sysconf(_SC_PAGESIZE));
}

static gpuops_array *list_as_shared(gpuops_array *array, size_t mapped_bytes) {
    array->mapped_bytes = mapped_bytes;
    list_remove(&array->link);
    list_append(&array->connection->shared_arrays, &array->link);
    return array;
}

gpuops_array *array_new_shared(gpuops_connection *connection, const struct array_type *type,
                               struct error *error) {
    gpuops_array *array = allocate(connection, GPUOPS_SHARED, type, 0, error);
    if (!array)
        return NULL;
    size_t size = shared_bytes(type);
    if (!(array->data = shared_memory_new(size, &array->memfd, error))) {
        array_destroy(array);
        return NULL;
    }
    return list_as_shared(array, size);
}

gpuops_array *array_map_shared(gpuops_connection *connection, const struct array_type *type,
                               int *memfd, struct error *error) {
    struct stat status = {0};
    fstat(*memfd, &status);
    LIST_FOR_EACH (gpuops_array, open, &connection->shared_arrays, link)
        if (open->inode && open->inode == status.st_ino && array_type_equal(&open->type, type)) {
            open->references++;
            return open;
        }
    gpuops_array *array = allocate(connection, GPUOPS_SHARED, type, 0, error);
    if (!array)
        return NULL;
    size_t size = shared_bytes(type);
    array->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *memfd, 0);
    if (array->data == MAP_FAILED) {
        error_format(error, GPUOPS_NO_MEMORY, "cannot map %s of shared memory: %s",
                     size_text(size).text, strerror(errno));
        array_destroy(array);
        return NULL;
    }
    array->inode = status.st_ino;
    array->memfd = *memfd;
    *memfd = -1;
    return list_as_shared(array, size);
}

gpuops_array *array_new_named(gpuops_connection *connection, const char *name,
                              struct error *error) {
    size_t size = strlen(name) + 1;
    gpuops_array *array = allocate(connection, PLACE_NAMED, &(struct array_type){0}, size, error);
    if (array)
        memcpy(array->tail, name, size);
    return array;
}

gpuops_array *array_find_shared(gpuops_connection *connection, const void *data, size_t size) {
    LIST_FOR_EACH (gpuops_array, array, &connection->shared_arrays, link) {
        uintptr_t offset = (uintptr_t)data - (uintptr_t)array->data;
        if (offset < array->mapped_bytes && size <= array->mapped_bytes - offset)
            return array;
    }
    return NULL;
}

bool array_check_alive(const gpuops_array *array, struct error *error) {
    if (array->place == GPUOPS_DEVICE && array->epoch != array->connection->epoch)
        return fail(error, GPUOPS_GONE, "the %s is gone: %s",
                    array->is_snapshot ? "snapshot" : "device array",
                    array->epoch ? "it does not outlive a fork, or a stop or crash of the daemon"
                                 : "a store took it");
    return true;
}
