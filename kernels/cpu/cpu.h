/* Inside the CPU backend: how work is put on a queue and spread over the worker threads.
 *
 * A queue runs its tasks in order, each seeing the writes of the last. The parts of one task run in
 * any order on any workers. OpenBLAS has no threads of its own, so a part may call it. */
#pragma once

#include "kernels/backend.h"
#include "proto/util.h"

enum {
    /* Each worker's own memory, on a 64-byte boundary. It keeps nothing from part to part. */
    WORKSPACE_BYTES = 4 << 20,
    /* What a part should take: workers choose among the queues only between parts. */
    PART_NS = 200000,
};

/* Compiles a function for wider vectors too, and picks one when the module loads. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

typedef void part_function(const void *arguments, uint64_t part, void *workspace);

/* Queues a task of `part_count` parts, at least one, with its own copy of `arguments`, on an 8-byte
 * boundary. The backend's `mark` and `passed` tell when it has ended. */
bool cpu_submit(struct backend *backend, enum queue queue, part_function *function,
                uint64_t part_count, const void *arguments, size_t size, struct error *error);

/* How many parts of one task can run at once. */
uint32_t cpu_worker_count(const struct backend *backend);

extern const struct search_ops cpu_search_ops;
