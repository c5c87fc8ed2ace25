/* Requests that make device arrays and regions, and move bytes between them. */
#include "server/catalog/snapshot.h"
#include "server/memory/region.h"
#include "server/requests/request.h"

#include <inttypes.h>

struct transfer {
    struct array source, target;
    struct step step;
    uint64_t buffers[2];
};

static enum job_state run_transfer(struct job *job, uint64_t size, job_stage *then) {
    struct transfer *transfer = request_of(job)->state;
    struct copy_step *copy = &transfer->step.copy;
    const struct array *ends[] = {&transfer->source, &transfer->target};
    struct operand *operands[] = {&copy->source, &copy->target};
    for (uint32_t i = 0; i < 2; i++) {
        const struct buffer *buffer = ends[i]->buffer;
        if (!buffer)
            continue;
        transfer->buffers[i] = buffer->address;
        *operands[i] = (struct operand){i, GPUOPS_U8, (int64_t)ends[i]->offset, buffer->on_host};
    }
    transfer->step.kind = STEP_COPY;
    copy->size = size;
    return job_run_steps(job, &transfer->step, size ? 1 : 0, transfer->buffers, then);
}

static enum job_state give_array(struct job *job) {
    struct request *request = request_of(job);
    const struct transfer *transfer = request->state;
    handle_add_array(request->client, &transfer->target, &request->reply.handle, &job->error);
    return JOB_DONE;
}

enum job_state handle_new_array(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__NewArray *wanted = request->message->new_array;
    struct transfer *transfer = request->state = request_alloc(request, 1, sizeof *transfer);
    struct array_type type;
    if (!transfer ||
        !array_type_init(&type, wanted->dtype, wanted->n_shape, wanted->shape, &job->error) ||
        !request_device_array(request, &type, &transfer->target))
        return request_restart_or_fail(request);
    return run_transfer(job, array_type_bytes(&type), give_array);
}

/* Only a Copy's source may be a snapshot, so nothing writes to one. */
static bool bind_snapshot(struct request *request, uint64_t handle, struct array *array) {
    struct error *error = &request->job.error;
    const struct snapshot *snapshot = handle_find(request->client, HANDLE_SNAPSHOT, handle, error);
    if (!snapshot)
        return false;
    if (!snapshot->array.buffer)
        return fail(error, GPUOPS_CHANGED,
                    "@%s was set while it was being read, and its owner had no room for a copy",
                    snapshot->key.name);
    *array = snapshot->array;
    return request_keep(request, buffer_hold(array->buffer));
}

static bool bind_whole(struct request *request, const Gpuops__Value *value, struct array *array) {
    if (value->place_case == GPUOPS__VALUE__PLACE_SNAPSHOT)
        return bind_snapshot(request, value->snapshot, array);
    if (value->place_case != GPUOPS__VALUE__PLACE_DATA)
        return request_array(request, value, array);
    struct array_type bytes = {GPUOPS_U8, 1, {(int64_t)value->data.len}};
    return request_stage_data(request, &value->data, &bytes, array);
}

/* Narrows a Copy's source or target to its `size` bytes at `offset`. */
static bool bind_bytes(struct request *request, const Gpuops__Value *value, uint64_t size,
                       struct array *array) {
    if (value->place_case == GPUOPS__VALUE__PLACE_REGION)
        return request_region_part(request, value, size, array);
    if (!bind_whole(request, value, array))
        return false;
    uint64_t available = array_type_bytes(&array->type);
    if (value->offset > available || size > available - value->offset)
        return fail(&request->job.error, GPUOPS_INVALID,
                    "%" PRIu64 " bytes at offset %" PRIu64 " do not fit an array of %" PRIu64
                    " bytes",
                    size, value->offset, available);
    array->offset += value->offset;
    return true;
}

static bool bind_copy_target(struct request *request, const Gpuops__Copy *copy,
                             struct array *target) {
    struct error *error = &request->job.error;
    if (copy->target && copy->target->place_case != GPUOPS__VALUE__PLACE_ARRAY &&
        copy->target->place_case != GPUOPS__VALUE__PLACE_REGION)
        return fail(error, GPUOPS_INVALID,
                    "a Copy's target is a device array or a region; named arrays change by Store");
    if (copy->target)
        return bind_bytes(request, copy->target, copy->size, target);
    if (copy->size > MAX_INLINE_BYTES)
        return fail(error, GPUOPS_LIMIT, "a reply may hold %s of data, not %s: Copy it in pieces",
                    size_text(MAX_INLINE_BYTES).text, size_text(copy->size).text);
    struct array_type bytes = {GPUOPS_U8, 1, {(int64_t)copy->size}};
    Gpuops__Value *value = request_reply_value(request, &bytes);
    if (!value || !request_staged_array(request, &bytes, target))
        return false;
    value->place_case = GPUOPS__VALUE__PLACE_DATA;
    value->data = (ProtobufCBinaryData){copy->size, (uint8_t *)(uintptr_t)array_address(target)};
    return true;
}

enum job_state handle_copy(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Copy *copy = request->message->copy;
    if (!copy->source)
        return job_fail(job, GPUOPS_INVALID, "a Copy needs a source");
    struct transfer *transfer = request->state = request_alloc(request, 1, sizeof *transfer);
    if (!transfer || !bind_bytes(request, copy->source, copy->size, &transfer->source) ||
        !bind_copy_target(request, copy, &transfer->target))
        return request_restart_or_fail(request);
    if (ranges_overlap(array_address(&transfer->source), copy->size,
                       array_address(&transfer->target), copy->size))
        return job_fail(job, GPUOPS_INVALID, "a Copy's source and target overlap");
    return run_transfer(job, copy->size, job_succeed);
}

static job_stage register_piece;

/* A deferred call of its own, which halves the longest time that others wait. */
static enum job_state touch_piece(struct job *job) {
    region_touch_piece(request_of(job)->state);
    return job_defer(job, false, register_piece);
}

static enum job_state register_piece(struct job *job) {
    struct request *request = request_of(job);
    struct buffer *region = request->state;
    if (!region_register_piece(region, &job->error))
        return JOB_DONE;
    if (!region_is_registered(region))
        return job_defer(job, false, touch_piece);
    handle_add_region_buffer(request->client, region, &request->reply.handle, &job->error);
    return JOB_DONE;
}

enum job_state handle_add_region(struct job *job) {
    struct request *request = request_of(job);
    struct buffer *region;
    if (!region_open(request->client->account, &request->descriptor, &region, &job->error)) {
        if (job->error.status == GPUOPS_LIMIT)
            request_block_on_memory(request);
        return request_restart_or_fail(request);
    }
    if (!request_keep(request, region))
        return JOB_DONE;
    request->state = region;
    return job_defer(job, false, touch_piece);
}
