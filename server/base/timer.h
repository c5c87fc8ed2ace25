/* Sets a libevent timer in the unit that everything else uses. */
#pragma once

#include "proto/util.h"

#include <event2/event.h>

/* With no memory for it, the timer goes off at once: a lost one could leave the loop asleep. */
static inline void timer_set(struct event *timer, uint64_t delay_ns) {
    uint64_t microseconds = divide_up(delay_ns, MICROSECOND);
    struct timeval delay = {(time_t)(microseconds / 1000000),
                            (suseconds_t)(microseconds % 1000000)};
    if (!evtimer_add(timer, &delay))
        return;
    event_active(timer, EV_TIMEOUT, 1);
    /* One that sets itself again would otherwise keep the loop from its sockets. */
    event_base_loopbreak(event_get_base(timer));
}
