/* A connection's state, and the requests and replies that belong to no one job. Nothing here
 * blocks. */
#pragma once

#include "client/lib/channel.h"
#include "client/lib/staging.h"
#include "client/lib/watch.h"
#include "proto/list.h"

#define REQUEST(KIND, member, message)                                         \
    (&(Gpuops__Request){PROTOBUF_C_MESSAGE_INIT(&gpuops__request__descriptor), \
                        .kind_case = GPUOPS__REQUEST__KIND_##KIND, .member = (message)})

enum {
    /* How often work starts over before it gives up. */
    MAX_ATTEMPTS = 8,
    /* A connection gets its lane and its staging ring at this job. */
    BUSY_JOBS = 6,
};

struct gpuops_connection {
    struct link link;
    /* Goes up at each hang-up. A handle is good only in the epoch that it came from. */
    uint64_t epoch;
    bool forked;
    bool spin;
    bool lane_tried;
    bool greeted; /* the daemon has accepted the Hello */
    bool away;    /* the daemon went away or was absent, and none has answered since */
    int losses;   /* how often it went away since a job last ended */
    uint64_t jobs_sent;
    uint64_t now, deadline, next_question, last_heard;
    uint64_t retry_until; /* how long an absent daemon is waited for */
    uint64_t retry_at, retry_pause, connected_at;
    gpuops_connect_options options;
    gpuops_job **deferred; /* where the next call leaves its job, instead of waiting for it */

    struct link arrays, shared_arrays;
    struct link programs, recent_programs;
    struct changed_variables *changed_variables;
    size_t recent_program_count;
    struct link jobs; /* in order of submission, so that the unsent ones come last */
    struct link ended_jobs, ended_freed_jobs;
    gpuops_job *first_unsent;
    size_t downloading_jobs;
    uint64_t *unwanted;
    size_t unwanted_count, unwanted_capacity;

    struct watch watch;
    struct lane *offered_lane;
    struct staging staging;
    struct channel channel;

    Gpuops__Reply *reply;   /* the last that a blocking call's outputs point into */
    gpuops_column *columns; /* room for what gpuops_collection_open describes */
    char *output;
    char *long_message; /* stands in for an empty error.message */
    struct error error;
    struct address address;
    char label[MAX_LABEL_LENGTH + 1];
};

/* Copies a struct that starts with its size, and that may be an older or a newer release's. */
bool options_read(gpuops_connection *connection, const void *options, void *copy, size_t size);
/* Like fail, for a message of any length. */
bool connection_fail(gpuops_connection *connection, gpuops_status status, const char *message);
void connection_set_output(gpuops_connection *connection, const char *text);
/* A copy that owns all that it points to, or null. */
Gpuops__Request *request_copy(const Gpuops__Request *request);

/* Connects and sends the Hello. */
enum connect_result connection_open(gpuops_connection *connection, struct error *error);
/* Closes the socket and starts a new epoch. The channel still tells how it ended. */
void connection_close_channel(gpuops_connection *connection);
/* Hands one reply to its handler. Anything but FRAME_READY and FRAME_NONE means the end. */
enum frame_result connection_receive(gpuops_connection *connection);

/* Also asks that the socket has taken what is queued, which bounds the outbox. */
static inline bool connection_can_post(const gpuops_connection *connection) {
    return channel_has_room(&connection->channel) && channel_is_flushed(&connection->channel);
}

/* These offer shared memory to the daemon, if the time is right. A refusal only costs speed. */
void connection_offer_lane(gpuops_connection *connection);
void connection_grow_staging(gpuops_connection *connection, size_t size);

/* Nobody wants the replies to this owner's requests any more. */
void connection_abandon(gpuops_connection *connection, const void *owner);
/* Queues a handle for the next Release. */
void connection_release(gpuops_connection *connection, uint64_t handle);
/* Sends the queued handles, if there is room. */
void connection_post_releases(gpuops_connection *connection);
