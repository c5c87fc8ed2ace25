/* A connection's socket: frames in, frames out, and back-pressure both ways. */
#include "server/net/connection.h"

#include "gpuops.pb-c.h"
#include "server/base/closer.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/net/identity.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

enum {
    REQUESTS_EACH_TURN = 8,
    /* Past these, a client is not read, and its jobs do not start. */
    MAX_QUEUED_BYTES = MAX_FRAME_BYTES,
    MAX_UNSENT_BYTES = 256 << 10,
    /* Past this, for all of a uid's connections, the one that grows is closed. */
    MAX_BUFFERED_BYTES = 1 << 30,
};

static size_t unsent(const struct connection *connection) {
    return connection->outbox.end - connection->outbox.start;
}

void connection_activate(struct connection *connection) {
    if (list_is_empty(&connection->in_active))
        list_append(&connection->net->active, &connection->in_active);
}

void connection_attend_soon(struct connection *connection) {
    connection->must_attend = true;
    connection_activate(connection);
}

static bool outbox_add(struct outbox *outbox, const void *bytes, size_t size) {
    if (outbox->start && size > outbox->capacity - outbox->end) {
        memmove(outbox->bytes, outbox->bytes + outbox->start, outbox->end - outbox->start);
        outbox->end -= outbox->start;
        outbox->start = 0;
    }
    if (size > outbox->capacity - outbox->end) {
        size_t capacity = round_up(outbox->end + size, 8192);
        uint8_t *grown = realloc(outbox->bytes, capacity);
        if (!grown)
            return false;
        outbox->bytes = grown;
        outbox->capacity = capacity;
    }
    if (size)
        memcpy(outbox->bytes + outbox->end, bytes, size);
    outbox->end += size;
    return true;
}

static void flush(struct connection *connection) {
    struct outbox *outbox = &connection->outbox;
    ssize_t sent =
        frame_send(connection->fd, outbox->bytes + outbox->start, unsent(connection), -1);
    if (sent > 0) {
        outbox->start += (size_t)sent;
        lane_note_socket_write(connection);
    } else if (errno != EAGAIN && errno != EINTR) {
        connection->must_close = true;
    }
    if (!unsent(connection)) {
        free(outbox->bytes);
        *outbox = (struct outbox){0};
    } else if (!connection->must_close && event_add(connection->writable, NULL)) {
        connection->must_close = true;
    }
    connection_attend_soon(connection);
}

OUT_OF_LINE void connection_send(struct connection *connection, const struct frame_header *header,
                                 const uint8_t *message) {
    if (connection->must_close)
        return;
    bool was_empty = !unsent(connection);
    connection->must_close = !outbox_add(&connection->outbox, header, sizeof *header) ||
                             !outbox_add(&connection->outbox, message, header->size);
    if (was_empty && !connection->must_close)
        flush(connection);
    connection_attend_soon(connection);
}

static void send_reply(struct transport *transport, uint32_t id, int route, const uint8_t *reply,
                       size_t size) {
    struct connection *connection = CONTAINER_OF(transport, struct connection, transport);
    connection->unanswered--;
    if (route != ROUTE_LANE || !lane_reply(connection, id, reply, size))
        connection_send(connection, &(struct frame_header){(uint32_t)size, id, 0}, reply);
    if (!connection->reading)
        connection_attend_soon(connection);
}

static void send_farewell(int fd, const struct error *why) {
    struct {
        struct frame_header header;
        uint8_t message[sizeof *why + 16];
    } frame = {.header.flags = FRAME_FAREWELL};
    Gpuops__Reply reply = GPUOPS__REPLY__INIT;
    reply.status = (Gpuops__Status)why->status;
    reply.message = (char *)why->message;
    frame.header.size = (uint32_t)gpuops__reply__pack(&reply, frame.message);
    frame_send(fd, &frame, sizeof frame.header + frame.header.size, -1);
}

void connection_close(struct connection *connection, const struct error *why) {
    struct client *client = connection->client;
    if (why && !unsent(connection) && !connection->must_close)
        send_farewell(connection->fd, why);
    if (why && why->status != GPUOPS_NO_DAEMON && client)
        log_client(LOG_INFO, client->who.uid, client->who.pid, "disconnected: %s", why->message);
    if (connection->readable)
        event_free(connection->readable);
    if (connection->writable)
        event_free(connection->writable);
    /* Descriptors that a client has sent may take long to close, also those still in the socket. */
    shutdown(connection->fd, SHUT_RDWR);
    close_later(&connection->fd);
    frame_reader_free(&connection->reader);
    lane_detach(connection);
    if (client) {
        client->account->buffered_bytes -= connection->buffered_bytes;
        account_refund(client->account, RESOURCE_DESCRIPTORS, connection->charged_descriptors);
        client_close(client);
    }
    list_remove(&connection->in_active);
    list_remove(&connection->link);
    free(connection->outbox.bytes);
    free(connection);
}

static bool refuse(struct connection *connection, const struct error *why) {
    connection_close(connection, why);
    return false;
}

bool connection_takes_requests(const struct connection *connection) {
    return connection->unanswered < MAX_JOBS_IN_FLIGHT && !connection->net->paused &&
           !connection->must_close && connection->client->queued_bytes < MAX_QUEUED_BYTES &&
           unsent(connection) < MAX_UNSENT_BYTES;
}

bool connection_deliver(struct connection *connection, enum route route, const uint8_t *message,
                        size_t size, int descriptor) {
    connection->unanswered++;
    if (connection->lane)
        atomic_store_explicit(&connection->lane->last_taken, connection->next_id,
                              memory_order_relaxed);
    connection->heard_ns = connection->net->server->engine.now_ns;
    if (client_request(connection->client, connection->next_id++, route, message, size, descriptor))
        return true;
    struct error why;
    (void)fail_no_memory(&why);
    return refuse(connection, &why);
}

static bool take_frame(struct connection *connection, const struct frame *frame) {
    struct error why;
    const struct frame_header *header = &frame->header;
    if (header->flags == FRAME_DOORBELL) {
        frame_reader_take(&connection->reader, frame);
        lane_wake_up(connection);
        return true;
    }
    if (header->id != connection->next_id || (header->flags & ~(uint32_t)FRAME_DESCRIPTOR)) {
        error_format(&why, GPUOPS_PROTOCOL,
                     "request number %u should come next, not number %u with flags %#x",
                     connection->next_id, header->id, header->flags);
        return refuse(connection, &why);
    }
    frame_reader_take(&connection->reader, frame);
    lane_wake_up(connection);
    return connection_deliver(connection, ROUTE_SOCKET, frame->message, header->size,
                              frame->descriptor);
}

/* What was posted to the lane before a frame was sent is visible by the time that it is read. */
static bool take_requests(struct connection *connection) {
    for (int taken = 0; connection_takes_requests(connection); taken++) {
        struct frame frame;
        struct error why;
        enum frame_result result = frame_reader_peek(&connection->reader, &frame, &why);
        if (result == FRAME_BROKEN)
            return refuse(connection, &why);
        if (result == FRAME_NONE)
            break;
        if (taken == REQUESTS_EACH_TURN) {
            connection_attend_soon(connection);
            break;
        }
        bool lane_first = frame.header.id != connection->next_id && lane_has_request(connection);
        if (!(lane_first ? lane_take_request(connection) : take_frame(connection, &frame)))
            return false;
    }
    return true;
}

static bool account_for_buffers(struct connection *connection) {
    struct client *client = connection->client;
    uint64_t bytes =
        connection->reader.capacity + connection->outbox.capacity + client->queued_bytes;
    bool grew = bytes > connection->buffered_bytes;
    client->account->buffered_bytes += bytes - connection->buffered_bytes;
    connection->buffered_bytes = bytes;
    if (!grew || client->account->buffered_bytes <= MAX_BUFFERED_BYTES)
        return true;
    struct error why;
    error_format(&why, GPUOPS_LIMIT, "uid %u has over %s of messages waiting in the daemon",
                 client->who.uid, size_text(MAX_BUFFERED_BYTES).text);
    return refuse(connection, &why);
}

void connection_update_hold(struct connection *connection) {
    enum holding holding = connection->net->holding;
    job_queue_hold(&connection->client->queue,
                   unsent(connection) >= MAX_UNSENT_BYTES || holding == HOLDING_ALL ||
                       connection->net->server->parked.must_wake ||
                       (holding == HOLDING_LONG && connection->had_long_job));
}

/* Those that came ahead of the rest of their frame. */
static bool account_for_descriptors(struct connection *connection) {
    size_t count = connection->reader.descriptor_count;
    if (count == connection->charged_descriptors)
        return true;
    struct account *account = connection->client->account;
    struct error why;
    account_refund(account, RESOURCE_DESCRIPTORS, connection->charged_descriptors);
    connection->charged_descriptors = 0;
    if (count && !account_charge(account, RESOURCE_DESCRIPTORS, count, &why))
        return refuse(connection, &why);
    connection->charged_descriptors = (uint32_t)count;
    return true;
}

bool connection_attend(struct connection *connection) {
    connection->must_attend = false;
    if (connection->must_close)
        return refuse(connection, NULL);
    connection_update_hold(connection);
    if (!take_requests(connection))
        return false;
    frame_reader_trim(&connection->reader);

    bool read = connection_takes_requests(connection);
    if (read != connection->reading) {
        connection->reading = read;
        if (read ? event_add(connection->readable, NULL) : event_del(connection->readable))
            return refuse(connection, NULL);
        lane_wake_up(connection);
    }
    return account_for_buffers(connection) && account_for_descriptors(connection);
}

static void note_socket_event(struct net *net) {
    net->had_socket_event = true;
    net->server->engine.now_ns = now_ns();
}

static void on_readable(evutil_socket_t fd, short what, void *context) {
    (void)what;
    struct connection *connection = context;
    struct frame frame;
    struct error why;
    note_socket_event(connection->net);
    /* Whole frames are used up first, so that the buffer holds little more than one. */
    enum frame_result result = frame_reader_peek(&connection->reader, &frame, &why);
    if (result == FRAME_NONE)
        result = frame_reader_fill(&connection->reader, fd, &why);
    if (result == FRAME_CLOSED || result == FRAME_BROKEN)
        connection_close(connection, result == FRAME_BROKEN ? &why : NULL);
    else
        connection_attend(connection);
}

static void on_writable(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    struct connection *connection = context;
    note_socket_event(connection->net);
    if (unsent(connection))
        flush(connection);
}

void socket_refuse(int fd, const struct error *why) {
    counters.connections_refused++;
    if (why)
        send_farewell(fd, why);
    shutdown(fd, SHUT_RDWR);
    close_later(&fd);
}

struct connection *connection_open(struct net *net, int fd) {
    struct error why;
    struct connection *connection = malloc(sizeof *connection);
    if (!connection) {
        (void)fail_no_memory(&why);
        socket_refuse(fd, &why);
        return NULL;
    }
    struct event_base *events = net->server->events;
    const struct settings *settings = net->server->settings;
    const struct tenant *tenant = tenant_of(settings, fd);
    *connection = (struct connection){
        .next_id = 1,
        .transport = {.send = send_reply, .open_lane = lane_attach},
        .net = net,
        .fd = fd,
        .is_tenant = tenant,
        .reader = {.close = close_later},
        .readable = event_new(events, fd, EV_READ | EV_PERSIST, on_readable, connection),
        .writable = event_new(events, fd, EV_WRITE, on_writable, connection),
    };
    list_init(&connection->in_active);
    list_init(&connection->in_waking);
    list_append(&net->connections, &connection->link);
    struct identity who = {0};
    if (!(connection->readable && connection->writable ? identify(settings, tenant, fd, &who, &why)
                                                       : fail_no_memory(&why)) ||
        !client_open(net->server, &who, &connection->transport, &connection->client, &why)) {
        counters.connections_refused++;
        free(who.groups);
        connection_close(connection, &why);
        return NULL;
    }
    counters.connections++;
    return connection;
}

void net_adopt(struct net *net, int fd) {
    struct connection *connection = connection_open(net, fd);
    if (connection)
        on_readable(fd, EV_READ, connection);
}

bool net_has_unsent(const struct net *net) {
    LIST_FOR_EACH (struct connection, connection, &net->connections, link)
        if (unsent(connection))
            return true;
    return false;
}

bool socket_keeps_its_user(const struct net *net, int fd, bool was_tenant, uid_t uid,
                           struct error *why) {
    const struct tenant *tenant = tenant_of(net->server->settings, fd);
    return (tenant ? was_tenant && tenant->uid == uid : !was_tenant) ||
           fail(why, GPUOPS_DENIED, "the operator has changed whose socket this is");
}

void net_review_tenants(struct net *net) {
    const struct settings *settings = net->server->settings;
    LIST_FOR_EACH (struct connection, connection, &net->connections, link) {
        struct identity *who = &connection->client->who, fresh = {0};
        int fd = connection->fd;
        struct error why;
        if (!socket_keeps_its_user(net, fd, connection->is_tenant, who->uid, &why) ||
            (connection->is_tenant &&
             !identify(settings, tenant_of(settings, fd), fd, &fresh, &why))) {
            connection_close(connection, &why);
        } else if (connection->is_tenant) {
            free(who->groups);
            *who = fresh;
        }
    }
}

void net_dismiss(struct net *net, const char *why) {
    struct error farewell;
    error_format(&farewell, GPUOPS_NO_DAEMON, "%s", why);
    LIST_FOR_EACH (struct connection, connection, &net->connections, link)
        connection_close(connection, connection->client->queue.running ? NULL : &farewell);
}
