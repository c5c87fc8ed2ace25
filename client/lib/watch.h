/* The descriptor for event loops: an epoll set of the socket, whichever it now is, an eventfd for
 * work that the socket does not show, and a timer for the next attempt to connect. */
#pragma once

#include "client/lib/channel.h"

struct watch {
    int epoll, event, timer;
    uint32_t events;   /* of the socket; 0 while it is not in the set */
    uint64_t timer_at; /* 0 while the timer is off */
    bool news;         /* a job has ended since gpuops_process */
    bool raised;
};

#define WATCH_CLOSED ((struct watch){.epoll = -1, .event = -1, .timer = -1})

bool watch_open(struct watch *watch, struct error *error);
/* System calls only, and with the descriptors locked. */
void watch_close(struct watch *watch);
/* Makes the descriptor readable as soon as there is work, and at `wake_at` unless that is 0. */
void watch_update(struct watch *watch, struct channel *channel, uint64_t wake_at);
/* Before the socket is closed. */
void watch_forget_socket(struct watch *watch, const struct channel *channel);
