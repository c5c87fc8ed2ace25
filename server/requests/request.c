/* What a request holds while it runs: memory for its handler, and the arrays that it names. */
#include "server/requests/request.h"

#include "server/catalog/transaction.h"
#include "server/memory/pool.h"
#include "server/memory/staging.h"
#include "server/requests/run.h"

#include <inttypes.h>
#include <string.h>

struct held {
    struct held *next;
    struct buffer *buffer;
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

bool request_keep(struct request *request, struct buffer *buffer) {
    struct held *held = request_alloc(request, 1, sizeof *held);
    if (!held) {
        buffer_drop(buffer);
        return false;
    }
    *held = (struct held){request->held, buffer};
    request->held = held;
    return true;
}

void request_let_go(struct request *request) {
    for (; request->held; request->held = request->held->next)
        buffer_drop(request->held->buffer);
}

void request_clean_up(struct request *request) {
    if (request->cleanup)
        request->cleanup(request);
    if (request->run)
        run_clean_up(request);
    transaction_end(&request->job);
    request->run = NULL;
    request->cleanup = NULL;
    request->state = NULL;
    request_let_go(request);
}

enum job_state request_failed(struct request *request) {
    struct job *job = &request->job;
    const char *reason = request->must_wait_for;
    /* What the uid has freed may take a moment to come back from the driver or a sandbox. */
    if (!reason && request->over_quota && request->client->account->returning)
        reason = "freed memory";
    if (!reason)
        return JOB_DONE;
    request_clean_up(request);
    buffer_drop(request->temporary);
    request->temporary = NULL;
    arena_rewind(&request->arena, &request->arena_at_start);
    request->reply = (Gpuops__Reply)GPUOPS__REPLY__INIT;
    request->must_wait_for = NULL;
    request->over_quota = false;
    request->inline_bytes = 0;
    job->error.status = GPUOPS_OK;
    return job_retry(job, reason, request_dispatch);
}

bool request_staged_array(struct request *request, const struct array_type *type,
                          struct array *array) {
    struct account *account = request->client->account;
    uint64_t bytes = array_type_bytes(type);
    *array = (struct array){.type = *type};
    if (staging_alloc(account, bytes, &array->buffer, &request->job.error))
        return request_keep(request, array->buffer);
    if (bytes <= MAX_INLINE_BYTES && !staging_has_room(account, bytes))
        request->must_wait_for = "staging";
    return false;
}

bool request_device_array(struct request *request, const struct array_type *type,
                          struct array *array) {
    *array = (struct array){.type = *type};
    if (pool_alloc(request->client->account, PURPOSE_ARRAY, array_type_bytes(type), &array->buffer,
                   &request->job.error))
        return request_keep(request, array->buffer);
    request->over_quota = true;
    return false;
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

bool request_region_part(struct request *request, const Gpuops__Value *value, uint64_t size,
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

static bool bind_named(struct request *request, const Gpuops__Value *value, struct array *array) {
    struct client *client = request->client;
    struct error *error = &request->job.error;
    const struct entry *entry =
        catalog_find_readable(client->server->catalog, &client->who, value->named, error);
    if (!entry)
        return false;
    const struct contents *contents = &entry->contents;
    if (entry->held || contents->redo) {
        request->must_wait_for = "set";
        return fail(error, GPUOPS_CHANGED, "@%s is being changed", value->named);
    }
    if (value->revision && value->revision != contents->revision)
        return fail(error, GPUOPS_CHANGED, "@%s was replaced or set while it was being read",
                    value->named);
    /* A uid that old versions have put over its quota takes on no more until it lets them go. */
    if (entry->key.uid != client->who.uid && client->account->returning &&
        !account_charge(client->account, RESOURCE_DEVICE, 0, error)) {
        request->over_quota = true;
        return false;
    }
    *array = (struct array){.buffer = version_read(contents->version, client->account),
                            .type = contents->type};
    return array->buffer ? request_keep(request, array->buffer) : fail_no_memory(error);
}

bool request_array(struct request *request, const Gpuops__Value *value, struct array *array) {
    struct error *error = &request->job.error;
    struct array_type type;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_DATA:
        return array_type_init(&type, value->dtype, value->n_shape, value->shape, error) &&
               request_stage_data(request, &value->data, &type, array);
    case GPUOPS__VALUE__PLACE_REGION:
        return array_type_init(&array->type, value->dtype, value->n_shape, value->shape, error) &&
               request_region_part(request, value, array_type_bytes(&array->type), array);
    case GPUOPS__VALUE__PLACE_ARRAY: {
        const struct array *found = handle_find(request->client, HANDLE_ARRAY, value->array, error);
        if (found)
            *array = *found;
        return found;
    }
    case GPUOPS__VALUE__PLACE_NAMED:
        return bind_named(request, value, array);
    default:
        return fail(error, GPUOPS_INVALID,
                    "an array is needed here: give data, an array, a region or a name");
    }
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
    gpuops__value__init(value);
    if (type) {
        value->dtype = (Gpuops__Dtype)type->dtype;
        value->n_shape = type->rank;
        value->shape = memcpy(value + 1, type->shape, shape_bytes);
    }
    return reply->values[reply->n_values++] = value;
}
