/* Users' kernels, as a backend sees them. A sandbox runs them with `start` and `wait`; the daemon
 * runs trusted ones as a STEP_LAUNCH. */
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
    const char *symbol;              /* empty to load only the image, for its variables */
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
    bool is_read; /* they are copied from the variable instead */
};

struct kernel_launch {
    struct user_kernel *kernel;
    struct geometry geometry;
    const uint8_t *parameters; /* end to end, with no padding */
    const struct kernel_setting *settings;
    uint32_t setting_count;
    bool settings_only; /* no kernel runs */
};

/* Says which launch of a sequence an error is about. */
static inline void launch_error_number(struct error *error, uint32_t index, uint32_t count) {
    if (count == 1)
        return;
    struct error cause = *error;
    error_format(error, cause.status, "launch %u of %u: %.480s", index + 1, count, cause.message);
}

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
    /* Whether the device and the kernel allow the launch's geometry. */
    bool (*check)(struct backend *backend, const struct kernel_launch *launch, struct error *error);
    /* Queues the settings and then the kernel, behind earlier launches. Even one that fails may
     * have queued something. */
    bool (*start)(struct backend *backend, const struct kernel_launch *launch, struct error *error);
    /* Waits for all that was started, without sleeping for the first `spin_ns`. What kernels print
     * goes to the standard streams. It fails only with GPUOPS_KERNEL_FAULT, a fatal (sticky) error.
     */
    bool (*wait)(struct backend *backend, uint64_t spin_ns, struct error *error);
    /* Reads or writes a variable of the kernel's image, and waits for that. No kernel is queued. */
    bool (*copy_variable)(struct backend *backend, struct user_kernel *kernel,
                          const struct variable_copy *copy, struct error *error);
};
