/* Checks a launch's arguments against the kernel's signature, and lays them out. */
#pragma once

#include "server/requests/request.h"
#include "server/sandbox/loaded.h"

/* Data that came in the message. All of a launch's goes to the device as one block. */
struct inline_part {
    const void *data; /* null for zeroes */
    uint64_t offset, size;
    Gpuops__Value *reply; /* where it goes back to; or null */
};

struct bound_launch {
    struct arguments arguments;
    struct inline_part *parts;
    uint32_t part_count;
    struct buffer *block;
    uint64_t block_bytes, returned_bytes; /* what goes back is within the first `returned_bytes` */
};

/* Checks a Launch against the kernel's signature, and binds its arrays. See
 * request_restart_or_fail. */
bool launch_bind(struct request *request, const struct sandbox_kernel *kernel,
                 struct bound_launch *bound);
