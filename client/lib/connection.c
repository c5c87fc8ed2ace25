/* A connection's messages to its caller, and its dealings with the daemon outside any job. */
#include "client/lib/connection.h"
#include "proto/compact.h"

#include <string.h>
#include <sys/mman.h>

bool options_read(gpuops_connection *connection, const void *options, void *copy, size_t size) {
    memset(copy, 0, size);
    if (!options)
        return true;
    size_t given = *(const size_t *)options;
    if (given < sizeof given)
        return fail(&connection->error, GPUOPS_INVALID,
                    "a struct's `size` is not set: set it to the struct's sizeof");
    for (size_t i = size; i < given; i++)
        if (((const char *)options)[i])
            return fail(&connection->error, GPUOPS_UNSUPPORTED,
                        "an option is set that libgpuops " GPUOPS_RELEASE " does not have");
    memcpy(copy, options, MIN(given, size));
    return true;
}

bool connection_fail(gpuops_connection *connection, gpuops_status status, const char *message) {
    error_format(&connection->error, status, "%s", message);
    free(connection->long_message);
    connection->long_message = NULL;
    if (strlen(message) >= sizeof connection->error.message &&
        (connection->long_message = strdup(message)))
        connection->error.message[0] = '\0';
    return false;
}

const char *gpuops_error_message(const gpuops_connection *connection) {
    if (!connection)
        return "out of host memory";
    if (!connection->error.message[0] && connection->long_message)
        return connection->long_message;
    return connection->error.message;
}

void connection_set_output(gpuops_connection *connection, const char *text) {
    free(connection->output);
    connection->output = text && text[0] ? strdup(text) : NULL;
}

const char *gpuops_output(const gpuops_connection *connection) {
    return connection->output ? connection->output : "";
}

Gpuops__Request *request_copy(const Gpuops__Request *request) {
    uint8_t *packed = malloc(gpuops__request__get_packed_size(request));
    if (!packed)
        return NULL;
    Gpuops__Request *copy =
        gpuops__request__unpack(NULL, gpuops__request__pack(request, packed), packed);
    free(packed);
    return copy;
}

/* Opening and closing */

static void hello_answered(gpuops_connection *connection, const struct pending *pending,
                           Gpuops__Reply *reply) {
    (void)pending;
    if (reply->status != GPUOPS__STATUS__OK) {
        error_format(&connection->channel.ending, (gpuops_status)reply->status, "%s",
                     reply->message);
        return;
    }
    connection->greeted = true;
    connection->away = false;
}

enum connect_result connection_open(gpuops_connection *connection, struct error *error) {
    if (!connection->address.path) {
        error_format(error, GPUOPS_INVALID, "gpuops_connect failed: connect anew");
        return CONNECT_FAILED;
    }
    enum connect_result result = channel_open(&connection->channel, &connection->address, error);
    if (result != CONNECT_DONE)
        return result;
    Gpuops__Hello hello = GPUOPS__HELLO__INIT;
    hello.protocol = PROTOCOL_VERSION;
    hello.label = connection->label;
    struct pending *pending =
        channel_post(&connection->channel, REQUEST(HELLO, hello, &hello), -1, error);
    if (!pending) {
        channel_close(&connection->channel);
        return CONNECT_FAILED;
    }
    pending->handler = hello_answered;
    return CONNECT_DONE;
}

void connection_close_channel(gpuops_connection *connection) {
    watch_forget_socket(&connection->watch, &connection->channel);
    channel_close(&connection->channel);
    staging_free(&connection->staging);
    if (connection->offered_lane)
        munmap(connection->offered_lane, LANE_MAPPED_BYTES);
    connection->offered_lane = NULL;
    connection->lane_tried = connection->greeted = false;
    connection->jobs_sent = 0;
    connection->epoch++;
}

/* Offering shared memory */

static void *offer(gpuops_connection *connection, const Gpuops__Request *request, size_t size,
                   reply_handler *handler) {
    struct error ignored;
    int memfd;
    void *memory = shared_memory_new(size, &memfd, &ignored);
    if (!memory)
        return NULL;
    madvise(memory, size, MADV_DONTFORK);
    struct pending *pending = channel_post(&connection->channel, request, memfd, &ignored);
    close(memfd);
    if (!pending) {
        munmap(memory, size);
        return NULL;
    }
    pending->handler = handler;
    return memory;
}

static void lane_answered(gpuops_connection *connection, const struct pending *pending,
                          Gpuops__Reply *reply) {
    (void)pending;
    if (reply->status == GPUOPS__STATUS__OK)
        connection->channel.lane = connection->offered_lane;
    else
        munmap(connection->offered_lane, LANE_MAPPED_BYTES);
    connection->offered_lane = NULL;
}

void connection_offer_lane(gpuops_connection *connection) {
    if (connection->lane_tried || !connection_can_post(connection))
        return;
    Gpuops__OpenLane open_lane = GPUOPS__OPEN_LANE__INIT;
    open_lane.layout = LANE_LAYOUT;
    connection->lane_tried = true;
    connection->offered_lane = offer(connection, REQUEST(OPEN_LANE, open_lane, &open_lane),
                                     LANE_MAPPED_BYTES, lane_answered);
}

static void staging_answered(gpuops_connection *connection, const struct pending *pending,
                             Gpuops__Reply *reply) {
    (void)pending;
    struct staging *staging = &connection->staging;
    if (reply->status == GPUOPS__STATUS__OK) {
        if (staging->memory) {
            connection_release(connection, staging->region);
            munmap(staging->memory, staging->size);
        }
        staging->memory = staging->offered;
        staging->size = staging->offered_size;
        staging->region = reply->handle;
    } else {
        munmap(staging->offered, staging->offered_size);
        staging->refused = true;
    }
    staging->offered = NULL;
}

void connection_grow_staging(gpuops_connection *connection, size_t size) {
    struct staging *staging = &connection->staging;
    staging->wanted = MIN(MAX(staging->wanted, size), (size_t)MAX_STAGING_BYTES);
    if (staging->wanted <= staging->size || staging->refused || staging->offered || staging->head ||
        !connection_can_post(connection))
        return;
    /* A region is whole pages, and some machines' are larger. */
    for (size = MAX((size_t)MIN_STAGING_BYTES, (size_t)getpagesize()); size < staging->wanted;)
        size *= 2;
    Gpuops__AddRegion add_region = GPUOPS__ADD_REGION__INIT;
    staging->offered_size = size;
    staging->offered =
        offer(connection, REQUEST(ADD_REGION, add_region, &add_region), size, staging_answered);
    staging->refused = !staging->offered;
}

/* Giving up handles */

void connection_release(gpuops_connection *connection, uint64_t handle) {
    if (connection->unwanted_count == connection->unwanted_capacity) {
        size_t capacity = 2 * connection->unwanted_capacity + 16;
        uint64_t *unwanted = reallocarray(connection->unwanted, capacity, sizeof *unwanted);
        if (!unwanted)
            return; /* it goes with the connection */
        connection->unwanted = unwanted;
        connection->unwanted_capacity = capacity;
    }
    connection->unwanted[connection->unwanted_count++] = handle;
}

void connection_post_releases(gpuops_connection *connection) {
    if (!connection->unwanted_count || !channel_has_room(&connection->channel))
        return;
    Gpuops__Release release = GPUOPS__RELEASE__INIT;
    release.n_handles = connection->unwanted_count;
    release.handles = connection->unwanted;
    struct error ignored;
    if (channel_post(&connection->channel, REQUEST(RELEASE, release, &release), -1, &ignored))
        connection->unwanted_count = 0;
}

void connection_abandon(gpuops_connection *connection, const void *owner) {
    for (size_t i = 0; i < connection->channel.count; i++) {
        struct pending *pending = channel_pending(&connection->channel, i);
        if (pending->owner == owner)
            pending->handler = pending->owner = NULL;
    }
}

/* Replies */

enum {
    REPLY_STACK_BYTES = 1024
};

static void discard(gpuops_connection *connection, const struct pending *pending,
                    const Gpuops__Reply *reply) {
    if (reply->handle)
        connection_release(connection, reply->handle);
    for (size_t i = 0; i < reply->n_values; i++) {
        const Gpuops__Value *value = reply->values[i];
        if (value->place_case == GPUOPS__VALUE__PLACE_SNAPSHOT)
            connection_release(connection, value->snapshot);
        else if (value->place_case == GPUOPS__VALUE__PLACE_ARRAY && i < MAX_COLUMNS &&
                 pending->new_arrays >> i & 1)
            connection_release(connection, value->array);
    }
}

enum frame_result connection_receive(gpuops_connection *connection) {
    struct channel *channel = &connection->channel;
    struct answer answer;
    enum frame_result result = channel_receive(channel, &answer);
    if (result != FRAME_READY)
        return result;
    const struct pending *pending = &answer.pending;
    bool kept = pending->handler && pending->keep_reply;
    char first[REPLY_STACK_BYTES];
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, first, sizeof first, SIZE_MAX);
    Gpuops__Reply *reply =
        !kept && is_compact(answer.message, answer.size)
            ? compact_unpack_reply(&arena, answer.message, answer.size)
            : gpuops__reply__unpack(kept ? NULL : &arena.allocator, answer.size, answer.message);
    if (!reply) {
        error_format(&channel->ending, GPUOPS_PROTOCOL,
                     "a reply is malformed, or there is no memory to read it");
        return FRAME_BROKEN;
    }
    if (pending->handler)
        pending->handler(connection, pending, reply);
    else
        discard(connection, pending, reply);
    if (pending->staging_end)
        staging_release(&connection->staging, pending->staging_end);
    connection->last_heard = connection->now;
    return connection->greeted ? FRAME_READY : FRAME_CLOSED;
}
