/* Numbered requests out and replies in, by the socket or the lane. Only channel_sleep blocks. */
#pragma once

#include "client/lib/address.h"
#include "gpuops.pb-c.h"
#include "proto/frame.h"
#include "proto/lane.h"
#include "proto/limits.h"
#include "proto/util.h"

#define LANE_MAPPED_BYTES round_up(sizeof(struct lane), 4096)

/* Between attempts to send a descriptor while the user has too many on their way. */
#define BACK_OFF_NS (10 * MILLISECOND)

struct pending;
typedef void reply_handler(gpuops_connection *, const struct pending *, Gpuops__Reply *);

/* A request that has had no reply yet. */
struct pending {
    uint32_t id;
    bool in_lane;
    uint32_t new_arrays;    /* a bit for each value of the reply that may be a new device array */
    bool keep_reply;        /* the handler is to own the reply, and free it */
    reply_handler *handler; /* null once nobody wants the reply */
    void *owner;
    void *subject;        /* what the reply is about, for the handler */
    uint64_t staging_end; /* the reply frees the staging ring up to here, unless 0 */
    struct {
        uint64_t offset;
        const void *from; /* null: the reply's data */
        size_t size;
    } chunk; /* of a download */
};

/* A request's place among those sent. */
struct mark {
    uint32_t id;
    uint64_t bytes; /* written to the socket up to its end; 0 in the lane */
};

struct channel {
    int socket;
    struct lane *lane;
    uint32_t last_id;
    uint32_t busy_slots;
    uint32_t socket_writes;
    bool readable;  /* the socket or the reader may hold more */
    bool broken;    /* nothing more can be sent */
    bool backs_off; /* the last send may work later, and no event will say when */
    bool orderly;   /* the daemon said that no unanswered request has run */
    uint64_t no_spin_until_ns;
    size_t cancels;
    size_t first, count;
    struct pending pending[MAX_JOBS_IN_FLIGHT];

    struct frame_reader reader;
    uint8_t *outbox;
    size_t outbox_start, outbox_end, outbox_capacity;
    int outbox_descriptor; /* goes with the first byte */
    uint64_t bytes_sent;
    struct mark mark; /* of the latest request */
    /* What is known, once the daemon has closed its end, of how far it got. */
    bool last_byte_unread, knows_last_taken;
    uint32_t last_taken;
    struct error ending; /* why it closed; OK where the daemon vanished without a word */
};

/* The bytes of a reply, valid until the next channel_receive. */
struct answer {
    struct pending pending;
    const uint8_t *message;
    size_t size;
};

enum connect_result channel_open(struct channel *channel, const struct address *address,
                                 struct error *error);
void channel_close(struct channel *channel);

static inline struct timespec timespec_of(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / SECOND), (long)(nanoseconds % SECOND)};
}

/* One place is kept free, so that the daemon always reads a Cancel. */
static inline bool channel_has_room(const struct channel *channel) {
    return channel->count < MAX_JOBS_IN_FLIGHT - 1;
}

static inline bool channel_is_flushed(const struct channel *channel) {
    return channel->outbox_start == channel->outbox_end;
}

static inline bool channel_awaits_room(const struct channel *channel) {
    return !channel_is_flushed(channel) && !channel->backs_off;
}

static inline struct pending *channel_pending(struct channel *channel, size_t index) {
    return &channel->pending[(channel->first + index) % MAX_JOBS_IN_FLIGHT];
}

/* After a close: whether the unanswered request that left this mark may have taken effect. */
bool channel_may_have_run(const struct channel *channel, struct mark mark);

/* These need room, and return null when out of memory. A descriptor needs a flushed channel, and
 * stays the caller's. */
struct pending *channel_post(struct channel *channel, const Gpuops__Request *request,
                             int descriptor, struct error *error);
bool channel_cancel(struct channel *channel, uint32_t id, struct error *error);

/* Gives the oldest request's reply. FRAME_CLOSED comes only after the last reply. */
enum frame_result channel_receive(struct channel *channel, struct answer *answer);
/* Returns when channel_receive may have work, or at `until`, also if closed. False on a signal. */
bool channel_sleep(struct channel *channel, uint64_t now, uint64_t until, bool spin);
/* Has the daemon ring the socket for the next reply. False if there is work already. */
bool channel_expect_on_socket(struct channel *channel);
