/* Checks a launch's arguments against the kernel's signature, and lays them out. */
#pragma once

#include "server/requests/request.h"
#include "server/sandbox/loaded.h"

/* Data that came in the message. All of a request's goes to the device as one block. */
struct inline_part {
    const void *data; /* null for zeroes */
    uint64_t offset, size;
    Gpuops__Value *reply; /* where it goes back to; or null */
};

struct bound_launches {
    Gpuops__Launch *const *messages;
    struct kernel_call *calls; /* one for each message */
    uint32_t count;

    struct inline_part *parts;
    uint32_t part_count;
    struct buffer *block;
    uint64_t block_bytes, returned_bytes; /* what goes back is within the first `returned_bytes` */
};

/* Checks each message against its call's kernel, and binds its arrays. Fill in the first three
 * members, and the kernels. See request_restart_or_fail. */
bool launches_bind(struct request *request, struct bound_launches *bound);
