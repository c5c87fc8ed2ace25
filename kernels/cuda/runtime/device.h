/* What the files of the CUDA backend share: the open device, and the families that run steps. */
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/slicing.h"
#include "proto/util.h"

/* A process opens one at a time, so a family may keep what its warm-up makes in statics. */
struct cuda_backend {
    struct backend base;
    CUdevice device;
    struct cudaDeviceProp properties;
    cudaStream_t streams[QUEUE_COUNT];
    bool bare;
    bool may_overlap;           /* the built-in kernels were compiled to: see overlap.cuh */
    double device_bytes_per_ns; /* of a kernel that only moves memory */
    uint32_t host_bytes_per_ns; /* across the bus */
    uint32_t f64_cost;          /* of an operation, where f32's is 1: on Hopper, 3 */

    cudaStream_t clearing; /* overtakes every queue */
    CUresult lost;         /* the first failure of a call that has no caller to tell */

    struct marks *marks;
    struct express *express;
    struct fused *fused;
};

static inline struct cuda_backend *cuda_of(struct backend *backend) {
    return (struct cuda_backend *)backend;
}

/* True for success. Otherwise the error reads "cannot ACTION: CUDA's reason". */
bool runtime_ok(cudaError_t result, const char *action, struct error *error);
bool driver_ok(CUresult result, const char *action, struct error *error);

/* Loads every kernel of the .cu file that holds `kernel`. Loading one at
 * its first launch would wait for all running kernels. */
bool load_kernels_beside(const void *kernel, struct error *error);

/* For a built-in kernel that calls wait_for_last_kernel. */
bool launch_overlapping(const struct cuda_backend *cuda, cudaLaunchConfig_t config,
                        const void *kernel, void **parameters, struct error *error);

/* The time to move so many bytes, reads and writes added up, and to launch. */
uint64_t estimate_ns(const struct cuda_backend *cuda, uint64_t device_bytes, uint64_t host_bytes);
/* Likewise, for bytes of one operand. */
uint64_t operand_ns(const struct cuda_backend *cuda, const struct operand *operand, uint64_t bytes);

/* For a step that is one kernel: the launch's share of `total` elements, cut at multiples of
 * `grain`, and if possible no fewer than `least_grains` of those. */
struct range take_elements(const struct prepared *prepared, const struct launch *launch,
                           uint64_t total, uint64_t grain, uint64_t least_grains);

/* The first member of each family's state for a step. */
struct cuda_prepared {
    struct prepared base;
    const struct family *family;
};

/* Runs one kind of step. `warm_up`, `close` and `forget` may be null. */
struct family {
    size_t prepared_size;
    /* At open, unless bare: loads all that `launch` will need. Open should take well under 1 s. */
    bool (*warm_up)(struct cuda_backend *cuda, struct error *error);
    /* Undoes warm_up, even one that failed or never ran. */
    void (*close)(struct cuda_backend *cuda);
    /* `prepared` is prepared_size zeroed bytes with `step` set.
     * Decides all that `launch` needs, and writes to nothing else, so any thread may call it. */
    bool (*prepare)(struct cuda_backend *cuda, struct prepared *prepared, struct error *error);
    /* The caller collects the errors of <<<...>>> launches. */
    bool (*launch)(struct cuda_backend *cuda, const struct prepared *prepared,
                   const struct launch *launch, cudaStream_t stream, struct error *error);
    /* Releases what a successful `prepare` took, but not `prepared` itself. */
    void (*forget)(struct cuda_backend *cuda, struct prepared *prepared);
};

#define STEP(kind, name, ...) extern const struct family name##_family;
#include "kernels/steps.def"
extern const struct family transpose_family, launch_family;

/* Whether transpose_family takes this map, which then only moves elements. */
bool transpose_claims(const struct map_step *map);

extern const struct search_ops cuda_search_ops;
bool search_warm_up(struct cuda_backend *cuda, struct error *error);

extern const struct user_kernel_ops cuda_user_kernel_ops;

#ifdef __cplusplus
}
#endif
