/* The reply to the request that does a job's work. */
#pragma once

#include "client/lib/job.h"

enum {
    MIN_ROOM_BYTES = 1024,
};

/* The room to offer a new result. Rounded, so that results which vary a little still give the same
 * request. */
static inline uint32_t room_for(uint64_t size) {
    uint32_t room = MIN_ROOM_BYTES;
    while (room < size && size <= DIRECT_BYTES)
        room *= 2;
    return room;
}

reply_handler job_answered;
