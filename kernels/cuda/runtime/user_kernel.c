/* Loads and launches users' kernels, in a sandbox or, for trusted ones, in the daemon. */
#include "kernels/user_kernel.h"

#include "kernels/cuda/runtime/device.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <string.h>

enum {
    /* Measured on an H100. A context also takes a stack for each thread that can be resident. */
    CONTEXT_BYTES = 264 << 20,
    DEFAULT_STACK_BYTES = 1024,
    /* Nothing is known of the time, and this keeps a kernel off the queue of short jobs. */
    TRUSTED_ESTIMATE_NS = SLICE_NS / 8,
    NAP_NS = 50000,
};

struct user_kernel {
    CUmodule module;
    CUfunction function;
    bool owns_module, cooperative;
    int max_threads, max_shared_bytes;
    uint32_t parameter_count;
    uint32_t parameter_sizes[MAX_ARGUMENTS];
};

static uint64_t context_bytes(struct backend *backend, uint32_t stack_bytes) {
    const struct cudaDeviceProp *device = &cuda_of(backend)->properties;
    uint64_t threads = (uint64_t)device->multiProcessorCount * device->maxThreadsPerMultiProcessor;
    return CONTEXT_BYTES + threads * MAX(stack_bytes, (uint32_t)DEFAULT_STACK_BYTES);
}

static void unload(struct backend *backend, struct user_kernel *kernel) {
    (void)backend;
    if (kernel->owns_module)
        cuModuleUnload(kernel->module);
    free(kernel);
}

static bool load_module(struct backend *backend, const void *cubin, CUmodule *module,
                        struct error *error) {
    CUresult result = cuModuleLoadData(module, cubin);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU)
        return fail(error, GPUOPS_INVALID, "the cubin is for another GPU: compile it for %s",
                    backend->device.arch);
    if (driver_ok(result, "load the kernel", error))
        return true;
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        error->status = GPUOPS_INVALID;
    return false;
}

static bool check_parameters(const struct user_kernel *kernel, struct error *error) {
    for (uint32_t i = 0; i <= kernel->parameter_count; i++) {
        size_t offset, size = 0;
        cuFuncGetParamInfo(kernel->function, i, &offset, &size);
        if (size != (i < kernel->parameter_count ? kernel->parameter_sizes[i] : 0))
            return fail(error, GPUOPS_INVALID,
                        "the cubin and the driver disagree on the size of parameter %u", i + 1);
    }
    return true;
}

static bool find_limits(struct cuda_backend *cuda, struct user_kernel *kernel,
                        struct error *error) {
    const char *action = "prepare the kernel";
    int static_bytes;
    if (!driver_ok(cuFuncLoad(kernel->function), action, error) ||
        !driver_ok(cuFuncGetAttribute(&kernel->max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                                      kernel->function),
                   action, error) ||
        !driver_ok(cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                                      kernel->function),
                   action, error))
        return false;
    kernel->max_shared_bytes = (int)cuda->properties.sharedMemPerBlockOptin - static_bytes;
    return driver_ok(cuFuncSetAttribute(kernel->function,
                                        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        kernel->max_shared_bytes),
                     action, error);
}

static bool find_function(struct cuda_backend *cuda, const char *symbol, struct user_kernel *kernel,
                          struct error *error) {
    return driver_ok(cuModuleGetFunction(&kernel->function, kernel->module, symbol),
                     "find the kernel", error) &&
           find_limits(cuda, kernel, error) && check_parameters(kernel, error);
}

static bool load(struct backend *backend, const struct kernel_image *image,
                 struct user_kernel **loaded, struct error *error) {
    struct user_kernel *kernel = calloc(1, sizeof *kernel);
    if (!kernel)
        return fail_no_memory(error);
    kernel->cooperative = image->cooperative;
    kernel->parameter_count = image->parameter_count;
    memcpy(kernel->parameter_sizes, image->parameter_sizes,
           image->parameter_count * sizeof *image->parameter_sizes);
    if (image->owner)
        kernel->module = image->owner->module;
    else
        kernel->owns_module = load_module(backend, image->cubin, &kernel->module, error);
    if (!(image->owner || kernel->owns_module) ||
        (*image->symbol && !find_function(cuda_of(backend), image->symbol, kernel, error))) {
        unload(backend, kernel);
        return false;
    }
    *loaded = kernel;
    return true;
}

/* For all of these the driver says no more than "invalid argument". */
static bool check_geometry(const struct cudaDeviceProp *device, const struct kernel_launch *launch,
                           struct error *error) {
    const struct geometry *geometry = &launch->geometry;
    uint64_t threads = 1;
    for (int axis = 0; axis < 3; axis++) {
        if (geometry->grid[axis] > (uint32_t)device->maxGridSize[axis])
            return fail(error, GPUOPS_INVALID, "the grid's %c is %u, over this GPU's limit of %d",
                        'x' + axis, geometry->grid[axis], device->maxGridSize[axis]);
        if (geometry->block[axis] > (uint32_t)device->maxThreadsDim[axis])
            return fail(error, GPUOPS_INVALID, "the block's %c is %u, over this GPU's limit of %d",
                        'x' + axis, geometry->block[axis], device->maxThreadsDim[axis]);
        threads *= geometry->block[axis];
    }
    if (threads > (uint64_t)launch->kernel->max_threads)
        return fail(error, GPUOPS_INVALID,
                    "the block has %" PRIu64 " threads, over this kernel's limit of %d", threads,
                    launch->kernel->max_threads);
    if (geometry->shared_bytes > (uint32_t)launch->kernel->max_shared_bytes)
        return fail(error, GPUOPS_INVALID,
                    "%u bytes of dynamic shared memory are over this kernel's limit of %d",
                    geometry->shared_bytes, launch->kernel->max_shared_bytes);
    return true;
}

/* Fails unless the variable has at least `size` bytes. */
static bool find_variable(CUmodule module, const char *symbol, uint64_t size, CUdeviceptr *address,
                          struct error *error) {
    size_t room;
    return driver_ok(cuModuleGetGlobal(address, &room, module, symbol), "find a variable", error) &&
           (size <= room ||
            fail(error, GPUOPS_INVALID, "a symbol has room for only %zu bytes", room));
}

static bool copy_variable(struct backend *backend, struct user_kernel *kernel,
                          const struct variable_copy *copy, struct error *error) {
    const char *action = "copy a variable";
    CUstream stream = cuda_of(backend)->streams[QUEUE_BULK];
    CUdeviceptr device, host = (uintptr_t)copy->memory;
    if (!find_variable(kernel->module, copy->symbol, copy->offset + copy->size, &device, error))
        return false;
    device += copy->offset;
    return driver_ok(copy->to_device ? cuMemcpyAsync(device, host, copy->size, stream)
                                     : cuMemcpyAsync(host, device, copy->size, stream),
                     action, error) &&
           driver_ok(cuStreamSynchronize(stream), action, error);
}

static bool apply_setting(CUmodule module, const struct kernel_setting *setting, CUstream stream,
                          struct error *error) {
    CUdeviceptr variable;
    if (!find_variable(module, setting->symbol, setting->size, &variable, error))
        return false;
    /* One copy cannot span two pieces of host memory. */
    for (uint64_t done = 0, size; done < setting->size; done += size) {
        uint64_t array = setting->address + done;
        size = MIN(setting->size - done, HOST_PIECE_BYTES - array % HOST_PIECE_BYTES);
        CUresult result = setting->is_read ? cuMemcpyAsync(array, variable + done, size, stream)
                                           : cuMemcpyAsync(variable + done, array, size, stream);
        if (!driver_ok(result, setting->is_read ? "read a variable" : "set a symbol", error))
            return false;
    }
    return true;
}

static bool start(struct cuda_backend *cuda, const struct kernel_launch *launch, CUstream stream,
                  struct error *error) {
    const struct user_kernel *kernel = launch->kernel;
    /* First, since the daemon takes them for set even if the launch is refused. */
    for (uint32_t i = 0; i < launch->setting_count; i++)
        if (!apply_setting(kernel->module, &launch->settings[i], stream, error))
            return false;
    if (launch->settings_only)
        return true;
    if (!check_geometry(&cuda->properties, launch, error))
        return false;
    void *parameters[MAX_ARGUMENTS];
    for (uint32_t i = 0, at = 0; i < kernel->parameter_count; at += kernel->parameter_sizes[i++])
        parameters[i] = (void *)(launch->parameters + at);

    const uint32_t *grid = launch->geometry.grid, *block = launch->geometry.block;
    uint32_t shared = launch->geometry.shared_bytes;
    CUresult result = CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
    if (kernel->cooperative)
        result = cuLaunchCooperativeKernel(kernel->function, grid[0], grid[1], grid[2], block[0],
                                           block[1], block[2], shared, stream, parameters);
    /* Such a kernel may well never synchronise its grid. If it does, it traps. */
    if (result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)
        result = cuLaunchKernel(kernel->function, grid[0], grid[1], grid[2], block[0], block[1],
                                block[2], shared, stream, parameters, NULL);
    if (driver_ok(result, "launch the kernel", error))
        return true;
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        error->status = GPUOPS_INVALID;
    return false;
}

static bool explain_fault(CUresult result, struct error *error) {
    const char *name = "an unknown error", *reason = name;
    cuGetErrorName(result, &name);
    cuGetErrorString(result, &reason);
    if (result == CUDA_ERROR_LAUNCH_FAILED)
        reason = "it trapped, or raised an exception";
    return fail(error, GPUOPS_KERNEL_FAULT, "the kernel failed: %s (%s)", reason, name);
}

static bool check(struct backend *backend, const struct kernel_launch *launch,
                  struct error *error) {
    return check_geometry(&cuda_of(backend)->properties, launch, error);
}

static bool start_in_sandbox(struct backend *backend, const struct kernel_launch *launch,
                             struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    return start(cuda, launch, cuda->streams[QUEUE_BULK], error);
}

static bool wait_in_sandbox(struct backend *backend, uint64_t spin_ns, struct error *error) {
    CUstream stream = cuda_of(backend)->streams[QUEUE_BULK];
    uint64_t started_ns = now_ns();
    while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY)
        if (now_ns() - started_ns > spin_ns)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    /* This is what makes the driver print. */
    CUresult result = cuStreamSynchronize(stream);
    return result == CUDA_SUCCESS || explain_fault(result, error);
}

const struct user_kernel_ops cuda_user_kernel_ops = {
    .context_bytes = context_bytes,
    .load = load,
    .unload = unload,
    .check = check,
    .start = start_in_sandbox,
    .wait = wait_in_sandbox,
    .copy_variable = copy_variable,
};

static bool prepare_trusted(struct cuda_backend *cuda, struct prepared *prepared,
                            struct error *error) {
    (void)cuda, (void)error;
    prepared->estimate_ns = TRUSTED_ESTIMATE_NS;
    return true;
}

static bool launch_trusted(struct cuda_backend *cuda, const struct prepared *prepared,
                           const struct launch *launch, cudaStream_t stream, struct error *error) {
    launch->part->end_ns = prepared->estimate_ns;
    return start(cuda, prepared->step->launch, stream, error);
}

const struct family launch_family = {
    .prepared_size = sizeof(struct cuda_prepared),
    .prepare = prepare_trusted,
    .launch = launch_trusted,
};
