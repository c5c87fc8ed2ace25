/* Connections in a handover: holding their jobs back, saving them, and restoring them. */
#include "server/base/log.h"
#include "server/net/connection.h"
#include "server/requests/request.h"

#include <string.h>

static const uint64_t LONG_JOB_NS = MILLISECOND;

static bool has_long_job(const struct client *client) {
    return client->queue.running &&
           request_of(LIST_FIRST(&client->queue.jobs, struct job, in_queue))->arrived_ns +
                   LONG_JOB_NS <=
               now_ns();
}

void net_hold_jobs(struct net *net, enum holding holding) {
    net->holding = holding;
    LIST_FOR_EACH (struct connection, connection, &net->connections, link) {
        connection->had_long_job |= holding == HOLDING_LONG && has_long_job(connection->client);
        connection_update_hold(connection);
    }
}

void net_release_idle(struct net *net) {
    LIST_FOR_EACH (struct connection, connection, &net->connections, link) {
        connection->had_long_job &= connection->client->queue.running;
        connection_update_hold(connection);
    }
}

bool net_has_long_jobs(const struct net *net) {
    LIST_FOR_EACH (struct connection, connection, &net->connections, link)
        if (connection->had_long_job && connection->client->queue.running)
            return true;
    return false;
}

/* Nothing that it has asked for has started, so its client may connect anew and ask again. */
static void dismiss(struct connection *connection, const struct error *cause) {
    const struct identity *who = &connection->client->who;
    log_client(LOG_WARNING, who->uid, who->pid, "the handover cannot keep a connection: %s",
               cause->message);
    struct error farewell;
    error_format(&farewell, GPUOPS_NO_DAEMON, "the daemon is restarting");
    connection_close(connection, &farewell);
}

static ProtobufCBinaryData bytes_between(uint8_t *bytes, size_t start, size_t end) {
    return (ProtobufCBinaryData){end - start, bytes ? bytes + start : NULL};
}

static bool save(struct connection *connection, struct saving *saving,
                 Gpuops__SavedConnection **result) {
    Gpuops__SavedConnection *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    struct frame_reader *reader = &connection->reader;
    const struct outbox *outbox = &connection->outbox;
    gpuops__saved_connection__init(saved);
    saved->socket = connection->fd;
    saved->is_tenant = connection->is_tenant;
    saved->uid = connection->client->who.uid;
    saved->lane = connection->lane ? connection->lane_fd : -1;
    saved->lane_layout = LANE_LAYOUT;
    saved->next_id = connection->next_id;
    saved->unread = bytes_between(reader->bytes, reader->start, reader->end);
    saved->unsent = bytes_between(outbox->bytes, outbox->start, outbox->end);
    saved->n_unread_descriptors = reader->descriptor_count;
    saved->unread_descriptors = reader->descriptors;
    for (size_t i = 0; i < reader->descriptor_count; i++)
        if (!saving_add_descriptor(saving, reader->descriptors[i]))
            return false;
    return saving_add_descriptor(saving, saved->socket) &&
           saving_add_descriptor(saving, saved->lane) &&
           client_save(connection->client, saving, &saved->client);
}

bool net_save(struct net *net, bool keeps_all, struct saving *saving,
              Gpuops__SavedConnections *saved) {
    saved->connections = saving_alloc(saving, net->server->allocator.used[RESOURCE_CONNECTIONS],
                                      sizeof *saved->connections);
    if (!saved->connections)
        return false;
    LIST_FOR_EACH (struct connection, connection, &net->connections, link) {
        size_t descriptor_count = saving->descriptor_count;
        if (connection->must_close) {
            connection_close(connection, NULL);
        } else if (save(connection, saving, &saved->connections[saved->n_connections])) {
            saved->n_connections++;
        } else if (keeps_all) {
            return false;
        } else {
            saving->descriptor_count = descriptor_count;
            dismiss(connection, &saving->error);
        }
    }
    return true;
}

static uint8_t *copy_of(ProtobufCBinaryData data) {
    uint8_t *copy = malloc(data.len);
    return copy ? memcpy(copy, data.data, data.len) : NULL;
}

static bool restore_buffers(struct connection *connection, const Gpuops__SavedConnection *saved,
                            struct restoring *restoring) {
    struct frame_reader *reader = &connection->reader;
    struct outbox *outbox = &connection->outbox;
    if (saved->unsent.len) {
        outbox->bytes = copy_of(saved->unsent);
        /* Without the rest of its replies, a farewell would say that they had not run. */
        connection->must_close = !outbox->bytes || event_add(connection->writable, NULL);
        if (connection->must_close)
            return fail_no_memory(&restoring->error);
        outbox->end = outbox->capacity = saved->unsent.len;
    }
    if (saved->unread.len && !(reader->bytes = copy_of(saved->unread)))
        return fail_no_memory(&restoring->error);
    reader->end = reader->capacity = saved->unread.len;
    for (size_t i = 0; i < MIN(saved->n_unread_descriptors, COUNT_OF(reader->descriptors)); i++)
        if (!restoring_take_descriptor(restoring, saved->unread_descriptors[i],
                                       &reader->descriptors[reader->descriptor_count++]))
            return false;
    return true;
}

static bool restore_lane(struct connection *connection, const Gpuops__SavedConnection *saved,
                         struct restoring *restoring) {
    if (saved->lane < 0)
        return true;
    CLEANUP(close_fd) int fd = -1;
    if (!restoring_take_descriptor(restoring, saved->lane, &fd) ||
        !lane_attach(&connection->transport, &fd, saved->lane_layout, &restoring->error))
        return false;
    connection->spin_ns = atomic_load(&connection->lane->spin_ns);
    /* The last daemon may have left a reply there without waking the client. */
    list_append(&connection->net->waking, &connection->in_waking);
    return true;
}

void net_restore(struct net *net, const Gpuops__SavedConnection *saved,
                 struct restoring *restoring) {
    int fd;
    if (!restoring_take_descriptor(restoring, saved->socket, &fd)) {
        log_message(LOG_WARNING, "the handover lost a connection: %s", restoring->error.message);
        return;
    }
    if (!socket_keeps_its_user(net, fd, saved->is_tenant, saved->uid, &restoring->error)) {
        socket_refuse(fd, saved->unsent.len ? NULL : &restoring->error);
        return;
    }
    struct connection *connection = connection_open(net, fd);
    if (!connection)
        return;
    connection->next_id = saved->next_id;
    connection->unanswered = (uint32_t)saved->client->n_requests;
    if (restore_buffers(connection, saved, restoring) &&
        restore_lane(connection, saved, restoring) &&
        client_restore(connection->client, saved->client, restoring)) {
        connection->must_attend = true;
        connection_activate(connection);
    } else {
        dismiss(connection, &restoring->error);
    }
}
