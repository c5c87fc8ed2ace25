/* Takes a message to its handler, and the outcome back as a reply. */
#include "proto/compact.h"
#include "server/base/closer.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/requests/request.h"

#include <stdio.h>
#include <string.h>

enum {
    MAX_SPARE_REQUESTS = 64,
    /* What unpacking may take besides the message's own bytes, and what a handler may add. */
    UNPACK_BYTES = 1 << 20,
    HANDLER_BYTES = 4 * MAX_FRAME_BYTES,
};

static enum job_state handle_cancel(struct job *job);

static job_stage *const handlers[] = {
    [GPUOPS__REQUEST__KIND_RUN] = handle_run,
    [GPUOPS__REQUEST__KIND_LAUNCH] = handle_launch,
    [GPUOPS__REQUEST__KIND_SEQUENCE] = handle_launch,
    [GPUOPS__REQUEST__KIND_COPY] = handle_copy,
    [GPUOPS__REQUEST__KIND_HELLO] = handle_hello,
    [GPUOPS__REQUEST__KIND_PREPARE] = handle_prepare,
    [GPUOPS__REQUEST__KIND_NEW_ARRAY] = handle_new_array,
    [GPUOPS__REQUEST__KIND_DESCRIBE] = handle_describe,
    [GPUOPS__REQUEST__KIND_ADD_REGION] = handle_add_region,
    [GPUOPS__REQUEST__KIND_RELEASE] = handle_release_request,
    [GPUOPS__REQUEST__KIND_OPEN_LANE] = handle_open_lane,
    [GPUOPS__REQUEST__KIND_CANCEL] = handle_cancel,
    [GPUOPS__REQUEST__KIND_QUERY] = handle_query,
    [GPUOPS__REQUEST__KIND_STORE] = handle_store,
    [GPUOPS__REQUEST__KIND_SHARE] = handle_share,
    [GPUOPS__REQUEST__KIND_REMOVE] = handle_remove,
    [GPUOPS__REQUEST__KIND_LOAD_KERNEL] = handle_load_kernel,
    [GPUOPS__REQUEST__KIND_COMPILE] = handle_compile,
    [GPUOPS__REQUEST__KIND_SNAPSHOT] = handle_snapshot,
    [GPUOPS__REQUEST__KIND_OPEN_COLLECTION] = handle_open_collection,
    [GPUOPS__REQUEST__KIND_PUT_COLLECTION] = handle_put_collection,
    [GPUOPS__REQUEST__KIND_UPSERT] = handle_upsert,
    [GPUOPS__REQUEST__KIND_DELETE_RECORDS] = handle_delete_records,
    [GPUOPS__REQUEST__KIND_GET_RECORDS] = handle_get_records,
    [GPUOPS__REQUEST__KIND_SYNC] = handle_sync,
    [GPUOPS__REQUEST__KIND_BORROW] = handle_borrow,
    [GPUOPS__REQUEST__KIND_OPEN_SHARED] = handle_open_shared,
};

static enum job_state handle_cancel(struct job *job) {
    const struct request *request = request_of(job);
    LIST_FOR_EACH (struct job, other, &request->client->queue.jobs, in_queue)
        if (request_of(other)->id == request->message->cancel->request)
            job_stop(other, GPUOPS_CANCELLED);
    return JOB_DONE;
}

enum job_state request_dispatch(struct job *job) {
    const struct request *request = request_of(job);
    if (!request->message && request->arena.heap_ran_out)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    if (!request->message)
        return job_fail(job, GPUOPS_PROTOCOL,
                        "the frame is no gpuops.Request, or it has too many parts to unpack");
    size_t kind = request->message->kind_case;
    if (kind >= COUNT_OF(handlers) || !handlers[kind])
        return job_fail(job, GPUOPS_UNSUPPORTED, "gpuopsd %s knows no such request",
                        GPUOPS_RELEASE);
    if (!request->client->greeted && kind != GPUOPS__REQUEST__KIND_HELLO)
        return job_fail(job, GPUOPS_PROTOCOL, "a connection's first request must be a Hello");
    if ((unsigned)request->message->priority > GPUOPS__REQUEST__PRIORITY__BATCH)
        return job_fail(job, GPUOPS_INVALID, "unknown priority %d", request->message->priority);
    const struct parked *parked = &request->client->server->parked;
    if (parked->is_parked && request_needs_device(request->message)) {
        job->error = parked->wake_failure;
        return JOB_DONE;
    }
    return handlers[kind](job);
}

static void send_bytes(struct request *request, const uint8_t *bytes, size_t size) {
    struct transport *transport = request->client->transport;
    transport->send(transport, request->id, request->route, bytes, size);
}

static OUT_OF_LINE bool send_reply(struct request *request, const Gpuops__Reply *reply) {
    uint8_t small[1024];
    size_t size = gpuops__reply__get_packed_size(reply);
    if (size > MAX_FRAME_BYTES)
        return fail(&request->job.error, GPUOPS_LIMIT, "a reply of %s is over the limit of %s",
                    size_text(size).text, size_text(MAX_FRAME_BYTES).text);
    CLEANUP(free_pointer) uint8_t *large = size > sizeof small ? malloc(size) : NULL;
    if (size > sizeof small && !large)
        return fail_no_memory(&request->job.error);
    uint8_t *bytes = large ? large : small;
    send_bytes(request, bytes, gpuops__reply__pack(reply, bytes));
    return true;
}

static OUT_OF_LINE void send_failure(struct request *request) {
    struct error *error = &request->job.error;
    const struct identity *who = &request->client->who;
    text_make_plain(error->message, "\n\t");
    counters.request_errors++;
    log_client(LOG_DEBUG, who->uid, who->pid, "%s", error->message);
    Gpuops__Reply reply = GPUOPS__REPLY__INIT;
    /* What was committed may yet take effect, in the next daemon. */
    reply.status =
        (Gpuops__Status)(request->job.committed ? GPUOPS_OUTCOME_UNKNOWN : error->status);
    /* What a compiler or a kernel printed says why, so it goes with the cause. */
    const char *text = request->reply.text;
    CLEANUP(free_pointer) char *explained = NULL;
    if (*text && asprintf(&explained, "%s\n%s", error->message, text) < 0)
        explained = NULL;
    reply.message = explained;
    if (!explained || !send_reply(request, &reply)) {
        reply.message = error->message;
        send_reply(request, &reply);
    }
}

static INLINE void answer(struct request *request) {
    struct client *client = request->client;
    uint8_t *slot = NULL;
    size_t size = 0;
    if (request->is_compact && !request->job.error.status &&
        request->message->kind_case == GPUOPS__REQUEST__KIND_RUN) {
        slot = client->transport->reply_slots[request->id % LANE_SLOTS].message;
        size = compact_pack_reply(&request->reply, slot);
    }
    if (size)
        send_bytes(request, slot, size);
    else if (request->job.error.status || !send_reply(request, &request->reply))
        send_failure(request);

    uint64_t took_ns = client->server->engine.now_ns - request->arrived_ns;
    client->requests++;
    client->request_ns += took_ns;
    counters.requests++;
    histogram_add(&counters.request_seconds, took_ns);
}

static void finish(struct job *job) {
    struct request *request = request_of(job);
    struct client *client = request->client;
    struct server *server = client->server;
    client->queued_bytes -= request->queued_bytes;
    if (request_needs_device(request->message))
        server->parked.needed_ns = server->engine.now_ns;
    if (client->transport)
        answer(request);

    request_clean_up(request);
    arena_free(&request->arena);
    if (request->descriptor >= 0)
        close_later(&request->descriptor);
    if (request->descriptor_is_charged)
        account_refund(client->account, RESOURCE_DESCRIPTORS, 1);
    if (server->spare_request_count < MAX_SPARE_REQUESTS) {
        /* At the front, where the next one is taken while it is still in the cache. */
        list_append(server->spare_requests.next, &job->link);
        server->spare_request_count++;
    } else {
        free(request);
    }
    client_settle(client);
}

static struct request *new_request(struct server *server) {
    if (!server->spare_request_count)
        return malloc(sizeof(struct request));
    struct job *spare = LIST_FIRST(&server->spare_requests, struct job, link);
    list_remove(&spare->link);
    server->spare_request_count--;
    return request_of(spare);
}

void requests_free_spares(struct server *server) {
    LIST_FOR_EACH (struct job, spare, &server->spare_requests, link)
        free(request_of(spare));
}

static void unpack(struct request *request, const uint8_t *message, size_t size) {
    reply_init(&request->reply);
    request->state = NULL;
    request->cleanups = NULL;
    request->job.transaction = NULL;
    request->descriptor_is_charged = false;
    request->lacks_staging = false;
    request->inline_bytes = 0;
    request->blocked_on = NULL;
    struct arena *arena = &request->arena;
    arena_init(arena, request->first_bytes, sizeof request->first_bytes, size + UNPACK_BYTES);
    request->is_compact = request->route == ROUTE_LANE && is_compact(message, size);
    request->message = request->is_compact
                           ? compact_unpack_request(arena, message, size)
                           : gpuops__request__unpack(&arena->allocator, size, message);
    /* Empty values unpack to fifty times their size. */
    request->queued_bytes = MAX(size, size + UNPACK_BYTES - arena->allowance);
    arena->allowance = HANDLER_BYTES;
    request->arena_at_start = *arena;
}

static enum job_state refuse_descriptor(struct job *job) {
    return job_fail(job, GPUOPS_LIMIT,
                    "out of descriptors (ulimit -n): the daemon could not keep this request's");
}

/* A descriptor that waits behind other requests may stay open for long. */
static INLINE job_stage *charge_descriptor(struct request *request) {
    struct client *client = request->client;
    struct error unused;
    if (request->descriptor < 0 || !client->queue.count)
        return request_dispatch;
    request->descriptor_is_charged =
        account_charge(client->account, RESOURCE_DESCRIPTORS, 1, &unused);
    if (request->descriptor_is_charged)
        return request_dispatch;
    close_later(&request->descriptor);
    return refuse_descriptor;
}

bool client_request(struct client *client, uint32_t id, int route, const uint8_t *message,
                    size_t size, int descriptor) {
    struct request *request = new_request(client->server);
    if (!request) {
        close_later(&descriptor);
        return false;
    }
    request->client = client;
    request->id = id;
    request->route = route;
    request->descriptor = descriptor;
    request->arrived_ns = client->server->engine.now_ns;

    unpack(request, message, size);
    const Gpuops__Request *unpacked = request->message;
    request->job.has_low_priority =
        unpacked && unpacked->priority == GPUOPS__REQUEST__PRIORITY__BATCH;
    request->job.may_start_early = unpacked && run_may_start_early(unpacked);
    uint32_t deadline_ms = unpacked ? unpacked->deadline_ms : 0;
    client->queued_bytes += request->queued_bytes;
    if (unpacked && unpacked->kind_case == GPUOPS__REQUEST__KIND_CANCEL) {
        request->job.error.status = GPUOPS_OK;
        request->job.committed = false;
        request_dispatch(&request->job);
        finish(&request->job);
        return true;
    }
    struct parked *parked = &client->server->parked;
    if (parked->is_parked && request_needs_device(unpacked) && parked_ask_to_wake(parked))
        job_queue_hold(&client->queue, true);
    uint64_t deadline_ns = deadline_ms ? request->arrived_ns + deadline_ms * MILLISECOND : 0;
    job_submit(&client->queue, &request->job, deadline_ns, charge_descriptor(request), finish);
    return true;
}
