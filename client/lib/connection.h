/* A connection: its state, the frame around each public call, and waiting for replies. */
#pragma once

#include "client/lib/channel.h"
#include "client/lib/memo.h"
#include "client/lib/staging.h"
#include "proto/list.h"

/* Never reaches the caller: the daemon went away, and what was under way may start over. */
#define START_OVER ((gpuops_status)31)

#define REQUEST(KIND, member, message)                                         \
    (&(Gpuops__Request){PROTOBUF_C_MESSAGE_INIT(&gpuops__request__descriptor), \
                        .kind_case = GPUOPS__REQUEST__KIND_##KIND, .member = (message)})

enum {
    /* How often one call starts over before it gives up. */
    MAX_ATTEMPTS = 8,
    /* A connection gets its lane and its staging ring at this job. */
    BUSY_JOBS = 6,
};

/* The descriptor for event loops. */
struct watch {
    int epoll, event;
    uint64_t epoch; /* of the socket in the epoll set */
    uint32_t events;
    bool news; /* a job has ended, or must be resent, since gpuops_process */
    bool raised;
};

struct gpuops_connection {
    struct link link;
    /* Goes up at each hang-up. A handle is good only in the epoch that it came from. */
    uint64_t epoch;
    bool forked;
    bool spin;
    bool lane_tried;
    uint64_t jobs_sent;
    uint64_t now, deadline, next_question, last_heard;
    uint64_t retry_until; /* how long an absent daemon is waited for */
    gpuops_connect_options options;

    struct link arrays, shared_arrays;
    struct link programs, recent_programs;
    struct changed_variables *changed_variables;
    size_t recent_program_count;
    struct link jobs, ended_jobs; /* the first in order of submission */
    size_t downloading_jobs;
    uint64_t *unwanted;
    size_t unwanted_count, unwanted_capacity;

    struct watch watch;
    struct lane *offered_lane;
    struct staging staging;
    struct channel channel;
    struct reply_memo memo;

    Gpuops__Reply *reply; /* to the last exchange */
    bool replied;
    char *output;
    char *long_message; /* stands in for an empty error.message */
    struct error error;
    struct address address;
    char label[MAX_LABEL_LENGTH + 1];
};

/* Every public call that may reach the daemon lies between these. */
void call_begin(gpuops_connection *connection);
gpuops_status call_end(gpuops_connection *connection, bool succeeded);
void call_set_timeout(gpuops_connection *connection, int64_t milliseconds);

/* Copies a struct that starts with its size, and that may be an older or a newer release's. */
bool options_read(gpuops_connection *connection, const void *options, void *copy, size_t size);
/* Like fail, for a message of any length. */
bool connection_fail(gpuops_connection *connection, gpuops_status status, const char *message);
void connection_set_output(gpuops_connection *connection, const char *text);

/* Connects, unless it is connected. */
bool connection_open(gpuops_connection *connection);
void connection_hang_up(gpuops_connection *connection);

/* Takes in replies and sends what they allow. False, with START_OVER, if it had to hang up. */
bool connection_pump(gpuops_connection *connection);
/* False once the call has timed out or been interrupted. */
bool connection_may_wait(gpuops_connection *connection, bool signalled);
/* Sleeps, then pumps: `while (!condition) if (!connection_wait(connection)) return false;` */
bool connection_wait(gpuops_connection *connection);
bool connection_wait_for_room(gpuops_connection *connection);

/* One request on an open connection. The reply lasts until the next exchange. It fails with
 * START_OVER if the daemon goes away, unless the request `changes` something and may have run. */
const Gpuops__Reply *connection_exchange(gpuops_connection *connection,
                                         const Gpuops__Request *request, int descriptor,
                                         bool changes);
/* An exchange that follows all submitted jobs, and that connects and starts over as needed. */
const Gpuops__Reply *connection_call(gpuops_connection *connection, const Gpuops__Request *request,
                                     int descriptor, bool changes);
/* Nobody wants the replies to this owner's requests any more. */
void connection_abandon(gpuops_connection *connection, const void *owner);
/* Queues a handle for the next Release. */
void connection_release(gpuops_connection *connection, uint64_t handle);
/* Sends the queued handles now, since the caller may never call again. */
void connection_send_releases(gpuops_connection *connection);

void watch_update(gpuops_connection *connection);
void watch_forget_socket(gpuops_connection *connection);
