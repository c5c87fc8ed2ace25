/* The CUDA backend's table: opening the device, and handing each step to its family. */
#include "kernels/cuda/formula/formulas.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

static const struct family *const families[] = {
#define STEP(kind, name, ...) [STEP_##kind] = &name##_family,
#include "kernels/steps.def"
    [STEP_LAUNCH] = &launch_family, [STEP_KIND_COUNT] = &transpose_family, /* has no kind of its own
                                                                            */
};

extern __attribute__((visibility("default"))) const struct backend_ops gpuops_backend;

extern const struct family biased_matmul_family;

/* As nvidia-smi prints it. */
static void format_uuid(CUdevice device, char *text) {
    CUuuid uuid = {0};
    cuDeviceGetUuid(&uuid, device);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, "%s%02x", starts_group ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
}

static bool device_matches(int number, const char *uuid, const char *wanted) {
    char digits[16];
    snprintf(digits, sizeof digits, "%d", number);
    const size_t prefix = strlen("GPU-");
    bool has_prefix = !strncasecmp(wanted, "GPU-", prefix) || !strncasecmp(wanted, "MIG-", prefix);
    return !strcmp(wanted, digits) ||
           !strcasecmp(has_prefix ? wanted + prefix : wanted, uuid + prefix);
}

static bool find_device(struct cuda_backend *cuda, const char *wanted, struct error *error) {
    /* nvidia-smi counts along the bus, where CUDA would put the fastest first. */
    setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    int count;
    if (!driver_ok(cuInit(0), "start CUDA", error) ||
        !driver_ok(cuDeviceGetCount(&count), "list the GPUs", error))
        return false;
    for (int number = 0; number < count; number++) {
        if (!driver_ok(cuDeviceGet(&cuda->device, number), "list the GPUs", error))
            return false;
        format_uuid(cuda->device, cuda->base.device.uuid);
        if (device_matches(number, cuda->base.device.uuid, wanted))
            return runtime_ok(cudaSetDevice(number), "open the GPU", error) &&
                   runtime_ok(cudaGetDeviceProperties(&cuda->properties, number),
                              "read the GPU's properties", error);
    }
    return fail(error, GPUOPS_NOT_FOUND,
                "there is no GPU '%.64s' among the %d that CUDA sees: give a number or a UUID from "
                "nvidia-smi -L",
                wanted, count);
}

static int attribute(const struct cuda_backend *cuda, CUdevice_attribute which) {
    int value = 0;
    cuDeviceGetAttribute(&value, which, cuda->device);
    return value;
}

static bool describe_device(struct cuda_backend *cuda, struct error *error) {
    struct device_info *info = &cuda->base.device;
    snprintf(info->name, sizeof info->name, "%.95s", cuda->properties.name);
    snprintf(info->arch, sizeof info->arch, "sm_%d%d", cuda->properties.major,
             cuda->properties.minor);
    info->memory_bytes = cuda->properties.totalGlobalMem;

    /* Two transfers in each cycle, of which a kernel gets nine in ten. */
    double gigahertz = attribute(cuda, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e6;
    cuda->device_bytes_per_ns = MAX(0.9 * 2 * gigahertz * cuda->properties.memoryBusWidth / 8, 100);

    if (!attribute(cuda, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) ||
        !cuda->properties.canUseHostPointerForRegisteredMem)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "%s cannot export its memory, or reach host memory in place", info->name);
    return true;
}

static bool warm_up(struct cuda_backend *cuda, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (families[i] && families[i]->warm_up && !families[i]->warm_up(cuda, error))
            return false;
    return search_warm_up(cuda, error) && express_open(cuda, error) &&
           runtime_ok(cudaDeviceSynchronize(), "warm up the GPU", error);
}

static void cuda_close(struct backend *backend) {
    struct cuda_backend *cuda = cuda_of(backend);
    express_close(cuda);
    cudaDeviceSynchronize();
    for (size_t i = 0; !cuda->bare && i < COUNT_OF(families); i++)
        if (families[i] && families[i]->close)
            families[i]->close(cuda);
    fused_close(cuda);
    queues_close(cuda);
    free(cuda);
}

static bool cuda_open(const char *device, bool bare, struct backend **backend,
                      struct error *error) {
    struct cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return fail_no_memory(error);
    cuda->base.ops = &gpuops_backend;
    cuda->bare = bare;
    if (!find_device(cuda, device && *device ? device : "0", error)) {
        free(cuda);
        return false;
    }
    if (!describe_device(cuda, error) || !queues_open(cuda, error) ||
        !(bare || warm_up(cuda, error))) {
        cuda_close(&cuda->base);
        return false;
    }
    *backend = &cuda->base;
    return true;
}

static bool cuda_prepare(struct backend *backend, const struct step *step,
                         struct prepared **prepared, struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    const struct family *family = families[step->kind];
    if (!family || !family->prepare || (cuda->bare && step->kind != STEP_LAUNCH))
        return fail(error, GPUOPS_UNSUPPORTED, "this backend runs no step of kind %d", step->kind);

    if (step->kind == STEP_MAP && transpose_claims(&step->map))
        family = &transpose_family;
    struct cuda_prepared *made = calloc(1, family->prepared_size);
    if (!made)
        return fail_no_memory(error);
    made->base.step = step;
    made->family = family;
    if (!family->prepare(cuda, &made->base, error)) {
        free(made);
        return false;
    }
    *prepared = &made->base;
    return true;
}

/* It needs the scratch of the product alone. Null if the library cannot add the bias. */
static struct prepared *prepare_biased_matmul(struct cuda_backend *cuda, const struct step *step) {
    struct cuda_prepared *made = calloc(1, biased_matmul_family.prepared_size);
    if (!made)
        return NULL;
    *made = (struct cuda_prepared){.base.step = step, .family = &biased_matmul_family};
    struct error unused;
    if (made->family->prepare(cuda, &made->base, &unused))
        return &made->base;
    free(made);
    return NULL;
}

static void cuda_prepare_group(struct backend *backend, struct prepared *const *steps) {
    steps[0]->group = steps[0]->step->kind == STEP_MATMUL
                          ? prepare_biased_matmul(cuda_of(backend), steps[0]->step)
                          : group_prepare(cuda_of(backend), steps);
}

static void cuda_forget(struct backend *backend, struct prepared *prepared) {
    struct cuda_prepared *made = (struct cuda_prepared *)prepared;
    if (prepared->group)
        cuda_forget(backend, prepared->group);
    if (made->family->forget)
        made->family->forget(cuda_of(backend), prepared);
    free(made);
}

static bool cuda_launch(struct backend *backend, const struct prepared *prepared,
                        const struct launch *launch, struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    const struct family *family = ((const struct cuda_prepared *)prepared)->family;
    return family->launch(cuda, prepared, launch, cuda->streams[launch->queue], error) &&
           runtime_ok(cudaGetLastError(), "launch a kernel", error);
}

const struct backend_ops gpuops_backend = {
    .name = "cuda",
    .open = cuda_open,
    .close = cuda_close,
    .free_bytes = memory_free_bytes,
    .reserve = memory_reserve,
    .unreserve = memory_unreserve,
    .slab_create = memory_slab_create,
    .slab_export = memory_slab_export,
    .slab_import = memory_slab_import,
    .slab_destroy = memory_slab_destroy,
    .map = memory_map,
    .unmap = memory_unmap,
    .clear = memory_clear,
    .enter_thread = memory_enter_thread,
    .host_register = memory_host_register,
    .host_unregister = memory_host_unregister,
    .prepare = cuda_prepare,
    .forget = cuda_forget,
    .launch = cuda_launch,
    .mark = queues_mark,
    .passed = queues_passed,
    .check = queues_check,
    .express_prepare = express_prepare,
    .express_post = express_post,
    .express_poll = express_poll,
    .express_stop = express_stop,
    .is_fused = fused_is_loaded,
    .prepare_group = cuda_prepare_group,
    .fused_source = fused_source,
    .load_fused = fused_load,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_finish = graph_finish,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
    .search = &cuda_search_ops,
    .user_kernel = &cuda_user_kernel_ops,
};
