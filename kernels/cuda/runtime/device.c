/* Helpers for the families: errors, loading kernels, estimates and slices. */
#include "kernels/cuda/runtime/device.h"

enum {
    LAUNCH_NS = 3000,
};

bool runtime_ok(cudaError_t result, const char *action, struct error *error) {
    if (result == cudaSuccess)
        return true;
    /* Or the next launch would take the blame. */
    (void)cudaGetLastError();
    return fail(error,
                result == cudaErrorMemoryAllocation ? GPUOPS_NO_MEMORY : GPUOPS_DEVICE_FAILED,
                "cannot %s: %s", action, cudaGetErrorString(result));
}

bool driver_ok(CUresult result, const char *action, struct error *error) {
    if (result == CUDA_SUCCESS)
        return true;
    const char *reason = NULL;
    cuGetErrorString(result, &reason);
    return fail(error, result == CUDA_ERROR_OUT_OF_MEMORY ? GPUOPS_NO_MEMORY : GPUOPS_DEVICE_FAILED,
                "cannot %s: %s", action, reason ? reason : "unknown CUDA error");
}

bool load_kernels_beside(const void *kernel, struct error *error) {
    const char *action = "load the built-in kernels";
    cudaFunction_t function;
    CUmodule module;
    unsigned count;
    if (!runtime_ok(cudaGetFuncBySymbol(&function, kernel), action, error) ||
        !driver_ok(cuFuncGetModule(&module, function), action, error) ||
        !driver_ok(cuModuleGetFunctionCount(&count, module), action, error))
        return false;
    CUfunction *functions = calloc(count, sizeof *functions);
    if (!functions)
        return fail_no_memory(error);
    bool ok = driver_ok(cuModuleEnumerateFunctions(functions, count, module), action, error);
    for (unsigned i = 0; ok && i < count; i++)
        ok = driver_ok(cuFuncLoad(functions[i]), action, error);
    free(functions);
    return ok;
}

bool launch_overlapping(const struct cuda_backend *cuda, cudaLaunchConfig_t config,
                        const void *kernel, void **parameters, struct error *error) {
    config.attrs = &(cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                          .val.programmaticStreamSerializationAllowed = 1};
    config.numAttrs = cuda->may_overlap;
    return runtime_ok(cudaLaunchKernelExC(&config, kernel, parameters), "launch a kernel", error);
}

uint64_t estimate_ns(const struct cuda_backend *cuda, uint64_t device_bytes, uint64_t host_bytes) {
    return LAUNCH_NS + (uint64_t)((double)device_bytes / cuda->device_bytes_per_ns) +
           host_bytes / cuda->host_bytes_per_ns;
}

uint64_t operand_ns(const struct cuda_backend *cuda, const struct operand *operand,
                    uint64_t bytes) {
    return operand->on_host ? estimate_ns(cuda, 0, bytes) : estimate_ns(cuda, bytes, 0);
}

struct range take_elements(const struct prepared *prepared, const struct launch *launch,
                           uint64_t total, uint64_t grain, uint64_t least_grains) {
    struct stretch step = {0, prepared->estimate_ns, divide_up(total, grain), least_grains};
    struct range grains = take_units(launch->part, step);
    uint64_t first = grains.first * grain;
    return (struct range){first, MIN(grains.count * grain, total - first)};
}
