/* Requests and replies, by the socket or the lane. */
#include "client/lib/channel.h"

#include "client/lib/descriptors.h"
#include "proto/compact.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum {
    KEPT_OUTBOX_BYTES = 64 << 10,
    SPINS_PER_CLOCK_READ = 32,
};

/* A yield that takes this long gave the core to a thread that keeps it. The client then
 * sleeps for its next replies, since a thread that is woken gets the core at once. */
static const uint64_t SLOW_YIELD_NS = MILLISECOND;
static const uint64_t NO_SPIN_NS = 3 * MILLISECOND;

enum connect_result channel_open(struct channel *channel, const struct address *address,
                                 struct error *error) {
    descriptors_lock();
    *channel = (struct channel){.socket = -1, .outbox_descriptor = -1};
    descriptors_unlock();
    return address_connect(address, &channel->socket, error);
}

void channel_close(struct channel *channel) {
    descriptor_close(&channel->socket);
    descriptor_close(&channel->outbox_descriptor);
    if (channel->lane)
        munmap(channel->lane, LANE_MAPPED_BYTES);
    channel->lane = NULL;
    channel->backs_off = false;
    frame_reader_free(&channel->reader);
    free(channel->outbox);
    channel->outbox = NULL;
    channel->count = channel->outbox_start = channel->outbox_end = channel->outbox_capacity = 0;
}

/* Sending */

static void flush(struct channel *channel) {
    while (!channel_is_flushed(channel) && !channel->broken) {
        ssize_t sent =
            frame_send(channel->socket, channel->outbox + channel->outbox_start,
                       channel->outbox_end - channel->outbox_start, channel->outbox_descriptor);
        channel->backs_off = sent < 0 && errno == ETOOMANYREFS;
        if (sent < 0) {
            if (errno != EAGAIN && errno != EINTR && !channel->backs_off)
                channel->broken = channel->readable = true;
            return;
        }
        if (channel->outbox_descriptor >= 0)
            descriptor_close(&channel->outbox_descriptor);
        channel->outbox_start += (size_t)sent;
        channel->bytes_sent += (size_t)sent;
    }
}

/* Queues a header, and returns where its message goes. */
static uint8_t *add_frame(struct channel *channel, struct frame_header header) {
    size_t waiting = channel->outbox_end - channel->outbox_start;
    size_t size = sizeof header + header.size;
    if (channel->outbox_start &&
        (!waiting || size > channel->outbox_capacity - channel->outbox_end)) {
        memmove(channel->outbox, channel->outbox + channel->outbox_start, waiting);
        channel->outbox_start = 0;
        channel->outbox_end = waiting;
    }
    size_t needed = channel->outbox_end + size;
    if (needed > channel->outbox_capacity ||
        (needed <= KEPT_OUTBOX_BYTES && channel->outbox_capacity > KEPT_OUTBOX_BYTES)) {
        uint8_t *outbox = realloc(channel->outbox, needed);
        if (!outbox)
            return NULL;
        channel->outbox = outbox;
        channel->outbox_capacity = needed;
    }
    uint8_t *frame = channel->outbox + channel->outbox_end;
    memcpy(frame, &header, sizeof header);
    channel->outbox_end = needed;
    return frame + sizeof header;
}

static struct pending *add_pending(struct channel *channel, bool in_lane) {
    struct pending *pending = channel_pending(channel, channel->count++);
    *pending = (struct pending){.id = ++channel->last_id, .in_lane = in_lane};
    channel->mark.id = pending->id;
    channel->mark.bytes =
        in_lane ? 0 : channel->bytes_sent + (channel->outbox_end - channel->outbox_start);
    return pending;
}

static struct lane_slot *free_slot(struct channel *channel) {
    uint32_t id = channel->last_id + 1;
    if (!channel->lane || channel->broken || !id || channel->busy_slots & 1U << id % LANE_SLOTS)
        return NULL;
    return &channel->lane->requests[id % LANE_SLOTS];
}

static struct pending *publish(struct channel *channel, struct lane_slot *slot, size_t size) {
    struct pending *pending = add_pending(channel, true);
    channel->busy_slots |= 1U << pending->id % LANE_SLOTS;
    atomic_store_explicit(&slot->size, (uint32_t)size, memory_order_relaxed);
    atomic_store(&slot->id, pending->id);
    if (atomic_load(&channel->lane->daemon_asleep) &&
        atomic_exchange(&channel->lane->daemon_asleep, 0)) {
        if (add_frame(channel, (struct frame_header){.flags = FRAME_DOORBELL}))
            flush(channel);
        else
            channel->broken = channel->readable = true;
    }
    return pending;
}

struct pending *channel_post(struct channel *channel, const Gpuops__Request *request,
                             int descriptor, struct error *error) {
    struct lane_slot *slot = descriptor < 0 ? free_slot(channel) : NULL;
    /* Copied in at once, since each look of the daemon's takes the slot's cache line away. */
    uint8_t compact[LANE_MESSAGE_BYTES];
    size_t size = slot ? compact_pack_request(request, compact) : 0;
    if (size) {
        memcpy(slot->message, compact, size);
        return publish(channel, slot, size);
    }
    size = gpuops__request__get_packed_size(request);
    if (size > MAX_FRAME_BYTES) {
        error_format(error, GPUOPS_LIMIT, "a request of %s is over the limit of %s",
                     size_text(size).text, size_text(MAX_FRAME_BYTES).text);
        return NULL;
    }
    if (slot && size <= LANE_MESSAGE_BYTES)
        return publish(channel, slot, gpuops__request__pack(request, slot->message));

    struct frame_header header = {(uint32_t)size, channel->last_id + 1, 0};
    if (descriptor >= 0) {
        descriptors_lock();
        channel->outbox_descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        descriptors_unlock();
        if (channel->outbox_descriptor < 0) {
            error_format(error, GPUOPS_LIMIT, "cannot pass shared memory: %s", strerror(errno));
            return NULL;
        }
        header.flags = FRAME_DESCRIPTOR;
    }
    uint8_t *message = add_frame(channel, header);
    if (!message) {
        if (descriptor >= 0)
            descriptor_close(&channel->outbox_descriptor);
        (void)fail_no_memory(error);
        return NULL;
    }
    gpuops__request__pack(request, message);
    struct pending *pending = add_pending(channel, false);
    flush(channel);
    return pending;
}

/* A Cancel is answered out of turn, so it is counted instead of queued. */
bool channel_cancel(struct channel *channel, uint32_t id, struct error *error) {
    Gpuops__Cancel cancel = GPUOPS__CANCEL__INIT;
    cancel.request = id;
    Gpuops__Request request = GPUOPS__REQUEST__INIT;
    request.kind_case = GPUOPS__REQUEST__KIND_CANCEL;
    request.cancel = &cancel;
    uint32_t size = (uint32_t)gpuops__request__get_packed_size(&request);
    uint8_t *message = add_frame(channel, (struct frame_header){size, channel->last_id + 1, 0});
    if (!message)
        return fail_no_memory(error);
    gpuops__request__pack(&request, message);
    channel->last_id++;
    channel->cancels++;
    flush(channel);
    return true;
}

/* Receiving */

static struct lane_slot *answered_slot(struct channel *channel) {
    const struct pending *oldest = channel_pending(channel, 0);
    if (!channel->count || !oldest->in_lane)
        return NULL;
    struct lane_slot *slot = &channel->lane->replies[oldest->id % LANE_SLOTS];
    return atomic_load(&slot->id) == oldest->id ? slot : NULL;
}

static enum frame_result take_oldest(struct channel *channel, const uint8_t *message, size_t size,
                                     struct answer *answer) {
    *answer = (struct answer){*channel_pending(channel, 0), message, size};
    if (answer->pending.in_lane)
        channel->busy_slots &= ~(1U << answer->pending.id % LANE_SLOTS);
    /* Starting over when empty keeps a lone caller on one cache line. */
    channel->first = --channel->count ? channel->first + 1 : 0;
    return FRAME_READY;
}

static enum frame_result take_slot(struct channel *channel, struct lane_slot *slot,
                                   struct answer *answer) {
    size_t size = atomic_load_explicit(&slot->size, memory_order_relaxed);
    return take_oldest(channel, slot->message, MIN(size, sizeof slot->message), answer);
}

static void read_farewell(struct channel *channel, const struct frame *frame) {
    Gpuops__Reply *reply = gpuops__reply__unpack(NULL, frame->header.size, frame->message);
    if (!reply)
        return;
    error_format(&channel->ending, (gpuops_status)reply->status, "%s", reply->message);
    channel->orderly = reply->status == GPUOPS__STATUS__NO_DAEMON;
    gpuops__reply__free_unpacked(reply, NULL);
}

/* Only a daemon that has closed its end is sure to take nothing more. A reset says that it left
 * bytes unread, and so at least the last one. */
static void note_daemon_closed(struct channel *channel, bool reset) {
    channel->last_byte_unread |= reset;
    if (channel->lane) {
        channel->knows_last_taken = true;
        channel->last_taken = atomic_load(&channel->lane->last_taken);
    }
}

bool channel_may_have_run(const struct channel *channel, struct mark mark) {
    if (channel->orderly || mark.bytes + channel->last_byte_unread > channel->bytes_sent)
        return false;
    return !channel->knows_last_taken || (int32_t)(channel->last_taken - mark.id) >= 0;
}

static enum frame_result next_frame(struct channel *channel, struct frame *frame) {
    enum frame_result result;
    while ((result = frame_reader_peek(&channel->reader, frame, &channel->ending)) == FRAME_NONE) {
        if (channel->lane)
            channel->socket_writes = atomic_load(&channel->lane->socket_writes);
        errno = 0;
        result = frame_reader_fill(&channel->reader, channel->socket, &channel->ending);
        if (result == FRAME_CLOSED && (!errno || errno == ECONNRESET))
            note_daemon_closed(channel, errno == ECONNRESET);
        if (result != FRAME_READY)
            break;
    }
    return result;
}

static bool socket_has_news(struct channel *channel) {
    return channel->readable ||
           (channel->lane && channel->socket_writes != atomic_load(&channel->lane->socket_writes));
}

enum frame_result channel_receive(struct channel *channel, struct answer *answer) {
    if (!channel_is_flushed(channel))
        flush(channel);
    struct lane_slot *slot = answered_slot(channel);
    if (slot)
        return take_slot(channel, slot, answer);
    while (socket_has_news(channel)) {
        struct frame frame;
        enum frame_result result = next_frame(channel, &frame);
        channel->readable = result != FRAME_NONE || channel->broken;
        /* What the daemon put in the lane before it wrote this, or closed, comes first. */
        if ((slot = answered_slot(channel)))
            return take_slot(channel, slot, answer);
        if (result == FRAME_NONE && !channel->broken) {
            if (!channel->count)
                frame_reader_trim(&channel->reader);
            return FRAME_NONE;
        }
        if (result != FRAME_READY)
            return FRAME_CLOSED;
        frame_reader_take(&channel->reader, &frame);
        close_fd(&frame.descriptor);
        if (frame.header.flags & FRAME_FAREWELL) {
            read_farewell(channel, &frame);
            return FRAME_CLOSED;
        }
        if (frame.header.flags & FRAME_DOORBELL)
            continue;
        if (channel->count && frame.header.id == channel_pending(channel, 0)->id)
            return take_oldest(channel, frame.message, frame.header.size, answer);
        if (!channel->cancels--) {
            error_format(&channel->ending, GPUOPS_PROTOCOL,
                         "gpuopsd answered request %u out of turn", frame.header.id);
            return FRAME_CLOSED;
        }
    }
    return FRAME_NONE;
}

/* Waiting */

static bool has_work(struct channel *channel) {
    return answered_slot(channel) || socket_has_news(channel);
}

bool channel_expect_on_socket(struct channel *channel) {
    if (channel->lane && channel->count)
        atomic_store(&channel->lane->client_asleep, LANE_ON_SOCKET);
    return !has_work(channel);
}

static bool sleep_on_socket(struct channel *channel, uint64_t nanoseconds) {
    if (channel->socket >= 0 && !channel_expect_on_socket(channel))
        return true;
    struct pollfd entry = {channel->socket,
                           channel_awaits_room(channel) ? POLLIN | POLLOUT : POLLIN, 0};
    struct timespec timeout =
        timespec_of(channel->backs_off ? MIN(nanoseconds, BACK_OFF_NS) : nanoseconds);
    int ready = ppoll(&entry, 1, &timeout, NULL);
    channel->readable = entry.revents & ~POLLOUT;
    return ready >= 0;
}

static bool sleep_on_futex(struct channel *channel, uint64_t nanoseconds) {
    _Atomic uint32_t *word = &channel->lane->client_asleep;
    struct timespec timeout = timespec_of(nanoseconds);
    int cause = 0;
    atomic_store(word, LANE_ON_FUTEX);
    if (!has_work(channel) && syscall(SYS_futex, word, FUTEX_WAIT, LANE_ON_FUTEX, &timeout) < 0)
        cause = errno;
    atomic_store_explicit(word, LANE_AWAKE, memory_order_relaxed);
    /* A daemon that died wakes nobody. */
    channel->readable |= cause == ETIMEDOUT || cause == EINTR;
    return cause != EINTR;
}

/* Gives the time afterwards. */
static uint64_t yield_until_work(struct channel *channel, uint64_t now, uint64_t until) {
    uint32_t yield_ns = atomic_load_explicit(&channel->lane->yield_ns, memory_order_relaxed);
    for (uint64_t end = MIN(until, now + yield_ns); now < end && !has_work(channel);) {
        uint64_t before = now;
        sched_yield();
        now = now_ns();
        if (now - before > SLOW_YIELD_NS)
            channel->no_spin_until_ns = now + NO_SPIN_NS;
    }
    return now;
}

bool channel_sleep(struct channel *channel, uint64_t now, uint64_t until, bool spin) {
    if (!channel->lane || !channel_is_flushed(channel))
        return sleep_on_socket(channel, until - now);
    spin &= now >= channel->no_spin_until_ns;
    uint32_t spin_ns =
        spin ? atomic_load_explicit(&channel->lane->spin_ns, memory_order_relaxed) : 0;
    for (uint64_t end = MIN(until, now + spin_ns); now < end; now = now_ns())
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            if (has_work(channel))
                return true;
            spin_pause();
        }
    if (spin)
        now = yield_until_work(channel, now, until);
    return now >= until || has_work(channel) || sleep_on_futex(channel, until - now);
}
