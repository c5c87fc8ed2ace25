/* Saves a client's handles and waiting requests, and makes them again in the next daemon. */
#include "server/requests/saved.h"

#include "server/catalog/snapshot.h"
#include "server/memory/pool.h"
#include "server/memory/region.h"
#include "server/plan/plans.h"
#include "server/requests/request.h"
#include "server/requests/saved_kernels.h"

#include <stdio.h>
#include <string.h>

/* Saving */

static bool save_array(struct array *array, struct saving *saving, Gpuops__SavedArray **result) {
    Gpuops__SavedArray *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    struct span *span = array->buffer->span;
    gpuops__saved_array__init(saved);
    saved->slab_size = span->size;
    saved->buffer_offset = array->buffer->address - span->address;
    saved->buffer_size = array->buffer->size;
    saved->was_lent = array->buffer->span->was_lent;
    saved->offset = array->offset;
    saved->dtype = (Gpuops__Dtype)array->type.dtype;
    saved->n_shape = array->type.rank;
    saved->shape = array->type.shape;
    return span_export(span, 0, &saved->slab, &saving->error) &&
           saving_add_descriptor(saving, saved->slab);
}

static bool save_snapshot(struct snapshot *snapshot, struct saving *saving,
                          Gpuops__SavedSnapshot **result) {
    Gpuops__SavedSnapshot *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    gpuops__saved_snapshot__init(saved);
    saved->owner = snapshot->key.uid;
    saved->name = snapshot->key.name;
    saved->revision = snapshot->revision;
    saved->dtype = (Gpuops__Dtype)snapshot->array.type.dtype;
    saved->n_shape = snapshot->array.type.rank;
    saved->shape = snapshot->array.type.shape;
    if (!snapshot->version || snapshot_is_current(snapshot->version->catalog, snapshot))
        return true;
    struct span *span = snapshot->version->buffer.span;
    saved->n_slabs = saved->n_slab_sizes = span->slab_count;
    saved->slabs = saving_alloc(saving, span->slab_count + 1, sizeof *saved->slabs);
    saved->slab_sizes = saving_alloc(saving, span->slab_count + 1, sizeof *saved->slab_sizes);
    if (!saved->slabs || !saved->slab_sizes)
        return false;
    for (size_t i = 0; i < span->slab_count; i++) {
        saved->slab_sizes[i] = span->slabs[i].size;
        if (!span_export(span, i, &saved->slabs[i], &saving->error) ||
            !saving_add_descriptor(saving, saved->slabs[i]))
            return false;
    }
    return true;
}

static bool save_handle(const struct handle *handle, struct saving *saving,
                        Gpuops__SavedHandle **result) {
    Gpuops__SavedHandle *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    gpuops__saved_handle__init(saved);
    saved->id = handle->id;
    switch (handle->kind) {
    case HANDLE_ARRAY:
        saved->kind_case = GPUOPS__SAVED_HANDLE__KIND_ARRAY;
        return save_array(handle->object, saving, &saved->array);
    case HANDLE_REGION:
        saved->kind_case = GPUOPS__SAVED_HANDLE__KIND_REGION;
        saved->region = ((struct buffer *)handle->object)->span->slabs[0].fd;
        return saving_add_descriptor(saving, saved->region);
    case HANDLE_EXPRESSION:
        saved->kind_case = GPUOPS__SAVED_HANDLE__KIND_EXPRESSION;
        saved->expression = ((struct program *)handle->object)->text;
        return true;
    case HANDLE_KERNEL:
        saved->kind_case = GPUOPS__SAVED_HANDLE__KIND_KERNEL;
        return kernel_save(handle->object, saving, &saved->kernel);
    case HANDLE_SNAPSHOT:
        saved->kind_case = GPUOPS__SAVED_HANDLE__KIND_SNAPSHOT;
        return save_snapshot(handle->object, saving, &saved->snapshot);
    case HANDLE_KIND_COUNT:
        break;
    }
    __builtin_unreachable();
}

static bool save_request(const struct request *request, struct saving *saving,
                         Gpuops__SavedRequest **result) {
    /* A tag that is cut short stands for any message that could not be unpacked. */
    static uint8_t malformed[] = {0xff};
    Gpuops__SavedRequest *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    gpuops__saved_request__init(saved);
    saved->id = request->id;
    saved->route = request->route;
    saved->descriptor_number = request->descriptor;
    saved->deadline_ns = request->job.deadline_ns;
    saved->stop = (Gpuops__Status)request->job.stop;
    if (!request->message)
        saved->message = (ProtobufCBinaryData){sizeof malformed, malformed};
    else if (!saving_pack(saving, &request->message->base, &saved->message))
        return false;
    return saving_add_descriptor(saving, request->descriptor);
}

bool client_save(struct client *client, struct saving *saving, Gpuops__SavedClient **result) {
    Gpuops__SavedClient *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    gpuops__saved_client__init(saved);
    saved->greeted = client->greeted;
    saved->label = client->label;
    saved->last_handle = client->last_handle;
    saved->handles = saving_alloc(saving, HASH_COUNT(client->handles), sizeof *saved->handles);
    saved->requests = saving_alloc(saving, client->queue.count, sizeof *saved->requests);
    if (!saved->handles || !saved->requests || !kernel_owners_save(client, saving, saved))
        return false;
    for (const struct handle *handle = client->handles; handle; handle = handle->hh.next)
        if (!save_handle(handle, saving, &saved->handles[saved->n_handles++]))
            return false;
    LIST_FOR_EACH (struct job, job, &client->queue.jobs, in_queue)
        if (!save_request(request_of(job), saving, &saved->requests[saved->n_requests++]))
            return false;
    return true;
}

/* Restoring */

static int compare_numbers(const void *number, const void *descriptor) {
    return *(const int *)number - ((const struct received_descriptor *)descriptor)->number;
}

static struct received_descriptor *find_descriptor(struct restoring *restoring, int number) {
    struct received_descriptor *found =
        bsearch(&number, restoring->descriptors, restoring->descriptor_count, sizeof *found,
                compare_numbers);
    if (found && (found->fd >= 0 || found->slab))
        return found;
    error_format(&restoring->error, GPUOPS_LIMIT, "the daemon has too many descriptors open");
    return NULL;
}

bool restoring_take_descriptor(struct restoring *restoring, int number, int *fd) {
    *fd = -1;
    if (number < 0)
        return true;
    struct received_descriptor *found = find_descriptor(restoring, number);
    if (!found)
        return false;
    *fd = found->fd;
    found->fd = -1;
    return true;
}

static bool check_device(struct restoring *restoring) {
    return restoring->is_same_device ||
           fail(&restoring->error, GPUOPS_GONE, "it has arrays or kernels on another device");
}

static bool restore_array(struct client *client, const Gpuops__SavedArray *saved,
                          struct restoring *restoring) {
    struct error *error = &restoring->error;
    struct array array = {.offset = saved->offset};
    struct received_descriptor *from = find_descriptor(restoring, saved->slab);
    if (!from || !check_device(restoring) ||
        !array_type_init(&array.type, saved->dtype, saved->n_shape, saved->shape, error) ||
        (!from->slab &&
         !pool_import(client->account, &from->fd, saved->slab_size, &from->slab, error)) ||
        !pool_cut(from->slab, saved->buffer_offset, saved->buffer_size, &array.buffer, error))
        return false;
    array.buffer->span->was_lent = saved->was_lent;
    uint64_t id;
    bool added = handle_add_array(client, &array, &id, error);
    buffer_drop(array.buffer);
    return added;
}

static bool restore_snapshot(struct client *client, const Gpuops__SavedSnapshot *saved,
                             struct restoring *restoring) {
    struct error *error = &restoring->error;
    struct snapshot wanted = {.key.uid = saved->owner, .revision = saved->revision};
    snprintf(wanted.key.name, sizeof wanted.key.name, "%s", saved->name);
    if (!check_device(restoring) ||
        !array_type_init(&wanted.array.type, saved->dtype, saved->n_shape, saved->shape, error))
        return false;
    if (saved->n_slabs > MAX_VERSION_SLABS || saved->n_slabs != saved->n_slab_sizes)
        return fail(error, GPUOPS_UNSUPPORTED, "it has a snapshot of an unknown form");
    struct slab_record slabs[MAX_VERSION_SLABS];
    int fds[MAX_VERSION_SLABS];
    for (size_t i = 0; i < saved->n_slabs; i++) {
        const struct received_descriptor *from = find_descriptor(restoring, saved->slabs[i]);
        if (!from)
            return false;
        slabs[i] = (struct slab_record){.size = saved->slab_sizes[i]};
        fds[i] = from->fd;
    }
    struct snapshot *snapshot = snapshot_restore(client->server->catalog, &wanted, client->account,
                                                 slabs, fds, saved->n_slabs, error);
    uint64_t id;
    if (!snapshot || handle_add(client, HANDLE_SNAPSHOT, snapshot, snapshot_free, &id, error))
        return snapshot;
    snapshot_free(snapshot);
    return false;
}

static bool restore_region(struct client *client, int number, struct restoring *restoring) {
    struct error *error = &restoring->error;
    CLEANUP(close_fd) int fd = -1;
    struct buffer *region;
    if (!restoring_take_descriptor(restoring, number, &fd) ||
        !region_open(client->account, &fd, &region, error))
        return false;
    bool succeeded = true;
    while (succeeded && !region_is_registered(region)) {
        region_touch_piece(region);
        succeeded = region_register_piece(region, error);
    }
    uint64_t id;
    succeeded = succeeded && handle_add_region_buffer(client, region, &id, error);
    buffer_drop(region);
    return succeeded;
}

static bool restore_expression(struct client *client, const char *text, struct error *error) {
    struct program *program;
    if (!plans_parse(client->server->plans, text, &program, error))
        return false;
    uint64_t id;
    if (handle_add(client, HANDLE_EXPRESSION, program, cached_drop, &id, error))
        return true;
    cached_drop(program);
    return false;
}

static bool restore_handle(struct client *client, const Gpuops__SavedHandle *saved,
                           struct restoring *restoring) {
    /* So that the next handle to be added gets this id. */
    client->last_handle = saved->id - 1;
    switch (saved->kind_case) {
    case GPUOPS__SAVED_HANDLE__KIND_ARRAY:
        return restore_array(client, saved->array, restoring);
    case GPUOPS__SAVED_HANDLE__KIND_SNAPSHOT:
        return restore_snapshot(client, saved->snapshot, restoring);
    case GPUOPS__SAVED_HANDLE__KIND_REGION:
        return restore_region(client, saved->region, restoring);
    case GPUOPS__SAVED_HANDLE__KIND_EXPRESSION:
        return restore_expression(client, saved->expression, &restoring->error);
    case GPUOPS__SAVED_HANDLE__KIND_KERNEL:
        return check_device(restoring) && kernel_restore(client, saved->kernel, &restoring->error);
    default:
        return fail(&restoring->error, GPUOPS_UNSUPPORTED, "it has a handle of an unknown kind");
    }
}

static bool restore_request(struct client *client, const Gpuops__SavedRequest *saved,
                            struct restoring *restoring) {
    int fd;
    if (!restoring_take_descriptor(restoring, saved->descriptor_number, &fd))
        return false;
    if (!client_request(client, saved->id, saved->route, saved->message.data, saved->message.len,
                        fd))
        return fail_no_memory(&restoring->error);
    struct job *job = CONTAINER_OF(client->queue.jobs.previous, struct job, in_queue);
    if (saved->deadline_ns)
        job_limit(job, saved->deadline_ns);
    if (saved->stop)
        job_stop(job, (gpuops_status)saved->stop);
    else if (saved->deadline_ns && saved->deadline_ns <= now_ns())
        job_stop(job, GPUOPS_DEADLINE);
    return true;
}

bool client_restore(struct client *client, const Gpuops__SavedClient *saved,
                    struct restoring *restoring) {
    client->greeted = saved->greeted;
    snprintf(client->label, sizeof client->label, "%s", saved->label);
    /* On another device, a client that still has a handle to one is refused below. */
    if (restoring->is_same_device && !kernel_owners_restore(client, saved, &restoring->error))
        return false;
    for (size_t i = 0; i < saved->n_handles; i++)
        if (!restore_handle(client, saved->handles[i], restoring))
            return false;
    client->last_handle = saved->last_handle;
    job_queue_hold(&client->queue, true);
    for (size_t i = 0; i < saved->n_requests; i++)
        if (!restore_request(client, saved->requests[i], restoring))
            return false;
    return true;
}
