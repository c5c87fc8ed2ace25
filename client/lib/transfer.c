/* Moving large memory in chunks. Several are in flight, so that this side's copy, which is the
 * slowest part, never waits for the daemon's. */
#include "client/lib/transfer.h"

#include "client/lib/nontemporal.h"

#include <string.h>

enum {
    CHUNK_BYTES = MAX_STAGING_BYTES / 4,
    /* Below this, the socket is quicker than setting up the ring. */
    WORTH_A_RING_BYTES = 2 * DIRECT_BYTES,
    /* Bounds the replies that pile up in the daemon when there is no ring. */
    MAX_CHUNKS = 8,
    /* Less than this may well be in a cache, or be wanted there. */
    WORTH_NONTEMPORAL_BYTES = 8 << 20,
};

static void copy_chunk(void *to, const void *from, size_t size, uint64_t total) {
    if (total >= WORTH_NONTEMPORAL_BYTES)
        copy_nontemporal(to, from, size);
    else
        memcpy(to, from, size);
}

static Gpuops__Value place(Gpuops__Value__PlaceCase kind, uint64_t handle, uint64_t offset) {
    Gpuops__Value value = GPUOPS__VALUE__INIT;
    value.place_case = kind;
    value.array = handle;
    value.offset = offset;
    return value;
}

/* Whether a chunk can go now. block->end is 0 if it is to go by the socket. */
static bool find_way(gpuops_job *job, uint64_t total, size_t size, struct staging_block *block) {
    gpuops_connection *connection = job->connection;
    struct staging *staging = &connection->staging;
    if (total >= WORTH_A_RING_BYTES || connection->jobs_sent >= BUSY_JOBS)
        connection_grow_staging(connection, total);
    if (staging->offered || job->awaited == MAX_CHUNKS || !channel_has_room(&connection->channel))
        return false;
    if (size <= staging->size)
        return staging_find(staging, round_up(size, CACHE_LINE), block);
    block->end = 0;
    return true;
}

static void chunk_answered(gpuops_connection *connection, const struct pending *pending,
                           Gpuops__Reply *reply) {
    (void)connection;
    gpuops_job *job = pending->owner;
    const struct operand *operand = pending->subject; /* null for an upload */
    job->awaited--;
    if (reply->status != GPUOPS__STATUS__OK) {
        job_end(job, (gpuops_status)reply->status, reply->message);
        return;
    }
    if (!operand || operand->discarded)
        return;
    uint8_t *to = (uint8_t *)operand_data(operand) + pending->chunk.offset;
    if (pending->chunk.from)
        copy_chunk(to, pending->chunk.from, pending->chunk.size, operand->size);
    else if (reply->n_values == 1 && reply->values[0]->place_case == GPUOPS__VALUE__PLACE_DATA &&
             reply->values[0]->data.len == pending->chunk.size)
        memcpy(to, reply->values[0]->data.data, pending->chunk.size);
    else
        job_end(job, GPUOPS_PROTOCOL, "gpuopsd did not send the bytes that were asked for");
}

static struct pending *post_copy(gpuops_job *job, Gpuops__Value *source, Gpuops__Value *target,
                                 size_t size, const struct staging_block *block) {
    gpuops_connection *connection = job->connection;
    Gpuops__Copy copy = GPUOPS__COPY__INIT;
    copy.source = source;
    copy.target = target;
    copy.size = size;
    Gpuops__Request *request = REQUEST(COPY, copy, &copy);
    request->priority = (Gpuops__Request__Priority)job->options.priority;
    struct error error;
    struct pending *pending = channel_post(&connection->channel, request, -1, &error);
    if (!pending) {
        job_end(job, error.status, error.message);
        return NULL;
    }
    pending->handler = chunk_answered;
    pending->owner = job;
    job->awaited++;
    if (block->end)
        pending->staging_end = connection->staging.head = block->end;
    return pending;
}

bool job_upload(gpuops_job *job, struct operand *operand, uint64_t array, uint64_t offset) {
    gpuops_connection *connection = job->connection;
    const struct staging *staging = &connection->staging;
    while (operand->uploaded < operand->size) {
        uint64_t done = operand->uploaded;
        size_t size = MIN(operand->size - done, (uint64_t)CHUNK_BYTES);
        struct staging_block block;
        if (!channel_is_flushed(&connection->channel) ||
            !find_way(job, operand->size, size, &block))
            return false;
        uint8_t *data = (uint8_t *)operand_data(operand) + done;
        Gpuops__Value source = place(GPUOPS__VALUE__PLACE_DATA, 0, 0);
        Gpuops__Value target = place(GPUOPS__VALUE__PLACE_ARRAY, array, offset + done);
        if (block.end) {
            source = place(GPUOPS__VALUE__PLACE_REGION, staging->region, block.offset);
            copy_chunk(staging->memory + block.offset, data, size, operand->size);
        } else {
            source.data = (ProtobufCBinaryData){size, data};
        }
        if (!post_copy(job, &source, &target, size, &block))
            return false;
        operand->uploaded += size;
    }
    return true;
}

static Gpuops__Value download_source(const gpuops_job *job, const struct operand *operand) {
    if (job->kind != JOB_READ)
        return place(GPUOPS__VALUE__PLACE_ARRAY, operand->temporary, operand->requested);
    gpuops_array *array = job->array;
    Gpuops__Value source =
        place(GPUOPS__VALUE__PLACE_ARRAY, array->handle, job->transfer.offset + operand->requested);
    if (array->is_snapshot)
        source.place_case = GPUOPS__VALUE__PLACE_SNAPSHOT;
    if (array->place == PLACE_NAMED) {
        source.place_case = GPUOPS__VALUE__PLACE_NAMED;
        source.named = array->tail;
        source.revision = job->transfer.revision;
    }
    return source;
}

bool job_download(gpuops_job *job, struct operand *operand) {
    const struct staging *staging = &job->connection->staging;
    while (operand->requested < operand->size) {
        size_t size = MIN(operand->size - operand->requested, (uint64_t)CHUNK_BYTES);
        struct staging_block block = {0};
        if (!find_way(job, operand->size, size, &block))
            return false;
        Gpuops__Value source = download_source(job, operand);
        Gpuops__Value target = place(GPUOPS__VALUE__PLACE_REGION, staging->region, block.offset);
        struct pending *pending = post_copy(job, &source, block.end ? &target : NULL, size, &block);
        if (!pending)
            return false;
        pending->subject = operand;
        pending->chunk.offset = operand->requested;
        pending->chunk.from = block.end ? staging->memory + block.offset : NULL;
        pending->chunk.size = size;
        operand->requested += size;
    }
    return true;
}

static void advance(gpuops_job *job) {
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->temporary && !operand->discarded && !job_download(job, operand))
            return;
    }
    if (!job->awaited)
        job_end(job, GPUOPS_OK, NULL);
}

void downloads_advance(gpuops_connection *connection) {
    LIST_FOR_EACH (gpuops_job, job, &connection->jobs, link)
        if (job->state == JOB_DOWNLOADING)
            advance(job);
}
