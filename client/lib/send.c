/* The request that does a job's work, and its reply. */
#include "client/lib/job.h"

#include "client/lib/variables.h"
#include <string.h>

enum {
    MAX_OPERANDS = MAX_ARGUMENTS + MAX_RESULTS,
    MIN_ROOM_BYTES = 1024,
};

static bool is_new(const struct operand *operand) {
    return operand->value.kind == GPUOPS_NEW_HOST || operand->value.kind == GPUOPS_NEW_DEVICE;
}

/* The reply */

/* Rounded, so that results which vary a little still give the same request. */
static uint32_t room_for(uint64_t size) {
    uint32_t room = MIN_ROOM_BYTES;
    while (room < size && size <= DIRECT_BYTES)
        room *= 2;
    return room;
}

static bool make_result(gpuops_job *job, size_t index, const Gpuops__Value *value,
                        struct error *error) {
    struct operand *operand = &job->operands[job->arg_count + index];
    struct array_type type;
    if (!array_type_init(&type, value->dtype, value->n_shape, value->shape, error))
        return false;
    if (operand->value.kind == GPUOPS_NEW_DEVICE) {
        uint64_t handle = operand->temporary;
        operand->temporary = 0;
        return (operand->made = array_adopt(job->connection, &type, handle, error));
    }
    operand->size = array_type_bytes(&type);
    uint32_t *room = &job->program->rooms[index];
    if (operand->size > *room || operand->size < *room / 8)
        *room = room_for(operand->size);
    return (operand->made = array_new_on_host(job->connection, &type, error));
}

static bool copy_back(const struct operand *operand, const Gpuops__Value *value,
                      struct error *error) {
    if (!operand->size)
        return true;
    if (value->place_case == GPUOPS__VALUE__PLACE_DATA && value->data.len == operand->size)
        memcpy(operand_data(operand), value->data.data, operand->size);
    else if (operand->staged && operand->size <= operand->room)
        memcpy(operand_data(operand), operand->staged, operand->size);
    else
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd sent a result of the wrong size");
    return true;
}

static bool take_results(gpuops_job *job, uint16_t new_arrays, const Gpuops__Reply *reply,
                         struct error *error) {
    struct operand *results = job->operands + job->arg_count;
    if (reply->n_values != job->count - job->arg_count)
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd sent the wrong number of results");
    /* First, so that a failure below releases them all. */
    for (size_t i = 0; i < reply->n_values; i++)
        if (new_arrays >> i & 1 && reply->values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY)
            results[i].temporary = reply->values[i]->array;
    for (size_t i = 0; i < reply->n_values; i++) {
        if (is_new(&results[i]) && !make_result(job, i, reply->values[i], error))
            return false;
        if (results[i].route >= ROUTE_DIRECT && !results[i].temporary &&
            !copy_back(&results[i], reply->values[i], error))
            return false;
    }
    return true;
}

static bool take_written_arguments(gpuops_job *job, const Gpuops__Reply *reply,
                                   struct error *error) {
    size_t next = 0;
    for (size_t i = 0; i < job->count; i++) {
        const struct operand *operand = &job->operands[i];
        if (!operand->written || operand->route != ROUTE_DIRECT)
            continue;
        if (next == reply->n_values)
            return fail(error, GPUOPS_PROTOCOL,
                        "gpuopsd sent too few of a kernel's arguments back");
        if (!copy_back(operand, reply->values[next++], error))
            return false;
    }
    return true;
}

static void job_answered(gpuops_connection *connection, const struct pending *pending,
                         const Gpuops__Reply *reply) {
    gpuops_job *job = pending->owner;
    if (reply->status == GPUOPS__STATUS__UNKNOWN_PROGRAM && job->program) {
        job->program->epoch = 0;
        /* Behind later jobs, it would take effect out of order. */
        if (job->link.next == &connection->jobs && job->attempts < MAX_ATTEMPTS) {
            job_reset(job);
            return;
        }
    }
    if (reply->text[0])
        job->output = strdup(reply->text);
    if (reply->status != GPUOPS__STATUS__OK) {
        job_end(job, (gpuops_status)reply->status, reply->message);
        return;
    }
    if (job->kind == JOB_LAUNCH && reply->n_variables &&
        !variables_note(connection, job->program->source->load_kernel, reply)) {
        job_end(job, GPUOPS_NO_MEMORY, "out of host memory");
        return;
    }
    struct error error;
    if (job->kind == JOB_STORE) {
        job->store.first_row = reply->first_row;
    } else if (job->kind == JOB_RUN ? !take_results(job, pending->new_arrays, reply, &error)
                                    : !take_written_arguments(job, reply, &error)) {
        job_end(job, error.status, error.message);
        return;
    }
    for (size_t i = 0; i < job->count; i++)
        if (job->operands[i].temporary) {
            job_start_downloads(job);
            return;
        }
    job_end(job, GPUOPS_OK, NULL);
}

/* The request */

static void set_memory(const gpuops_job *job, const struct operand *operand, bool is_result,
                       Gpuops__Value *message) {
    const struct staging *staging = &job->connection->staging;
    const gpuops_view *view = &operand->value.as.memory;
    if (operand->temporary) {
        message->place_case = GPUOPS__VALUE__PLACE_ARRAY;
        message->array = operand->temporary;
        return;
    }
    message->dtype = (Gpuops__Dtype)view->dtype;
    message->n_shape = view->rank;
    message->shape = (int64_t *)view->shape;
    if (operand->route == ROUTE_IN_PLACE) {
        message->place_case = GPUOPS__VALUE__PLACE_REGION;
        message->region = operand->array->handle;
        message->offset = (uintptr_t)view->data - (uintptr_t)operand->array->data;
    } else if (operand->route == ROUTE_CHUNKS) {
        message->place_case = GPUOPS__VALUE__PLACE_NEW_ARRAY;
        message->new_array = true;
    } else if (operand->staged) {
        message->place_case = GPUOPS__VALUE__PLACE_REGION;
        message->region = staging->region;
        message->offset = (uint64_t)(operand->staged - staging->memory);
    } else if (!is_result) {
        message->place_case = GPUOPS__VALUE__PLACE_DATA;
        message->data = (ProtobufCBinaryData){operand->read ? operand->size : 0, view->data};
        if (job->kind == JOB_LAUNCH)
            message->access = (Gpuops__Value__Access)operand->value.access;
    }
}

static void set_value(const gpuops_job *job, size_t index, Gpuops__Value *message) {
    const struct staging *staging = &job->connection->staging;
    const struct operand *operand = &job->operands[index];
    const gpuops_value *value = &operand->value;
    gpuops__value__init(message);
    if (job->send_names && value->name)
        message->name = (char *)value->name;
    switch (value->kind) {
    case GPUOPS_NEW_HOST:
        if (operand->staged) {
            message->place_case = GPUOPS__VALUE__PLACE_REGION;
            message->region = staging->region;
            message->offset = (uint64_t)(operand->staged - staging->memory);
            message->room = operand->room;
        }
        break;
    case GPUOPS_NEW_DEVICE:
        message->place_case = GPUOPS__VALUE__PLACE_NEW_ARRAY;
        message->new_array = true;
        break;
    case GPUOPS_ARRAY:
        message->place_case = GPUOPS__VALUE__PLACE_ARRAY;
        message->array = operand->array->handle;
        break;
    case GPUOPS_MEMORY:
        set_memory(job, operand, index >= job->arg_count, message);
        break;
    case GPUOPS_NAMED:
        message->place_case = GPUOPS__VALUE__PLACE_NAMED;
        message->named = (char *)value->as.named;
        break;
    case GPUOPS_INT:
        message->place_case = GPUOPS__VALUE__PLACE_INTEGER;
        message->integer = value->as.integer;
        break;
    case GPUOPS_UINT:
        message->place_case = GPUOPS__VALUE__PLACE_NATURAL;
        message->natural = value->as.natural;
        break;
    case GPUOPS_FLOAT:
        message->place_case = GPUOPS__VALUE__PLACE_REAL;
        message->real = value->as.real;
        break;
    case GPUOPS_TRUTH:
        message->place_case = GPUOPS__VALUE__PLACE_TRUTH;
        message->truth = value->as.truth;
        break;
    case GPUOPS_BYTES:
        message->place_case = GPUOPS__VALUE__PLACE_PARAMETER;
        message->parameter =
            (ProtobufCBinaryData){value->as.bytes.size, (uint8_t *)value->as.bytes.data};
        message->dtype = (Gpuops__Dtype)value->as.bytes.dtype;
        break;
    }
}

static struct pending *post_run(gpuops_job *job, Gpuops__Value **values) {
    gpuops_connection *connection = job->connection;
    struct request_memo *memo = &job->program->memo;
    Gpuops__Run run = GPUOPS__RUN__INIT;
    run.what_case = GPUOPS__RUN__WHAT_PROGRAM;
    run.program = job->program->handle;
    run.n_args = job->arg_count;
    run.args = values;
    run.n_results = job->count - job->arg_count;
    run.results = values + job->arg_count;
    Gpuops__Request *request = REQUEST(RUN, run, &run);
    request->priority = (Gpuops__Request__Priority)job->options.priority;
    request->deadline_ms = job->options.deadline_ms;
    struct pending *pending =
        memo_pack(memo, request)
            ? channel_post_packed(&connection->channel, memo->message, memo->size,
                                  &connection->error)
            : channel_post(&connection->channel, request, -1, &connection->error);
    for (size_t i = 0; pending && i < run.n_results; i++) {
        const struct operand *result = &job->operands[job->arg_count + i];
        if (is_new(result) || result->route >= ROUTE_DIRECT)
            pending->new_arrays |= 1U << i;
    }
    return pending;
}

static struct pending *post_launch(gpuops_job *job, Gpuops__Value **values) {
    gpuops_job_options *options = &job->options;
    for (size_t axis = 1; axis < 3; axis++) {
        options->grid[axis] = MAX(options->grid[axis], 1U);
        options->block[axis] = MAX(options->block[axis], 1U);
    }
    Gpuops__Launch launch = GPUOPS__LAUNCH__INIT;
    launch.program = job->program->handle;
    launch.n_args = job->count;
    launch.args = values;
    launch.n_grid = launch.n_block = 3;
    launch.grid = options->grid;
    launch.block = options->block;
    launch.shared_bytes = options->shared_bytes;
    Gpuops__Request *request = REQUEST(LAUNCH, launch, &launch);
    request->priority = (Gpuops__Request__Priority)options->priority;
    request->deadline_ms = options->deadline_ms;
    return channel_post(&job->connection->channel, request, -1, &job->connection->error);
}

static struct pending *post_store(gpuops_job *job, Gpuops__Value **values) {
    Gpuops__Store store = GPUOPS__STORE__INIT;
    store.mode = (Gpuops__Store__Mode)job->store.mode;
    store.n_values = job->count - job->store.has_rows;
    store.values = values;
    store.rows = job->store.has_rows ? values[store.n_values] : NULL;
    store.if_generations = (uint64_t *)job->store.if_generations;
    store.n_if_generations = store.if_generations ? store.n_values : 0;
    /* Temporary arrays are given up too, unless that would take the caller's with them. */
    bool has_temporaries = false, has_callers = false;
    for (size_t i = 0; i < store.n_values; i++) {
        has_temporaries |= job->operands[i].temporary != 0;
        has_callers |= job->operands[i].value.kind == GPUOPS_ARRAY;
    }
    store.take = job->store.take || (has_temporaries && !has_callers);
    return channel_post(&job->connection->channel, REQUEST(STORE, store, &store), -1,
                        &job->connection->error);
}

/* Sets each operand's room in the ring, and returns their sum. */
static size_t measure_rooms(gpuops_job *job) {
    size_t total = 0, largest_argument = 0, for_new_results = 0;
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->route != ROUTE_DIRECT)
            continue;
        operand->room = round_up(operand->size, CACHE_LINE);
        if (i < job->arg_count) {
            largest_argument = MAX(largest_argument, operand->size);
        } else if (is_new(operand)) {
            uint32_t expected = job->program->rooms[i - job->arg_count];
            operand->room = expected ? expected : room_for(largest_argument);
            if (for_new_results + operand->room > DIRECT_BYTES)
                operand->room = MIN_ROOM_BYTES;
            for_new_results += operand->room;
        }
        total += operand->room;
    }
    return total;
}

/* Puts what fits in the ring. Returns the end of the block, or 0 to leave all in the message. */
static uint64_t stage(gpuops_job *job, size_t size) {
    struct staging *staging = &job->connection->staging;
    struct staging_block block;
    if (!staging_find(staging, size, &block)) {
        if (size <= staging->size && !staging->offered)
            staging->wanted = MAX(staging->wanted, 2 * staging->size);
        return 0;
    }
    uint8_t *next = staging->memory + block.offset;
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (!operand->room)
            continue;
        if (operand->read)
            memcpy(next, operand_data(operand), operand->size);
        operand->staged = next;
        next += operand->room;
    }
    return block.end;
}

static bool post(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    /* A kernel's small arguments go in the message, so that it finds them in device memory. */
    size_t staged_bytes = job->kind == JOB_LAUNCH ? 0 : measure_rooms(job);
    if (staged_bytes && connection->jobs_sent >= BUSY_JOBS)
        staging_grow(connection, staged_bytes);
    if (!connection_wait_for_room(connection))
        return false;
    uint64_t staging_end = staged_bytes ? stage(job, staged_bytes) : 0;

    Gpuops__Value messages[MAX_OPERANDS], *values[MAX_OPERANDS];
    for (size_t i = 0; i < job->count; i++)
        set_value(job, i, values[i] = &messages[i]);
    struct pending *pending = job->kind == JOB_RUN      ? post_run(job, values)
                              : job->kind == JOB_LAUNCH ? post_launch(job, values)
                                                        : post_store(job, values);
    if (!pending)
        return false;
    pending->handler = job_answered;
    pending->owner = job;
    if (staging_end)
        pending->staging_end = connection->staging.head = staging_end;
    job->mark = connection->channel.mark;
    job->state = JOB_SENT;

    /* The daemon keeps the order, so what was only needed as input can go already. */
    for (size_t i = 0; i < job->arg_count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->temporary && !operand->written) {
            connection_release(connection, operand->temporary);
            operand->temporary = 0;
        }
    }
    return true;
}

/* What comes before the request */

static bool wait_for_earlier_writes(gpuops_job *job) {
    struct link *link = job->link.previous;
    while (link != &job->connection->jobs) {
        if (!job_depends_on(job, CONTAINER_OF(link, gpuops_job, link)))
            link = link->previous;
        else if (connection_wait(job->connection))
            link = job->link.previous;
        else
            return false;
    }
    return true;
}

static bool upload_argument(gpuops_job *job, struct operand *operand) {
    const gpuops_view *view = &operand->value.as.memory;
    Gpuops__NewArray new_array = GPUOPS__NEW_ARRAY__INIT;
    new_array.dtype = (Gpuops__Dtype)view->dtype;
    new_array.n_shape = view->rank;
    new_array.shape = (int64_t *)view->shape;
    const Gpuops__Reply *reply =
        connection_exchange(job->connection, REQUEST(NEW_ARRAY, new_array, &new_array), -1, false);
    if (!reply)
        return false;
    operand->temporary = reply->handle;
    return !operand->read || job_upload(job, operand, operand->temporary, 0);
}

static bool send_transfer(gpuops_job *job) {
    gpuops_array *array = job->transfer.array;
    if (!array_check_alive(array))
        return false;
    if (job->kind == JOB_READ) {
        job_start_downloads(job);
        downloads_advance(job->connection);
        return true;
    }
    if (!job_upload(job, job->operands, array->handle, job->transfer.offset))
        return false;
    if (job->state != JOB_ENDED)
        job_end(job, GPUOPS_OK, NULL);
    return true;
}

bool job_send(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    if (!connection_open(connection))
        return false;
    if (++connection->jobs_sent >= BUSY_JOBS)
        lane_offer(connection);
    if ((job->kind == JOB_RUN || job->kind == JOB_LAUNCH) && !program_make_ready(job->program))
        return false;
    for (size_t i = 0; i < job->count; i++)
        if (!array_make_ready(job->operands[i].array))
            return false;
    if (!wait_for_earlier_writes(job))
        return false;
    if (job->kind == JOB_READ || job->kind == JOB_WRITE)
        return send_transfer(job);
    for (size_t i = 0; i < job->arg_count; i++) {
        if (job->operands[i].route == ROUTE_CHUNKS && !upload_argument(job, &job->operands[i]))
            return false;
        if (job->state == JOB_ENDED)
            return true;
    }
    return post(job);
}
