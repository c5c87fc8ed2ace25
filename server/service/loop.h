/* The daemon's one loop: polls while there is work, and sleeps when there is none. */
#pragma once

#include "server/net/net.h"

struct loop {
    struct server *server;
    struct net *net;
    struct event *nap;
    uint64_t worked_ns, events_ns;
};

bool loop_open(struct loop *loop, struct server *server, struct net *net, struct error *error);
void loop_close(struct loop *loop);
/* One turn. It sleeps until the next event if there has been nothing to do for a while. */
void loop_turn(struct loop *loop);
