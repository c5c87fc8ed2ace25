/* Users' kernels, as a backend sees them. A sandbox runs them with `run`; the daemon runs trusted
 * ones as a STEP_LAUNCH. */
#pragma once

#include "kernels/backend.h"

enum {
    /* Of all of a kernel's parameters: CUDA's own limit. */
    MAX_PARAMETER_BYTES = 32764,
};

/* One kernel of a loaded image. */
struct user_kernel;

struct kernel_image {
    const void *cubin;
    /* If not null, the kernel is found in this one's image instead, and shares its variables. It
     * cannot be launched once this one is unloaded. */
    struct user_kernel *owner;
    const char *symbol;
    const uint32_t *parameter_sizes; /* `load` fails unless the driver agrees */
    uint32_t parameter_count;
    bool cooperative; /* it may synchronise the whole grid */
};

struct geometry {
    uint32_t grid[3], block[3];
    uint32_t shared_bytes;
};

/* Bytes to copy to the start of a __constant__ or __device__ variable. */
struct kernel_setting {
    const char *symbol;
    uint64_t address, size;
};

struct kernel_launch {
    struct user_kernel *kernel;
    struct geometry geometry;
    const uint8_t *parameters; /* end to end, with no padding */
    const struct kernel_setting *settings;
    uint32_t setting_count;
};

/* Part of a __constant__ or __device__ variable, and ordinary memory of the same size. */
struct variable_copy {
    const char *symbol;
    uint64_t offset, size;
    void *memory;
    bool to_device;
};

struct user_kernel_ops {
    /* About how much device memory a sandbox takes, once it has run a kernel with such a stack. */
    uint64_t (*context_bytes)(struct backend *backend, uint32_t stack_bytes);
    /* Both drained. */
    bool (*load)(struct backend *backend, const struct kernel_image *image,
                 struct user_kernel **kernel, struct error *error);
    void (*unload)(struct backend *backend, struct user_kernel *kernel);
    /* Launches and waits, without sleeping for the first `spin_ns`. What the kernel prints goes to
     * the standard streams. GPUOPS_KERNEL_FAULT is a fatal (sticky) error. */
    bool (*run)(struct backend *backend, const struct kernel_launch *launch, uint64_t spin_ns,
                struct error *error);
    /* Reads or writes a variable of the kernel's image, and waits for that. No kernel is queued. */
    bool (*copy_variable)(struct backend *backend, struct user_kernel *kernel,
                          const struct variable_copy *copy, struct error *error);
};
