/* A client's kernel, as its handlers share it. */
#pragma once

#include "server/requests/request.h"
#include "server/sandbox/sandboxes.h"

#include <saved.pb-c.h>

struct kernels {
    struct poller poller;
    struct sandboxes *sandboxes;
    uint32_t launch_count; /* in sandboxes */
};

/* A client's kernels of one source share their variables, by running in the image of the first of
 * them: their owner. */
struct kernel {
    struct sandbox_kernel base;
    struct client *client; /* charged for the image and the source, as pinned memory */
    uint64_t pinned_bytes;
    struct trusted *trusted; /* null for a kernel that runs in a sandbox */
    uint32_t references;     /* its handle, and the kernels that it holds */

    /* Only of an owner that has variables. */
    struct kernel *next_owner;
    ProtobufCBinaryData source; /* packed */
};

static inline struct kernel *owner_of(const struct kernel *kernel) {
    return CONTAINER_OF(kernel->base.owner, struct kernel, base);
}

/* A kernel in the daemon's own context. */
struct trusted {
    struct user_kernel *loaded;
    struct trusted *next_released;
};

/* Whether this backend, and the operator's settings as they are now, let the client launch one. */
bool kernel_is_permitted(const struct client *client, bool trusted, struct error *error);

/* Gives the client a handle to a kernel that the last daemon had. The device must be drained. */
bool kernel_restore(struct client *client, const Gpuops__SavedKernel *saved, struct error *error);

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

/* Checks a Launch against the kernel's signature, and binds its arrays. See request_failed. */
bool launch_bind(struct request *request, const struct sandbox_kernel *kernel,
                 struct bound_launch *bound);
