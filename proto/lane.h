/* A lane: a connection's messages in shared memory, so that a busy client makes no system call.
 *
 * Request number N may go in slot N % LANE_SLOTS if it fits, carries no descriptor, and the slot's
 * last request has had its reply taken. Any other goes by the socket; the numbers restore the
 * order. The reply to a request from a slot goes in the same slot of `replies` if it fits, and
 * every other reply by the socket. A slot holds protobuf, or the form of compact.h.
 *
 * To sleep, a side sets its word, fences, and looks once more. After posting, the other side
 * fences, and wakes the sleeper if it finds the word set. The daemon trusts nothing in here. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum {
    LANE_LAYOUT = 5,
    LANE_SLOTS = 16,
    LANE_MESSAGE_BYTES = 504,
    CACHE_LINE = 64,
};

struct lane_slot {
    _Alignas(CACHE_LINE) _Atomic uint32_t id; /* written last; so number 0 goes by the socket */
    _Atomic uint32_t size;
    uint8_t message[LANE_MESSAGE_BYTES];
};

enum lane_sleep {
    LANE_AWAKE = 0,
    LANE_ON_FUTEX = 1,  /* the daemon resets the word and wakes it as a shared futex */
    LANE_ON_SOCKET = 2, /* the daemon resets the word and sends a doorbell frame */
};

struct lane {
    /* The client resets this and sends a doorbell frame. */
    _Alignas(CACHE_LINE) _Atomic uint32_t daemon_asleep;
    /* How long to spin before sleeping: little or nothing when clients outnumber cores. */
    _Atomic uint32_t spin_ns;
    /* Goes up whenever the daemon has written to the socket, which a spinning client does not
     * watch. It counts as a posting. */
    _Atomic uint32_t socket_writes;
    /* After spinning, for how long to give the core to others between looks, before sleeping. */
    _Atomic uint32_t yield_ns;
    _Alignas(CACHE_LINE) _Atomic uint32_t client_asleep;
    struct lane_slot requests[LANE_SLOTS];
    struct lane_slot replies[LANE_SLOTS];
    /* The newest request that the daemon has taken, by either route. The client reads it only after
     * a crash, to learn which requests cannot have run. */
    _Alignas(CACHE_LINE) _Atomic uint32_t last_taken;
};
