/* Arrays in each of their places. */
#pragma once

#include "client/lib/connection.h"
#include "proto/shape.h"

/* Beside the public places. */
#define PLACE_NAMED ((gpuops_place)0)

struct gpuops_array {
    struct link link;
    gpuops_connection *connection;
    size_t references; /* the caller's, and one for each job */
    gpuops_place place;
    int memfd;      /* of a shared array */
    uint64_t inode; /* of a named one's memfd */
    void *data;
    size_t mapped_bytes;    /* 0 where the data is part of this allocation */
    uint64_t handle, epoch; /* a device array, or a shared one's region */
    uint64_t revision, generation;
    gpuops_name_kind kind;
    bool is_snapshot; /* of a named array; its place is the device */
    struct array_type type;
    char tail[]; /* a name, or a small host array's data */
};

/* Its data is not zeroed. */
gpuops_array *array_new_on_host(gpuops_connection *connection, const struct array_type *type,
                                struct error *error);
/* The daemon learns of it when a job needs it. */
gpuops_array *array_new_shared(gpuops_connection *connection, const struct array_type *type,
                               struct error *error);
/* Of memory that the daemon made, and may take *memfd. Memory that the connection has already gives
 * the same array again, since jobs are ordered by their addresses. */
gpuops_array *array_map_shared(gpuops_connection *connection, const struct array_type *type,
                               int *memfd, struct error *error);
/* Its type is not known yet. */
gpuops_array *array_new_named(gpuops_connection *connection, const char *name, struct error *error);
gpuops_array *array_adopt(gpuops_connection *connection, const struct array_type *type,
                          uint64_t handle, struct error *error);
gpuops_array *array_find_shared(gpuops_connection *connection, const void *data, size_t size);
/* Fails for a device array that is gone. */
bool array_check_alive(const gpuops_array *array, struct error *error);
void array_drop(gpuops_array *array);
void array_destroy(gpuops_array *array);

/* For an array that the caller gave, which may be null. */
static inline bool array_check_connection(const gpuops_array *array,
                                          const gpuops_connection *connection,
                                          struct error *error) {
    return (array && array->connection == connection) ||
           fail(error, GPUOPS_INVALID, "%s",
                array ? "an array belongs to another connection" : "an array is null");
}
