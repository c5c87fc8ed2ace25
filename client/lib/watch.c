/* Keeps the descriptor for event loops readable exactly when there is work. */
#include "client/lib/watch.h"

#include "client/lib/descriptors.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

static bool add(const struct watch *watch, int descriptor) {
    return descriptor >= 0 && !epoll_ctl(watch->epoll, EPOLL_CTL_ADD, descriptor,
                                         &(struct epoll_event){.events = EPOLLIN});
}

bool watch_open(struct watch *watch, struct error *error) {
    descriptors_begin();
    bool made =
        (watch->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
        add(watch, watch->event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) &&
        add(watch, watch->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (!made) {
        error_format(error, GPUOPS_LIMIT, "cannot make a descriptor to poll: %s", strerror(errno));
        watch_close(watch);
    }
    descriptors_end();
    return made;
}

void watch_close(struct watch *watch) {
    close_fd(&watch->epoll);
    close_fd(&watch->event);
    close_fd(&watch->timer);
    watch->events = watch->timer_at = 0;
    watch->raised = false;
}

void watch_forget_socket(struct watch *watch, const struct channel *channel) {
    if (watch->events)
        epoll_ctl(watch->epoll, EPOLL_CTL_DEL, channel->socket, NULL);
    watch->events = 0;
}

/* False if the loop must not count on the socket to wake it. */
static bool watch_socket(struct watch *watch, struct channel *channel) {
    struct epoll_event entry = {.events =
                                    channel_awaits_room(channel) ? EPOLLIN | EPOLLOUT : EPOLLIN};
    if (watch->events != entry.events &&
        epoll_ctl(watch->epoll, watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, channel->socket,
                  &entry))
        return false;
    watch->events = entry.events;
    return !channel->count || channel_expect_on_socket(channel);
}

void watch_update(struct watch *watch, struct channel *channel, uint64_t wake_at) {
    bool has_work = (channel->socket >= 0 && !watch_socket(watch, channel)) || watch->news;
    eventfd_t count;
    if (has_work && !watch->raised)
        eventfd_write(watch->event, 1);
    else if (!has_work && watch->raised)
        eventfd_read(watch->event, &count);
    watch->raised = has_work;

    if (channel->backs_off)
        wake_at = MIN(wake_at ? wake_at : UINT64_MAX, now_ns() + BACK_OFF_NS);
    /* Setting the timer also clears an expiry. */
    if (wake_at != watch->timer_at)
        timerfd_settime(watch->timer, TFD_TIMER_ABSTIME,
                        &(struct itimerspec){.it_value = timespec_of(wake_at)}, NULL);
    watch->timer_at = wake_at;
}
