/* The daemon's side of lanes, and the turn that looks at every active connection. */
#include "server/base/counters.h"
#include "server/memory/region.h"
#include "server/net/connection.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* A quiet lane is watched for this long before its client has to ring. */
static const uint64_t LANE_LINGER_NS = 2 * MILLISECOND;
/* While every client has a core, spinning beats a wake-up for all but long jobs. */
static const uint32_t LONG_SPIN_NS = 2 * MILLISECOND;
static const uint32_t SHORT_SPIN_NS = 20 * MICROSECOND;
/* Where clients outnumber cores and all jobs are small, waking them would take most of the daemon's
 * time. So they take turns on the cores until their replies come. */
static const uint32_t SPIN_BEFORE_YIELD_NS = 3 * MICROSECOND;
static const uint32_t LEAST_YIELD_NS = 500 * MICROSECOND;
/* For longer than it takes to wake them all: or else, once they slept, they always would. */
static const uint32_t YIELD_NS_FOR_A_LANE = 6 * MICROSECOND;
static const uint32_t MOST_YIELD_NS = 4 * MILLISECOND;
/* Those on the daemon's own core would get one turn for each of its time slices, so it yields too.
 * It then keeps the core for this many times as long as the yield took, whoever took it. */
static const uint64_t KEEP_CORE_FACTOR = 4;
static const uint64_t LEAST_KEEP_CORE_NS = 100 * MICROSECOND;
/* In one turn. Each takes microseconds, and the next slice must not wait for a crowd of them. */
static const uint32_t WAKES_IN_AN_URGENT_TURN = 4;

bool lane_attach(struct transport *transport, int *fd, uint32_t layout, struct error *error) {
    struct connection *connection = CONTAINER_OF(transport, struct connection, transport);
    uint64_t size;
    if (layout != LANE_LAYOUT)
        return fail(error, GPUOPS_UNSUPPORTED, "this daemon's lanes have layout %d, not %u",
                    LANE_LAYOUT, layout);
    if (connection->lane)
        return fail(error, GPUOPS_INVALID, "the connection has a lane already");
    if (!sealed_memory_size(*fd, &size, error))
        return false;
    /* Not much more, since unmapping it may free it all on this thread. */
    if (size < sizeof(struct lane) || size > 16 * sizeof(struct lane))
        return fail(error, GPUOPS_INVALID, "a lane takes %zu bytes, not %s", sizeof(struct lane),
                    size_text(size).text);
    void *lane = mmap(NULL, sizeof(struct lane), PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (lane == MAP_FAILED)
        return fail(error, GPUOPS_NO_MEMORY, "cannot map the lane: %s", strerror(errno));
    connection->lane = lane;
    atomic_store(&connection->lane->last_taken, connection->next_id - 1);
    connection->lane_fd = *fd;
    *fd = -1;
    transport->reply_slots = connection->lane->replies;
    lane_wake_up(connection);
    return true;
}

/* False if it was awake. */
static bool wake_client(struct connection *connection) {
    _Atomic uint32_t *word = &connection->lane->client_asleep;
    list_remove(&connection->in_waking);
    if (atomic_load_explicit(word, memory_order_relaxed) == LANE_AWAKE)
        return false;
    uint32_t how = atomic_exchange(word, LANE_AWAKE);
    if (how == LANE_ON_FUTEX)
        syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
    else if (how == LANE_ON_SOCKET && !connection->outbox.bytes)
        connection_send(connection, &(struct frame_header){.flags = FRAME_DOORBELL}, NULL);
    return true;
}

void lane_detach(struct connection *connection) {
    if (!connection->lane)
        return;
    connection->net->awake_lanes -= connection->lane_awake;
    /* So that a client that spins or sleeps finds out that the socket has closed. */
    connection->must_close = true;
    atomic_fetch_add(&connection->lane->socket_writes, 1);
    wake_client(connection);
    munmap(connection->lane, sizeof(struct lane));
    close_fd(&connection->lane_fd);
}

void lane_wake_up(struct connection *connection) {
    if (!connection->lane)
        return;
    connection->heard_ns = connection->net->server->engine.now_ns;
    if (connection->lane_awake)
        return;
    connection->lane_awake = true;
    connection->net->awake_lanes++;
    atomic_store_explicit(&connection->lane->daemon_asleep, 0, memory_order_relaxed);
    connection_activate(connection);
}

/* A connection that takes no requests is woken up again when it does. */
static bool lane_fall_asleep(struct connection *connection) {
    atomic_store(&connection->lane->daemon_asleep, 1);
    atomic_thread_fence(memory_order_seq_cst);
    if (connection->reading && lane_has_request(connection))
        return false;
    connection->lane_awake = false;
    connection->net->awake_lanes--;
    return true;
}

bool lane_reply(struct connection *connection, uint32_t id, const uint8_t *reply, size_t size) {
    if (size > LANE_MESSAGE_BYTES)
        return false;
    struct lane_slot *slot = &connection->lane->replies[id % LANE_SLOTS];
    if (size && reply != slot->message)
        memcpy(slot->message, reply, size);
    atomic_store_explicit(&slot->size, (uint32_t)size, memory_order_relaxed);
    atomic_store_explicit(&slot->id, id, memory_order_release);
    if (list_is_empty(&connection->in_waking))
        list_append(&connection->net->waking, &connection->in_waking);
    lane_wake_up(connection);
    return true;
}

void lane_note_socket_write(struct connection *connection) {
    if (!connection->lane)
        return;
    atomic_fetch_add(&connection->lane->socket_writes, 1);
    /* LANE_ON_SOCKET stays: that client may have read this write already, and be asleep again. */
    uint32_t how = LANE_ON_FUTEX;
    if (atomic_compare_exchange_strong(&connection->lane->client_asleep, &how, LANE_AWAKE))
        syscall(SYS_futex, &connection->lane->client_asleep, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* On the CPU backend the cores are needed for the work itself. */
static bool has_gpu(const struct net *net) {
    return net->server->backend->device.arch[0];
}

static bool clients_yield(const struct net *net) {
    return net->awake_lanes + 1 >= net->cores && has_gpu(net) &&
           engine_allows_resident_kernel(&net->server->engine);
}

void net_share_core(struct net *net) {
    if (!net->awake_lanes || net->server->engine.now_ns < net->keeps_core_until_ns ||
        !clients_yield(net))
        return;
    uint64_t before = now_ns();
    sched_yield();
    uint64_t after = now_ns();
    net->keeps_core_until_ns = after + MAX(KEEP_CORE_FACTOR * (after - before), LEAST_KEEP_CORE_NS);
}

static void advise_on_waiting(struct connection *connection) {
    const struct net *net = connection->net;
    uint32_t spin_ns = SHORT_SPIN_NS, yield_ns = 0;
    if (!net->server->settings->spin) {
        spin_ns = 0;
    } else if (has_gpu(net) && net->awake_lanes + 1 < net->cores) {
        spin_ns = LONG_SPIN_NS;
    } else if (clients_yield(net)) {
        spin_ns = SPIN_BEFORE_YIELD_NS;
        /* Rounded, so that it seldom changes. */
        yield_ns = MIN(round_up((uint64_t)net->awake_lanes * YIELD_NS_FOR_A_LANE, LEAST_YIELD_NS),
                       MOST_YIELD_NS);
    }
    if (spin_ns == connection->spin_ns && yield_ns == connection->yield_ns)
        return;
    struct lane *lane = connection->lane;
    atomic_store_explicit(&lane->spin_ns, connection->spin_ns = spin_ns, memory_order_relaxed);
    atomic_store_explicit(&lane->yield_ns, connection->yield_ns = yield_ns, memory_order_relaxed);
}

bool lane_take_request(struct connection *connection) {
    struct lane *lane = connection->lane;
    struct lane_slot *slot = &lane->requests[connection->next_id % LANE_SLOTS];
    uint32_t size = atomic_load_explicit(&slot->size, memory_order_relaxed);
    if (size > LANE_MESSAGE_BYTES) {
        struct error why;
        error_format(&why, GPUOPS_PROTOCOL, "a message of %u bytes cannot be in a lane's slot",
                     size);
        connection_close(connection, &why);
        return false;
    }
    /* The client may go on writing to the slot, so only this copy is ever read. */
    uint8_t message[LANE_MESSAGE_BYTES];
    memcpy(message, slot->message, opaque_size(size));
    atomic_signal_fence(memory_order_seq_cst);

    advise_on_waiting(connection);
    counters.lane_requests++;
    return connection_deliver(connection, ROUTE_LANE, message, size, -1);
}

/* True if something happened. The connection may be gone afterwards. */
static bool look_at(struct connection *connection, uint64_t now) {
    if (connection->must_attend) {
        connection_attend(connection);
        return true;
    }
    if (connection->reading && lane_has_request(connection)) {
        if (connection_takes_requests(connection))
            lane_take_request(connection);
        else
            connection_attend(connection);
        return true;
    }
    if (!connection->lane_awake ||
        (now - connection->heard_ns > LANE_LINGER_NS && lane_fall_asleep(connection)))
        list_remove(&connection->in_active);
    return false;
}

/* A new request is in its client's cache. So all are asked for at once, and the waits overlap. */
static void prefetch_requests(const struct net *net) {
    LIST_FOR_EACH (struct connection, connection, &net->active, in_active)
        if (connection->lane)
            __builtin_prefetch(&connection->lane->requests[connection->next_id % LANE_SLOTS]);
}

bool net_turn(struct net *net) {
    prefetch_requests(net);
    bool any = net->had_socket_event;
    net->had_socket_event = false;
    /* One fence for all the replies since the last turn, before asking who sleeps. */
    if (!list_is_empty(&net->waking))
        atomic_thread_fence(memory_order_seq_cst);
    uint32_t wakes = !list_is_empty(&net->waking) && engine_is_urgent(&net->server->engine)
                         ? WAKES_IN_AN_URGENT_TURN
                         : UINT32_MAX;
    while (wakes && !list_is_empty(&net->waking))
        wakes -= wake_client(LIST_FIRST(&net->waking, struct connection, in_waking));
    uint64_t now = net->server->engine.now_ns;
    LIST_FOR_EACH (struct connection, connection, &net->active, in_active)
        any |= look_at(connection, now);
    return any;
}

bool net_prepare_to_sleep(struct net *net) {
    if (!list_is_empty(&net->waking))
        return false;
    LIST_FOR_EACH (struct connection, connection, &net->active, in_active) {
        if (connection->must_attend || (connection->lane_awake && !lane_fall_asleep(connection)))
            return false;
        list_remove(&connection->in_active);
    }
    return true;
}
