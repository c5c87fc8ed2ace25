/* Runs a store, and runs it again from pinned memory if the device lacked room for its upload. */
#include "client/lib/store.h"

#include "client/lib/call.h"
#include "client/lib/operand.h"

#include <string.h>

static void deliver_store(gpuops_job *job) {
    if (job->status == GPUOPS_OK && job->outputs[0])
        *(int64_t *)job->outputs[0] = job->store.first_row;
    if (job->outputs[1])
        *(bool *)job->outputs[1] =
            job->mark.id && (job->status == GPUOPS_LIMIT || job->status == GPUOPS_NO_MEMORY);
}

/* Sets *lacked_room, unless that is null, if the values were uploaded and then met a limit. */
static bool try_store(gpuops_connection *connection, const gpuops_value *values, size_t count,
                      const struct store *store, bool *lacked_room) {
    gpuops_job *job = store->make_job(connection, values, count, store);
    if (!job)
        return false;
    job->deliver = deliver_store;
    job->outputs[0] = store->first_row;
    job->outputs[1] = lacked_room;
    return call_run(job);
}

/* Moves a value that would be uploaded to a temporary device array into a new shared array. */
static bool share_if_large(gpuops_connection *connection, gpuops_value *value,
                           gpuops_array **shared) {
    struct array_type type;
    const void *data;
    if (value->kind == GPUOPS_ARRAY && value->as.array->place == GPUOPS_HOST) {
        type = value->as.array->type;
        data = value->as.array->data;
    } else if (value->kind == GPUOPS_MEMORY) {
        const gpuops_view *view = &value->as.memory;
        if (!array_type_init(&type, view->dtype, view->rank, view->shape, &connection->error))
            return false;
        data = view->data;
    } else {
        return true;
    }
    uint64_t size = array_type_bytes(&type);
    if (size <= DIRECT_BYTES || array_find_shared(connection, data, size))
        return true;
    if (!(*shared = array_new_shared(connection, &type, &connection->error)) ||
        !call_run(job_new(connection, JOB_SET_UP, NULL, *shared, 0)))
        return false;
    memcpy((*shared)->data, data, size);
    *value = gpuops_use(value->name, *shared);
    return true;
}

/* A put keeps the device array that its values were uploaded to, but new rows are copied out of
 * theirs. Where the device has no room for both, they come from pinned memory, which is slower. */
static bool store_from_pinned(gpuops_connection *connection, const gpuops_value *values,
                              size_t count, const struct store *store) {
    struct error refusal = connection->error;
    gpuops_value moved[MAX_ARGUMENTS];
    gpuops_array *shared[MAX_ARGUMENTS] = {0};
    bool succeeded = true, has_moved = false;
    for (size_t i = 0; succeeded && i < count; i++) {
        moved[i] = values[i];
        succeeded = share_if_large(connection, &moved[i], &shared[i]);
        has_moved |= shared[i] != NULL;
    }
    if (!succeeded && connection->error.status != GPUOPS_INTERRUPTED)
        connection->error = refusal;
    succeeded = succeeded && has_moved && try_store(connection, moved, count, store, NULL);
    for (size_t i = 0; i < count; i++)
        array_drop(shared[i]);
    return succeeded;
}

bool store_run(gpuops_connection *connection, const gpuops_value *values, size_t count,
               const struct store *store) {
    bool lacked_room = false;
    return try_store(connection, values, count, store,
                     connection->deferred ? NULL : &lacked_room) ||
           (lacked_room && store_from_pinned(connection, values, count, store));
}
