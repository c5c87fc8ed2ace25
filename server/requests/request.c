/* What a request holds while it runs: memory for its handler, and the arrays that it names. */
#include "server/requests/request.h"

#include "proto/compact.h"
#include "proto/measure.h"
#include "server/catalog/catalog.h"
#include "server/memory/staging.h"

#include <inttypes.h>
#include <string.h>

struct cleanup {
    struct cleanup *below;
    void (*undo)(void *object);
    void *object;
};

void *request_alloc(struct request *request, size_t count, size_t size) {
    size_t bytes;
    void *memory =
        __builtin_mul_overflow(count, size, &bytes) ? NULL : arena_alloc(&request->arena, bytes);
    if (memory)
        return memset(memory, 0, bytes);
    (void)fail_no_memory(&request->job.error);
    return NULL;
}

bool request_add_cleanup(struct request *request, void (*undo)(void *object), void *object) {
    struct cleanup *cleanup = arena_alloc(&request->arena, sizeof *cleanup);
    if (!cleanup) {
        undo(object);
        return fail_no_memory(&request->job.error);
    }
    *cleanup = (struct cleanup){request->cleanups, undo, object};
    request->cleanups = cleanup;
    return true;
}

static void pop_cleanup(struct request *request) {
    const struct cleanup *top = request->cleanups;
    request->cleanups = top->below;
    top->undo(top->object);
}

void request_clean_up(struct request *request) {
    while (request->cleanups)
        pop_cleanup(request);
}

static void drop_buffer(void *buffer) {
    buffer_drop(buffer);
}

bool request_keep(struct request *request, struct buffer *buffer) {
    return request_add_cleanup(request, drop_buffer, buffer);
}

void request_drop_buffers(struct request *request) {
    while (request->cleanups && request->cleanups->undo == drop_buffer)
        pop_cleanup(request);
}

static void release_task(void *task) {
    task_release(task);
}

bool request_start_task(struct request *request, enum task_kind kind, struct task *task) {
    if (!request_add_cleanup(request, release_task, task))
        return false;
    task_start(kind, task);
    return true;
}

bool request_block(struct request *request, struct wait_queue *queue, const char *reason) {
    request->blocked_on = queue;
    request->blocked_reason = reason;
    return false;
}

/* Old versions that the uid's jobs read count too, since a request that starts over holds none. */
bool request_block_on_memory(struct request *request) {
    struct account *account = request->client->account;
    return (job_expects_memory(&request->job) || account->old_versions_of_jobs) &&
           request_block(request, &account->allocator->memory_returned, "freed memory");
}

static void leave_staging_line(void *waiter) {
    const struct request *request = waiter;
    staging_leave_line(request->client->account->allocator, waiter);
}

static enum job_state try_staging_again(struct job *job) {
    struct request *request = request_of(job);
    job_stage *again = request->after_staging;
    request->after_staging = NULL;
    enum job_state state = again(job);
    if (!request->after_staging)
        leave_staging_line(request);
    return state;
}

enum job_state request_await_staging(struct request *request, job_stage *again) {
    struct account *account = request->client->account;
    if (!request_add_cleanup(request, leave_staging_line, request))
        return JOB_DONE;
    leave_staging_line(request);
    staging_join_line(account, request);
    request->after_staging = again;
    return job_wait(&request->job, staging_queue(account->allocator), "staging", try_staging_again);
}

static void undo(struct request *request) {
    request_clean_up(request);
    arena_rewind(&request->arena, &request->arena_at_start);
    reply_init(&request->reply);
    request->blocked_on = NULL;
    request->lacks_staging = false;
    request->inline_bytes = 0;
    request->job.error.status = GPUOPS_OK;
}

enum job_state request_start_over(struct request *request) {
    undo(request);
    return request_dispatch(&request->job);
}

enum job_state request_restart_or_fail(struct request *request) {
    struct job *job = &request->job;
    struct wait_queue *queue = request->blocked_on;
    if (!queue && !request->lacks_staging)
        return JOB_DONE;
    /* It joins first, so that it is woken if what it lets go of is what it was waiting for. */
    if (queue)
        job_wait(job, queue, request->blocked_reason, request_dispatch);
    undo(request);
    return queue ? JOB_WAITING : request_await_staging(request, request_dispatch);
}

bool request_staged_array(struct request *request, const struct array_type *type,
                          struct array *array) {
    struct account *account = request->client->account;
    *array = (struct array){.type = *type};
    if (!staging_alloc(account, array_type_bytes(type), &array->buffer, &request->job.error))
        return false;
    if (array->buffer)
        return request_keep(request, array->buffer);
    error_format(&request->job.error, GPUOPS_NO_MEMORY, "the daemon's staging memory is full");
    request->lacks_staging = true;
    return false;
}

bool request_device_array(struct request *request, const struct array_type *type,
                          struct array *array) {
    *array = (struct array){.type = *type};
    return job_alloc(&request->job, PURPOSE_ARRAY, array_type_bytes(type), &array->buffer)
               ? request_keep(request, array->buffer)
               : request_block_on_memory(request);
}

bool request_stage_data(struct request *request, const ProtobufCBinaryData *data,
                        const struct array_type *type, struct array *array) {
    struct error *error = &request->job.error;
    if (data->len != array_type_bytes(type))
        return fail(error, GPUOPS_INVALID,
                    "%s of shape %s takes %" PRIu64 " bytes, but the data has %zu",
                    dtype_name(type->dtype), shape_text(type->rank, type->shape).text,
                    array_type_bytes(type), data->len);
    request->inline_bytes += data->len;
    if (request->inline_bytes > MAX_INLINE_BYTES)
        return fail(error, GPUOPS_LIMIT,
                    "a request may hold %s of data: Copy more than that into an array in pieces",
                    size_text(MAX_INLINE_BYTES).text);
    if (!request_staged_array(request, type, array))
        return false;
    if (data->len)
        memcpy((void *)(uintptr_t)array_address(array), data->data, data->len);
    return true;
}

INLINE bool request_region_part(struct request *request, const Gpuops__Value *value, uint64_t size,
                                struct array *array) {
    struct error *error = &request->job.error;
    array->buffer = handle_find(request->client, HANDLE_REGION, value->region, error);
    array->offset = value->offset;
    if (!array->buffer)
        return false;
    if (value->offset > array->buffer->size || size > array->buffer->size - value->offset)
        return fail(error, GPUOPS_INVALID,
                    "%" PRIu64 " bytes at offset %" PRIu64 " do not fit a region of %" PRIu64, size,
                    value->offset, array->buffer->size);
    if (value->offset % ARRAY_ALIGNMENT &&
        request->message->kind_case != GPUOPS__REQUEST__KIND_COPY)
        return fail(error, GPUOPS_INVALID,
                    "an array's offset in its region must be a multiple of %d, not %" PRIu64,
                    ARRAY_ALIGNMENT, value->offset);
    return true;
}

const struct entry *request_readable_name(struct request *request, const char *name) {
    struct client *client = request->client;
    struct error *error = &request->job.error;
    const struct entry *entry =
        catalog_find_readable(client->server->catalog, &client->who, name, error);
    if (!entry)
        return NULL;
    if (entry->contents.kind == GPUOPS_NAME_SHARED) {
        error_format(error, GPUOPS_INVALID, "@%s is a shared array: open it, and use its memory",
                     name);
        return NULL;
    }
    if (entry->held || entry->contents.redo) {
        request_block(request, &client->server->catalog->set_ended, "set");
        error_format(error, GPUOPS_CHANGED, "@%s is being changed", name);
        return NULL;
    }
    /* A uid that old versions have put over its quota takes on no more until it lets them go. */
    if (entry->key.uid != client->who.uid && client->account->old_versions &&
        !(account_charge(client->account, RESOURCE_DEVICE, 0, error) &&
          account_charge(client->account, RESOURCE_DESCRIPTORS, 0, error))) {
        request_block_on_memory(request);
        return NULL;
    }
    return entry;
}

const struct entry *request_readable_entry(struct request *request, const char *name) {
    const struct entry *entry = request_readable_name(request, name);
    if (!entry || entry->contents.kind != GPUOPS_NAME_COLLECTION)
        return entry;
    error_format(
        &request->job.error, GPUOPS_INVALID,
        "@%s is a collection: get its records by key, or read c[\"column\"] in an expression",
        name);
    return NULL;
}

bool request_named(struct request *request, const Gpuops__Value *value, struct array *array,
                   const struct contents **found) {
    struct error *error = &request->job.error;
    const struct entry *entry = request_readable_entry(request, value->named);
    if (!entry)
        return false;
    const struct contents *contents = *found = &entry->contents;
    if (value->revision && value->revision != contents->revision)
        return fail(error, GPUOPS_CHANGED, "@%s was replaced or set while it was being read",
                    value->named);
    *array =
        (struct array){.buffer = version_read(contents->version, request->client->account, false),
                       .type = contents->type};
    return array->buffer ? request_keep(request, array->buffer) : fail_no_memory(error);
}

static bool bind_named(struct request *request, const Gpuops__Value *value, struct array *array) {
    const struct contents *contents;
    if (!request_named(request, value, array, &contents))
        return false;
    return !name_kind_is_bundle(contents->kind) ||
           request->message->kind_case == GPUOPS__REQUEST__KIND_COPY ||
           fail(&request->job.error, GPUOPS_INVALID, "@%s is a bundle, and an array is needed here",
                value->named);
}

static OUT_OF_LINE bool bind_data(struct request *request, const Gpuops__Value *value,
                                  struct array *array) {
    struct array_type type;
    return array_type_init(&type, value->dtype, value->n_shape, value->shape,
                           &request->job.error) &&
           request_stage_data(request, &value->data, &type, array);
}

static bool bind_device_array(struct request *request, const Gpuops__Value *value,
                              struct array *array) {
    const struct array *found =
        handle_find(request->client, HANDLE_ARRAY, value->array, &request->job.error);
    if (found)
        *array = *found;
    return found;
}

INLINE bool request_sized_array(struct request *request, const Gpuops__Value *value,
                                struct array *array, uint64_t *size) {
    struct error *error = &request->job.error;
    bool is_bound;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_REGION:
        return array_type_measure(&array->type, value->dtype, value->n_shape, value->shape, size,
                                  error) &&
               request_region_part(request, value, *size, array);
    case GPUOPS__VALUE__PLACE_DATA:
        is_bound = bind_data(request, value, array);
        break;
    case GPUOPS__VALUE__PLACE_ARRAY:
        is_bound = bind_device_array(request, value, array);
        break;
    case GPUOPS__VALUE__PLACE_NAMED:
        is_bound = bind_named(request, value, array);
        break;
    default:
        return fail(error, GPUOPS_INVALID,
                    "an array is needed here: give data, an array, a region or a name");
    }
    if (is_bound)
        *size = array_type_bytes(&array->type);
    return is_bound;
}

bool request_array(struct request *request, const Gpuops__Value *value, struct array *array) {
    uint64_t size;
    return request_sized_array(request, value, array, &size);
}

Gpuops__Value *request_reply_value(struct request *request, const struct array_type *type) {
    Gpuops__Reply *reply = &request->reply;
    size_t count = reply->n_values;
    /* The list doubles whenever its length is a power of two. */
    if (!(count & (count - 1))) {
        Gpuops__Value **values = request_alloc(request, MAX(2 * count, 1), sizeof *values);
        if (!values)
            return NULL;
        for (size_t i = 0; i < count; i++)
            values[i] = reply->values[i];
        reply->values = values;
    }
    size_t shape_bytes = type ? type->rank * sizeof type->shape[0] : 0;
    Gpuops__Value *value = request_alloc(request, 1, sizeof *value + shape_bytes);
    if (!value)
        return NULL;
    value_init(value);
    if (type) {
        value->dtype = (Gpuops__Dtype)type->dtype;
        value->n_shape = type->rank;
        value->shape = memcpy(value + 1, type->shape, shape_bytes);
    }
    return reply->values[reply->n_values++] = value;
}
