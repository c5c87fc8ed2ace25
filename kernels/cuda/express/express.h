/* What the host and the express workers share. A worker is a block that runs whole small plans.
 *
 * Each worker has a ring of packets (packet.h) in host memory, and polls the first words of its
 * next one. Their 8-byte halves may arrive in any order, so the top bit of each says in which lap
 * of the ring it was written. The control word has the bits that those displace.
 *
 * A worker's status counts its finished jobs, and its last write says that it has left. Only then
 * does the host start it again, at that count: so a job runs once, whenever it was posted. */
#pragma once

#include "kernels/cuda/express/packet.h"
#include "kernels/cuda/runtime/core.h"

enum {
    EXPRESS_WORKERS = 16,
    EXPRESS_RING = 8,
    POLLED_HALVES = 2 * POLLED_WORDS,
    /* Resident workers leave after one to two of these without a job for any of them. */
    EXPRESS_QUIET_NS = 500000,
    /* Busy ones leave too, since a display's watchdog ends a kernel after 2 s or more. */
    EXPRESS_LIFETIME_NS = 100000000,
};

struct express_board {
    uint64_t rings[EXPRESS_WORKERS][EXPRESS_RING][2 * PACKET_WORDS];
    /* Each has a line to itself, because reads of one line would wait for one another. */
    struct {
        uint64_t leave;
        char padding[128 - sizeof(uint64_t)];
    } stop_flags[EXPRESS_WORKERS];
    /* Twice the count of finished jobs, plus 1 once the worker has left. */
    uint32_t status[EXPRESS_WORKERS];
};

/* Job counts wrap at the 31 bits that a status has for them. */
#define EXPRESS_COUNT_MASK 0x7fffffffU

#define LAP_BIT (1ULL << 63)

/* Set in the first lap, since a ring starts as zeroes. */
SCALAR_INLINE uint64_t lap_of(uint32_t job) {
    return job / EXPRESS_RING % 2 ? 0 : LAP_BIT;
}

struct express_launch {
    struct express_board *board;
    bool resident;
    /* For each block. It leaves at job `end` unless it is resident. */
    struct {
        uint32_t worker, first, end;
    } ranges[EXPRESS_WORKERS];
};

/* The most dynamic shared memory that a plan may use. */
uint32_t express_shared_limit(const struct cuda_backend *cuda);

/* The kernel, whose parameter is an express_launch. */
#ifdef __cplusplus
extern "C"
#endif
    const void *
    express_kernel(void);
