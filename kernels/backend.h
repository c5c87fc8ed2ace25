/* What the daemon asks of a device. A backend knows no client, uid or protobuf.
 *
 * One thread makes every call but those marked "any thread". None waits for the device, except
 * those marked "drained", which would stall everyone: they are made only while nothing is queued
 * and express_stop says so. */
#pragma once

#include "kernels/step.h"
#include "proto/error.h"

enum {
    SLAB_GRAIN = 2 << 20,
    /* Host memory is mapped at a multiple of this, and registered in pieces of it. */
    HOST_PIECE_BYTES = 4 << 20,
    /* What a slice of a large step should take on the device. */
    SLICE_NS = 2000000,
    /* A step that blocks is refused if one of its calls is estimated at more. */
    MAX_LIBRARY_CALL_SECONDS = 30,
};

/* A queue runs its launches in order. */
enum queue {
    QUEUE_QUICK, /* short jobs, which overtake the others on the device */
    QUEUE_BULK,
    QUEUE_SEARCH,
    QUEUE_LIBRARY, /* for the steps that block, and no others */
    QUEUE_BATCH,   /* the first of several, since a batch of small steps does not fill the device */
    QUEUE_COUNT = QUEUE_BATCH + 4,
};

struct launch_graph;

struct device_info {
    char name[96];
    char uuid[48];
    char arch[16]; /* "sm_90"; empty on the CPU */
    uint64_t memory_bytes;
};

struct backend {
    const struct backend_ops *ops;
    struct device_info device;
};

/* A step made ready to launch. A backend embeds this in its own state for the step. */
struct prepared {
    const struct step *step; /* the caller's, and outlives this */
    uint64_t scratch_bytes;  /* the same memory for all of a run's launches */
    uint64_t estimate_ns;    /* of the whole step */
    bool fusable;            /* fused_source has something to say about it */
    /* Null, or this step and the rest of its group as one. That is fusable, and may be launched in
     * their place while it is fused. It is forgotten with this step. */
    struct prepared *group;
};

/* The buffer that only a plan's own steps read and write. */
struct temporary_buffer {
    uint32_t buffer;
    uint64_t bytes;
};

#define NO_TEMPORARIES ((struct temporary_buffer){UINT32_MAX, 0})

/* A part of a step, as a range of its estimated time: from 0 to estimate_ns is all of it. */
struct interval {
    uint64_t begin_ns, end_ns;
};

struct launch {
    enum queue queue;
    /* Parts are launched in order on one queue, maybe with others' work in between. The backend
     * moves the end on to where it can cut the step. No result depends on where that is. If the
     * launch would block, it moves the end back to the beginning, for a later turn to try again. */
    struct interval *part;
    const uint64_t *buffers;
    uint64_t scratch; /* a multiple of 256; its contents are arbitrary before the first part */
    struct step_report *report;
};

static inline void *operand_pointer(const struct operand *operand, const uint64_t *buffers) {
    return (void *)(uintptr_t)(buffers[operand->buffer] + (uint64_t)operand->offset);
}

struct backend_ops {
    const char *name;
    /* `device` is a number in nvidia-smi's order, a UUID, or null for the first. A `bare` backend
     * loads no built-in kernel: it is for memory and users' kernels alone. */
    bool (*open)(const char *device, bool bare, struct backend **backend, struct error *error);
    void (*close)(struct backend *backend);
    void (*enter_thread)(struct backend *backend); /* may be null: see backend_enter_thread */
    uint64_t (*free_bytes)(struct backend *backend);

    /* Memory. Sizes and addresses are multiples of SLAB_GRAIN. A slab lives while it is mapped,
     * undestroyed, or any process holds a descriptor of it. A new one is not cleared.
     * Any thread may clear, unmap, destroy and unreserve. */
    bool (*reserve)(struct backend *backend, uint64_t size, uint64_t *address, struct error *error);
    void (*unreserve)(struct backend *backend, uint64_t address, uint64_t size);
    bool (*slab_create)(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error);
    /* Gives a new close-on-exec descriptor. slab_import leaves its descriptor open. */
    bool (*slab_export)(struct backend *backend, uint64_t slab, int *fd, struct error *error);
    bool (*slab_import)(struct backend *backend, int fd, uint64_t *slab, struct error *error);
    void (*slab_destroy)(struct backend *backend, uint64_t slab);
    bool (*map)(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error);
    void (*unmap)(struct backend *backend, uint64_t address, uint64_t size);
    /* Zeroes a slab that was just made and mapped, ahead of all queues, and waits for that. It may
     * find only now that there is no room for it. */
    bool (*clear)(struct backend *backend, uint64_t slab, uint64_t address, uint64_t size,
                  struct error *error);
    /* Afterwards steps reach the memory at its host address. */
    bool (*host_register)(struct backend *backend, void *memory, size_t size, struct error *error);
    void (*host_unregister)(struct backend *backend, void *memory); /* drained */

    /* Steps, all but STEP_SEARCH. `prepare` decides all that `launch` needs and changes nothing
     * shared, so another thread may call it. */
    bool (*prepare)(struct backend *backend, const struct step *step, struct prepared **prepared,
                    struct error *error);
    void (*forget)(struct backend *backend, struct prepared *prepared);
    /* Nothing that `launch` points to is needed after the call; `prepared` stays until it ends. */
    bool (*launch)(struct backend *backend, const struct prepared *prepared,
                   const struct launch *launch, struct error *error);
    /* Marks the end of what is on the queue. A queue's marks count from 1. */
    uint64_t (*mark)(struct backend *backend, enum queue queue);
    /* The last mark that the device has passed, with its writes visible. Costs a memory read. */
    uint64_t (*passed)(struct backend *backend, enum queue queue);
    /* False after a fatal (sticky) error, from which no mark is passed. May cost microseconds. */
    bool (*check)(struct backend *backend, struct error *error);

    /* Express: whole small plans, of any clients, that share a launch or a resident kernel. The
     * backend has its own memory for their temporaries and scratch. It may read first all buffers
     * in host memory that no step writes.
     *
     * Any thread. Borrows the steps, and gives memory for the caller to free; or null, and in
     * `obstacle` a constant text that says why not. */
    struct express_plan *(*express_prepare)(struct backend *backend, struct prepared *const *steps,
                                            size_t count, struct temporary_buffer temporaries,
                                            const char **obstacle);
    /* Plans end in any order, and `buffers` is borrowed until then. A post is refused only while
     * too many are unfinished. */
    bool (*express_post)(struct backend *backend, const struct express_plan *plan,
                         const uint64_t *buffers, void *cookie);
    /* Called every turn while any is unfinished: starts what was posted, and gives the cookies of
     * those that have ended. A kernel may stay resident only while `may_stay`. */
    size_t (*express_poll)(struct backend *backend, bool may_stay, void **cookies, size_t capacity);
    /* Tells a resident kernel to leave. True once none is running. */
    bool (*express_stop)(struct backend *backend);

    /* The fused tier, null where there is none. Steps that differ only in sizes and constants have
     * one source, and `launch` uses its kernel as soon as it is loaded. */
    bool (*is_fused)(struct backend *backend, const struct prepared *prepared);
    /* Given the steps of a group (group.h), sets the first one's `group` if it can. */
    void (*prepare_group)(struct backend *backend, struct prepared *const *steps);
    /* Self-contained CUDA C, to be compiled with --fmad=false. The caller frees it. */
    char *(*fused_source)(struct backend *backend, const struct prepared *prepared);
    /* Drained. `source` names the kernel. It may unload the least recently used one. */
    bool (*load_fused)(struct backend *backend, const char *source, const void *cubin, size_t size,
                       struct error *error);

    /* Graphs, null where there are none. What is launched on the queue from graph_begin to
     * graph_end does not run, but is recorded with all its addresses and constants. */
    bool (*graph_begin)(struct backend *backend, enum queue queue);
    struct launch_graph *(*graph_end)(struct backend *backend, enum queue queue); /* may be null */
    /* Once before its launches. It is slow, and any thread may call it. */
    bool (*graph_finish)(struct backend *backend, struct launch_graph *graph);
    /* False, with nothing launched, if the graph no longer works, as after load_fused's unload. */
    bool (*graph_launch)(struct backend *backend, struct launch_graph *graph, enum queue queue);
    void (*graph_free)(struct backend *backend, struct launch_graph *graph);

    const struct search_ops *search;           /* search.h */
    const struct user_kernel_ops *user_kernel; /* user_kernel.h; null on the CPU */
};

/* For a thread other than the one that opened the backend, before its other calls. */
static inline void backend_enter_thread(struct backend *backend) {
    if (backend->ops->enter_thread)
        backend->ops->enter_thread(backend);
}

/* Each backend is a module, gpuops-NAME.so, that exports `const struct backend_ops gpuops_backend`.
 * So the daemon starts on a machine with no driver, and a sandbox loads no BLAS. */
bool backend_open(const char *name, const char *device, bool bare, struct backend **backend,
                  struct error *error);

/* A symbol of the module gpuops-NAME.so, which is loaded at the first call and stays. A backend
 * keeps each library that few programs need behind such a module. Any thread may call this. */
const void *module_symbol(const char *name, const char *symbol, struct error *error);
/* Refuses a call that is estimated at more than MAX_LIBRARY_CALL_SECONDS. */
bool check_library_call(double ns, struct error *error);

/* Where gpuops keeps `file` (a module or a helper program), found from this program's own path. */
bool private_path(const char *file, char *path, size_t size);
