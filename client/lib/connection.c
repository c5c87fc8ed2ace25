/* Calls, waits and replies on a connection. */
#include "client/lib/connection.h"

#include "client/lib/job.h"

#include <string.h>

#define QUESTION_INTERVAL (100 * MILLISECOND)
/* After such a silence the socket is read before the lane is trusted: the daemon may be dead. */
#define QUIET_TIME MILLISECOND

enum {
    RELEASE_PATIENCE_MS = 50,
};

void call_set_timeout(gpuops_connection *connection, int64_t milliseconds) {
    connection->deadline =
        milliseconds < 0 ? UINT64_MAX : connection->now + (uint64_t)milliseconds * MILLISECOND;
}

void call_begin(gpuops_connection *connection) {
    connection->now = now_ns();
    connection->next_question = connection->now + QUESTION_INTERVAL;
    uint32_t timeout_ms = connection->options.timeout_ms;
    call_set_timeout(connection, timeout_ms ? (int64_t)timeout_ms : -1);
    if (connection->forked) {
        connection_hang_up(connection);
    } else if (connection->channel.lane && connection->now - connection->last_heard > QUIET_TIME) {
        connection->channel.readable = true;
        connection_pump(connection);
    }
}

gpuops_status call_end(gpuops_connection *connection, bool succeeded) {
    if (connection->unwanted_count)
        connection_send_releases(connection);
    if (connection->watch.epoll >= 0)
        watch_update(connection);
    if (succeeded)
        return GPUOPS_OK;
    return connection->error.status == START_OVER ? GPUOPS_NO_DAEMON : connection->error.status;
}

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

static void post_releases(gpuops_connection *connection) {
    if (!connection->unwanted_count || !channel_has_room(&connection->channel))
        return;
    Gpuops__Release release = GPUOPS__RELEASE__INIT;
    release.n_handles = connection->unwanted_count;
    release.handles = connection->unwanted;
    struct error ignored;
    if (channel_post(&connection->channel, REQUEST(RELEASE, release, &release), -1, &ignored))
        connection->unwanted_count = 0;
}

void connection_send_releases(gpuops_connection *connection) {
    /* With no job under way, only a burst of frees fills the channel, and those pass quickly. */
    if (!channel_has_room(&connection->channel) && list_is_empty(&connection->jobs)) {
        struct error error = connection->error;
        uint64_t now = now_ns();
        channel_sleep(&connection->channel, now, now + RELEASE_PATIENCE_MS * MILLISECOND, false);
        connection_pump(connection);
        connection->error = error;
    }
    post_releases(connection);
}

void connection_abandon(gpuops_connection *connection, const void *owner) {
    for (size_t i = 0; i < connection->channel.count; i++) {
        struct pending *pending = channel_pending(&connection->channel, i);
        if (pending->owner == owner)
            pending->handler = pending->owner = NULL;
    }
}

/* Replies */

static void discard(gpuops_connection *connection, const struct pending *pending,
                    const Gpuops__Reply *reply) {
    if (reply->handle)
        connection_release(connection, reply->handle);
    for (size_t i = 0; i < reply->n_values && i < MAX_RESULTS; i++)
        if (pending->new_arrays >> i & 1 &&
            reply->values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY)
            connection_release(connection, reply->values[i]->array);
}

static bool deliver(gpuops_connection *connection, const struct answer *answer) {
    const struct pending *pending = &answer->pending;
    if (pending->owner == connection) {
        connection->reply = gpuops__reply__unpack(NULL, answer->size, answer->message);
        return connection->replied = connection->reply != NULL;
    }
    Gpuops__Reply *unpacked = NULL;
    const Gpuops__Reply *reply = memo_unpack(&connection->memo, answer->message, answer->size);
    if (!reply && !(reply = unpacked = gpuops__reply__unpack(NULL, answer->size, answer->message)))
        return false;
    (pending->handler ? pending->handler : discard)(connection, pending, reply);
    if (pending->staging_end)
        staging_release(&connection->staging, pending->staging_end);
    if (unpacked)
        gpuops__reply__free_unpacked(unpacked, NULL);
    return true;
}

static bool lose(gpuops_connection *connection) {
    const struct error *ending = &connection->channel.ending;
    connection_hang_up(connection);
    return fail(&connection->error, START_OVER, "gpuopsd at %s went away%s%s",
                connection->address.text, ending->status ? ": " : "", ending->message);
}

bool connection_pump(gpuops_connection *connection) {
    struct channel *channel = &connection->channel;
    /* Bounded, so that a long download can still time out or be interrupted. */
    for (int turn = 0; turn < MAX_JOBS_IN_FLIGHT && channel->socket >= 0; turn++) {
        struct answer answer;
        enum frame_result result = channel_receive(channel, &answer);
        if (result == FRAME_NONE)
            break;
        if (result != FRAME_READY)
            return lose(connection);
        if (!deliver(connection, &answer)) {
            error_format(&channel->ending, GPUOPS_PROTOCOL,
                         "a reply is malformed, or there is no memory to read it");
            return lose(connection);
        }
        connection->last_heard = connection->now;
        post_releases(connection);
        if (connection->downloading_jobs)
            downloads_advance(connection);
        if (!channel->count)
            break;
    }
    return true;
}

/* Waiting */

bool connection_may_wait(gpuops_connection *connection, bool signalled) {
    connection->now = now_ns();
    if (signalled || connection->now >= connection->next_question) {
        connection->next_question = connection->now + QUESTION_INTERVAL;
        if (connection->options.keep_waiting &&
            !connection->options.keep_waiting(connection->options.context))
            return fail(&connection->error, GPUOPS_INTERRUPTED, "the wait was interrupted");
    }
    if (connection->now >= connection->deadline)
        return fail(&connection->error, GPUOPS_TIMEOUT, "timed out waiting for gpuopsd at %s",
                    connection->address.text);
    return true;
}

bool connection_wait(gpuops_connection *connection) {
    if (!connection_may_wait(connection, false))
        return false;
    uint64_t until = MIN(connection->deadline, connection->next_question);
    if (!channel_sleep(&connection->channel, connection->now, until, connection->spin) &&
        !connection_may_wait(connection, true))
        return false;
    return connection_pump(connection);
}

/* Also until the socket has taken what is queued, which bounds the outbox. */
bool connection_wait_for_room(gpuops_connection *connection) {
    post_releases(connection);
    while (!channel_has_room(&connection->channel) || !channel_is_flushed(&connection->channel))
        if (!connection_wait(connection))
            return false;
    return true;
}

/* Requests with one reply */

const Gpuops__Reply *connection_exchange(gpuops_connection *connection,
                                         const Gpuops__Request *request, int descriptor,
                                         bool changes) {
    if (!connection_wait_for_room(connection))
        return NULL;
    struct channel *channel = &connection->channel;
    struct pending *pending = channel_post(channel, request, descriptor, &connection->error);
    if (!pending)
        return NULL;
    pending->owner = connection;
    struct mark mark = channel->mark;
    uint64_t epoch = connection->epoch;
    gpuops__reply__free_unpacked(connection->reply, NULL);
    connection->reply = NULL;
    connection->replied = false;
    while (!connection->replied && connection_wait(connection))
        continue;

    const Gpuops__Reply *reply = connection->reply;
    if (!reply) {
        connection_abandon(connection, connection);
        if (epoch != connection->epoch && changes && channel_may_have_run(channel, mark))
            connection->error.status = GPUOPS_OUTCOME_UNKNOWN;
    } else if (reply->status != GPUOPS__STATUS__OK) {
        connection_fail(connection, (gpuops_status)reply->status, reply->message);
    } else if (epoch == connection->epoch || changes) {
        return reply;
    }
    return NULL;
}

const Gpuops__Reply *connection_call(gpuops_connection *connection, const Gpuops__Request *request,
                                     int descriptor, bool changes) {
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        if (!jobs_send(connection))
            return NULL;
        const Gpuops__Reply *reply = NULL;
        if (connection_open(connection))
            reply = connection_exchange(connection, request, descriptor, changes);
        if (reply || connection->error.status != START_OVER)
            return reply;
    }
    return NULL;
}

gpuops_status gpuops_query(gpuops_connection *connection, const char *topic, const char **json) {
    call_begin(connection);
    Gpuops__Query query = GPUOPS__QUERY__INIT;
    query.topic = (char *)topic;
    const Gpuops__Reply *reply =
        connection_call(connection, REQUEST(QUERY, query, &query), -1, false);
    if (reply)
        *json = reply->text;
    return call_end(connection, reply);
}
