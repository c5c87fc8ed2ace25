/* Memos of a connection's recent Runs. */
#include "server/requests/memo.h"

#include "server/base/counters.h"
#include "server/memory/pool.h"

#include <string.h>

struct memo *memo_find(struct client *client, const uint8_t *message, size_t size) {
    for (size_t i = 0; i < MEMO_COUNT && client->memos[i]; i++) {
        struct memo *memo = client->memos[i];
        if (memo->request_size == size && !memcmp(memo->request, message, size))
            return memo;
    }
    return NULL;
}

static void free_memo(struct memo *memo) {
    if (memo)
        cached_drop(memo->planned);
    free(memo);
}

void memo_add(struct request *request, struct cached_plan *planned, const uint64_t *buffers,
              size_t buffer_count) {
    struct client *client = request->client;
    if (!request->bytes || memo_find(client, request->bytes, request->size))
        return;
    size_t buffer_bytes = buffer_count * sizeof *buffers;
    size_t reply_size = gpuops__reply__get_packed_size(&request->reply);
    struct memo *memo = malloc(sizeof *memo + buffer_bytes + request->size + reply_size);
    if (!memo)
        return;
    uint8_t *bytes = (uint8_t *)memo->buffers + buffer_bytes;
    *memo = (struct memo){.planned = cached_hold(planned),
                          .executable = planned->executable,
                          .temporary_bytes = planned->plan->temporary_bytes,
                          .request = bytes,
                          .reply = bytes + request->size,
                          .request_size = (uint32_t)request->size,
                          .reply_size = (uint32_t)reply_size,
                          .deadline_ms = request->message->deadline_ms,
                          .buffer_count = (uint32_t)buffer_count,
                          .batch = request->job.batch};
    memcpy(memo->buffers, buffers, buffer_bytes);
    memcpy(bytes, request->bytes, request->size);
    gpuops__reply__pack(&request->reply, bytes + request->size);

    free_memo(client->memos[MEMO_COUNT - 1]);
    memmove(client->memos + 1, client->memos, (MEMO_COUNT - 1) * sizeof client->memos[0]);
    client->memos[0] = memo;
}

void memos_forget(struct client *client) {
    for (size_t i = 0; i < MEMO_COUNT; i++) {
        free_memo(client->memos[i]);
        client->memos[i] = NULL;
    }
}

bool request_temporaries(struct request *request, uint64_t bytes, uint64_t *address) {
    buffer_drop(request->temporary);
    request->temporary = NULL;
    if (bytes && !pool_alloc(request->client->account, PURPOSE_SCRATCH, bytes, &request->temporary,
                             &request->job.error))
        return false;
    *address = bytes ? request->temporary->address : 0;
    return true;
}

enum job_state memo_run(struct job *job) {
    struct request *request = request_of(job);
    struct memo *memo = request->memo;
    counters.plan_cache_hits++;
    if (memo->temporary_bytes && !request_temporaries(request, memo->temporary_bytes,
                                                      &memo->buffers[memo->buffer_count - 1]))
        return JOB_DONE;
    return job_run(job, memo->executable, memo->buffers, job_succeed);
}
