/* Building and posting the request that does a job's work. */
#include "client/lib/post.h"

#include "client/lib/reply.h"
#include "proto/compact.h"

#include <string.h>

enum {
    MAX_OPERANDS = MAX_ARGUMENTS + MAX_RESULTS,
};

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
    value_init(message);
    if (job->send_names && value->name)
        message->name = (char *)value->name;
    if (job->reads_variables)
        message->access = GPUOPS__VALUE__ACCESS__OUT;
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
        while (operand->alias)
            operand -= operand->alias;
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

static struct pending *post_run(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    gpuops_connection *connection = job->connection;
    Gpuops__Run run = GPUOPS__RUN__INIT;
    run.what_case = GPUOPS__RUN__WHAT_PROGRAM;
    run.program = job->program->handle;
    if (job->collection)
        run.collection = (char *)job->collection;
    run.n_args = job->arg_count;
    run.args = values;
    run.n_results = job->count - job->arg_count;
    run.results = values + job->arg_count;
    Gpuops__Request *request = REQUEST(RUN, run, &run);
    request->priority = (Gpuops__Request__Priority)job->options.priority;
    request->deadline_ms = job->options.deadline_ms;
    struct pending *pending = channel_post(&connection->channel, request, -1, error);
    for (size_t i = 0; pending && i < run.n_results; i++) {
        const struct operand *result = &job->operands[job->arg_count + i];
        if (operand_is_new(result) || result->route >= ROUTE_DIRECT)
            pending->new_arrays |= 1U << i;
    }
    return pending;
}

/* The daemon takes a missing length, or one of 0, for 1. */
static size_t count_axes(const uint32_t extent[3]) {
    return extent[2] > 1 ? 3 : extent[1] > 1 ? 2 : 1;
}

static Gpuops__Launch launch_message(struct job_launch *launch, Gpuops__Value **values) {
    Gpuops__Launch message = GPUOPS__LAUNCH__INIT;
    message.program = launch->kernel->handle;
    message.n_args = launch->count;
    message.args = values + launch->first;
    message.n_grid = count_axes(launch->grid);
    message.grid = launch->grid;
    message.n_block = count_axes(launch->block);
    message.block = launch->block;
    message.shared_bytes = launch->shared_bytes;
    return message;
}

static struct pending *post_with_options(gpuops_job *job, Gpuops__Request *request,
                                         struct error *error) {
    request->priority = (Gpuops__Request__Priority)job->options.priority;
    request->deadline_ms = job->options.deadline_ms;
    return channel_post(&job->connection->channel, request, -1, error);
}

static struct pending *post_launch(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    const gpuops_job_options *options = &job->options;
    struct job_launch only = {
        .kernel = job->program, .count = job->count, .shared_bytes = options->shared_bytes};
    memcpy(only.grid, options->grid, sizeof only.grid);
    memcpy(only.block, options->block, sizeof only.block);
    Gpuops__Launch launch = launch_message(&only, values);
    return post_with_options(job, REQUEST(LAUNCH, launch, &launch), error);
}

static struct pending *post_sequence(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    Gpuops__Launch messages[MAX_LAUNCHES], *launches[MAX_LAUNCHES];
    for (size_t i = 0; i < job->launch_count; i++) {
        messages[i] = launch_message(&job->launches[i], values);
        launches[i] = &messages[i];
    }
    if (job->launch_count == 1)
        return post_with_options(job, REQUEST(LAUNCH, launch, messages), error);
    Gpuops__Sequence sequence = GPUOPS__SEQUENCE__INIT;
    sequence.n_launches = job->launch_count;
    sequence.launches = launches;
    return post_with_options(job, REQUEST(SEQUENCE, sequence, &sequence), error);
}

static struct pending *post_store(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    Gpuops__Store store = GPUOPS__STORE__INIT;
    store.mode = (Gpuops__Store__Mode)job->store.mode;
    store.n_values = job->count - job->store.has_rows;
    store.values = values;
    store.rows = job->store.has_rows ? values[store.n_values] : NULL;
    store.if_generations = (uint64_t *)job->store.if_generations;
    store.n_if_generations = store.if_generations ? store.n_values : 0;
    store.kinds = (Gpuops__NameKind *)job->store.kinds;
    store.n_kinds = store.kinds ? store.n_values : 0;
    store.temporary = job->store.temporary;
    /* Temporary arrays are given up too, unless that would take the caller's with them. */
    bool has_temporaries = false, has_callers = false;
    for (size_t i = 0; i < store.n_values; i++) {
        has_temporaries |= job->operands[i].temporary != 0;
        has_callers |= job->operands[i].value.kind == GPUOPS_ARRAY;
    }
    store.take = job->store.take || (has_temporaries && !has_callers);
    return channel_post(&job->connection->channel, REQUEST(STORE, store, &store), -1, error);
}

static struct pending *post_upsert(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    Gpuops__Upsert upsert = GPUOPS__UPSERT__INIT;
    upsert.named = (char *)job->collection;
    upsert.n_values = job->count;
    upsert.values = values;
    upsert.no_sync = job->store.no_sync;
    return channel_post(&job->connection->channel, REQUEST(UPSERT, upsert, &upsert), -1, error);
}

static struct pending *post_collection(gpuops_job *job, Gpuops__Value **values,
                                       struct error *error) {
    protobuf_c_boolean is_text[MAX_COLUMNS];
    for (size_t i = 0; i < job->count; i++)
        is_text[i] = (job->store.text_columns >> i & 1) != 0;
    Gpuops__PutCollection put = GPUOPS__PUT_COLLECTION__INIT;
    put.named = (char *)job->collection;
    put.n_values = put.n_is_text = job->count;
    put.values = values;
    put.is_text = is_text;
    put.temporary = job->store.temporary;
    put.no_sync = job->store.no_sync;
    return channel_post(&job->connection->channel, REQUEST(PUT_COLLECTION, put_collection, &put),
                        -1, error);
}

static struct pending *post_request(gpuops_job *job, Gpuops__Value **values, struct error *error) {
    if (job->kind == JOB_RUN)
        return post_run(job, values, error);
    if (job->kind == JOB_LAUNCH)
        return job->launch_count ? post_sequence(job, values, error)
                                 : post_launch(job, values, error);
    if (job->kind == JOB_STORE && job->store.puts_collection)
        return post_collection(job, values, error);
    if (job->kind == JOB_STORE)
        return job->collection ? post_upsert(job, values, error) : post_store(job, values, error);
    struct pending *pending =
        channel_post(&job->connection->channel, job->request.message,
                     job->request.has_sockets ? job->request.sockets[1] : -1, error);
    if (pending) {
        pending->keep_reply = true;
        pending->new_arrays = UINT32_MAX; /* only a Run's reply can have the caller's own */
    }
    return pending;
}

static struct pending *post_values(gpuops_job *job, struct error *error) {
    Gpuops__Value few_messages[MAX_OPERANDS], *few_values[MAX_OPERANDS];
    Gpuops__Value *messages = few_messages, **values = few_values;
    if (job->count > MAX_OPERANDS) { /* a long sequence */
        if (!(messages = malloc(job->count * (sizeof *messages + sizeof(void *))))) {
            (void)fail_no_memory(error);
            return NULL;
        }
        values = (Gpuops__Value **)(messages + job->count);
    }
    for (size_t i = 0; i < job->count; i++)
        set_value(job, i, values[i] = &messages[i]);
    struct pending *pending = post_request(job, values, error);
    if (messages != few_messages)
        free(messages);
    return pending;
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
        } else if (operand_is_new(operand)) {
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

void job_post(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    /* A kernel's small arguments go in the message, so that it finds them in device memory. */
    size_t staged_bytes = job->kind == JOB_LAUNCH ? 0 : measure_rooms(job);
    if (staged_bytes && connection->jobs_sent >= BUSY_JOBS)
        connection_grow_staging(connection, staged_bytes);
    if (!connection_can_post(connection))
        return;
    uint64_t staging_end = staged_bytes ? stage(job, staged_bytes) : 0;

    struct error error;
    struct pending *pending = post_values(job, &error);
    if (!pending) {
        job_end(job, error.status, error.message);
        return;
    }
    pending->handler = job_answered;
    pending->owner = job;
    if (staging_end)
        pending->staging_end = connection->staging.head = staging_end;
    job->mark = connection->channel.mark;
    job_set_state(job, JOB_SENT);

    /* The daemon keeps the order, so what was only needed as input can go already. */
    for (size_t i = 0; i < job->arg_count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->temporary && !operand->written) {
            connection_release(connection, operand->temporary);
            operand->temporary = 0;
        }
    }
}
