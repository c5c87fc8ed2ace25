/* The descriptor for event loops: an epoll set of the socket, whichever it now is, and an eventfd
 * for work that the socket does not show. */
#include "client/lib/descriptors.h"
#include "client/lib/job.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

void watch_forget_socket(gpuops_connection *connection) {
    if (connection->watch.epoll >= 0 && connection->channel.socket >= 0)
        epoll_ctl(connection->watch.epoll, EPOLL_CTL_DEL, connection->channel.socket, NULL);
}

/* False if the loop must not count on the socket to wake it. */
static bool watch_socket(gpuops_connection *connection) {
    struct watch *watch = &connection->watch;
    struct channel *channel = &connection->channel;
    struct epoll_event entry = {.events =
                                    channel_is_flushed(channel) ? EPOLLIN : EPOLLIN | EPOLLOUT};
    bool present = watch->epoch == connection->epoch;
    if ((!present || watch->events != entry.events) &&
        epoll_ctl(watch->epoll, present ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, channel->socket, &entry))
        return false;
    watch->epoch = connection->epoch;
    watch->events = entry.events;
    return !channel->count || channel_expect_on_socket(channel);
}

void watch_update(gpuops_connection *connection) {
    struct watch *watch = &connection->watch;
    bool has_work = (connection->channel.socket >= 0 && !watch_socket(connection)) || watch->news;
    eventfd_t count;
    if (has_work && !watch->raised)
        eventfd_write(watch->event, 1);
    else if (!has_work && watch->raised)
        eventfd_read(watch->event, &count);
    watch->raised = has_work;
}

static bool watch_open(struct watch *watch, struct error *error) {
    descriptors_begin();
    *watch = (struct watch){.epoll = epoll_create1(EPOLL_CLOEXEC),
                            .event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                            .news = watch->news};
    struct epoll_event entry = {.events = EPOLLIN};
    bool made = watch->epoll >= 0 && watch->event >= 0 &&
                !epoll_ctl(watch->epoll, EPOLL_CTL_ADD, watch->event, &entry);
    if (!made) {
        error_format(error, GPUOPS_LIMIT, "cannot make a descriptor to poll: %s", strerror(errno));
        close_fd(&watch->epoll);
        close_fd(&watch->event);
    }
    descriptors_end();
    return made;
}

int gpuops_fd(gpuops_connection *connection) {
    call_begin(connection);
    call_end(connection,
             connection->watch.epoll >= 0 || watch_open(&connection->watch, &connection->error));
    return connection->watch.epoll;
}

gpuops_status gpuops_process(gpuops_connection *connection) {
    call_begin(connection);
    connection->channel.readable = true;
    connection_pump(connection);
    bool sent = jobs_send(connection);
    connection->watch.news = !sent;
    return call_end(connection, sent);
}
