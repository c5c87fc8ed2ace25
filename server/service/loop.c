/* The daemon's one loop. */
#include "server/service/loop.h"

#include "server/base/timer.h"

/* Asking the kernel about sockets and timers takes as long as serving a request from a lane. */
static const uint64_t EVENTS_EVERY_NS = 15 * MICROSECOND;
/* So it waits for an idle turn, but no longer than this. */
static const uint64_t BUSY_EVENTS_EVERY_NS = 60 * MICROSECOND;
/* Longer than a slice, so that the loop never naps while the device is making progress. */
static const uint64_t GPU_SPIN_NS = 2 * SLICE_NS;
/* The CPU backend needs the cores for the work itself. */
static const uint64_t CPU_SPIN_NS = 100 * MICROSECOND;
static const uint64_t NAP_NS = 50 * MICROSECOND;

static void wake_up(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what, (void)context;
}

bool loop_open(struct loop *loop, struct server *server, struct net *net, struct error *error) {
    *loop = (struct loop){.server = server, .net = net};
    loop->nap = evtimer_new(server->events, wake_up, NULL);
    return loop->nap || fail_no_memory(error);
}

void loop_close(struct loop *loop) {
    if (loop->nap)
        event_free(loop->nap);
}

static uint64_t spin_ns(const struct server *server) {
    if (!server->settings->spin)
        return 0;
    return server->backend->device.arch[0] ? GPU_SPIN_NS : CPU_SPIN_NS;
}

void loop_turn(struct loop *loop) {
    struct server *server = loop->server;
    struct engine *engine = &server->engine;
    uint64_t now = engine->now_ns = now_ns();
    bool worked = net_turn(loop->net);
    worked |= engine_turn(engine);
    if (worked)
        loop->worked_ns = now;

    if (worked || now - loop->worked_ns < spin_ns(server) || !net_prepare_to_sleep(loop->net)) {
        bool polls_lanes = loop->net->awake_lanes || engine->express_count;
        if (polls_lanes &&
            now - loop->events_ns < (worked ? BUSY_EVENTS_EVERY_NS : EVENTS_EVERY_NS))
            return;
        loop->events_ns = now;
        event_base_loop(server->events, EVLOOP_NONBLOCK | EVLOOP_ONCE);
        net_share_core(loop->net);
        return;
    }
    if (engine_is_busy(engine))
        timer_set(loop->nap, NAP_NS);
    event_base_loop(server->events, EVLOOP_ONCE);
}
