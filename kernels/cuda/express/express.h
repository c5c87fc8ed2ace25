/* What the host and the express workers share. A worker is a block that interprets small maps.
 *
 * Each worker has a ring of packets in host memory: a header word, then a word for each
 * instruction. It polls the first EXPRESS_POLLED_WORDS of its next packet, so the read that finds
 * a short job also fetches it. Those words may arrive in any order, so each carries the lap of the
 * ring in which it was written.
 *
 * A worker's status counts its finished jobs, and its last write says that it has left. Only then
 * does the host start it again, at that count: so a job runs once, whenever it was posted. */
#pragma once

#include "kernels/cuda/formula/words.h"
#include "kernels/cuda/runtime/core.h"

enum {
    EXPRESS_WORKERS = 16,
    EXPRESS_THREADS = 256,
    EXPRESS_RING = 32,
    EXPRESS_POLLED_WORDS = 8,
    EXPRESS_PACKET_WORDS = 72,
    EXPRESS_REGISTERS = 5,
    /* Beyond this, a launch of many blocks is the quicker. */
    EXPRESS_MAX_PACKS = 8 * EXPRESS_THREADS,
    /* Resident workers leave after one to two of these without a job for any of them. */
    EXPRESS_QUIET_NS = 500000,
};

struct express_board {
    struct word rings[EXPRESS_WORKERS][EXPRESS_RING][EXPRESS_PACKET_WORDS];
    /* Each has a line to itself, because reads of one line would wait for one another. */
    struct {
        struct word leave; /* its `code` is 1 to send the worker away */
        char padding[128 - sizeof(struct word)];
    } stop_flags[EXPRESS_WORKERS];
    /* Twice the count of finished jobs, plus 1 once the worker has left. */
    uint32_t status[EXPRESS_WORKERS];
};

/* Job counts wrap at the 31 bits that a status has for them. */
#define EXPRESS_COUNT_MASK 0x7fffffffU

/* Never 0, which a word has before the first lap and while it is being written. */
SCALAR_INLINE uint32_t lap_of(uint32_t job) {
    return job / EXPRESS_RING % 8 + 1;
}

struct express_launch {
    struct express_board *board;
    bool resident;
    /* For each block. It leaves at job `end` unless it is resident. */
    struct {
        uint32_t worker, first, end;
    } ranges[EXPRESS_WORKERS];
};

/* A post adds this entry of the job's buffers to the word's value: an address or a constant. */
struct patch {
    uint16_t word, buffer;
};

/* A step encoded at prepare. */
struct packet {
    uint32_t word_count, patch_count;
    struct patch *patches;
    struct word words[];
};

/* The kernel, whose parameter is an express_launch. */
#ifdef __cplusplus
extern "C"
#endif
    const void *
    express_kernel(void);
