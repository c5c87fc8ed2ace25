/* A client's kernel: its memory, the kernels that share its variables, and loading a trusted one.
 */
#pragma once

#include "server/requests/client.h"
#include "server/sandbox/loaded.h"

/* A client's kernels of one source share their variables, by running in the image of the first of
 * them: their owner. A whole module is a kernel too, with nothing to launch. */
struct kernel {
    struct sandbox_kernel base;
    struct client *client; /* charged for the image and the source, as pinned memory */
    uint64_t pinned_bytes;
    struct trusted *trusted; /* null for a kernel that runs in a sandbox */
    uint32_t references;     /* its handle, and the kernels that it owns */

    /* Only of an owner that has variables, or is a whole module. */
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

/* Unpacks a compilation's outcome into a kernel with one reference, which is its own owner. Also
 * when this fails, *result may be set, and is then to be dropped. */
bool kernel_new(struct client *client, ProtobufCBinaryData outcome, struct kernel **result,
                struct error *error);
/* The client's owner for that packed source whose image has this kernel too; or null. */
struct kernel *kernel_find_owner(const struct kernel *kernel, ProtobufCBinaryData source);
/* A new kernel takes one of these two. */
void kernel_set_owner(struct kernel *kernel, struct kernel *owner);
bool kernel_become_owner(struct kernel *kernel, ProtobufCBinaryData source, struct error *error);
void kernel_drop(void *object);
/* Frees the client's owners that have no reference, but for the `keep` newest with changes. */
void kernel_free_unused_owners(struct client *client, size_t keep);

/* Both with the device drained. The first also loads the kernel's owner. */
bool kernel_load_trusted(struct kernel *kernel, struct error *error);
void kernel_unload_released(struct backend *backend);
