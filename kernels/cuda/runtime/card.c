/* Finds the GPU, checks that it and its driver have what the backend needs, and rates its speed. */
#include "kernels/cuda/runtime/core.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum {
    /* A driver runs what a later toolkit of its major version built. cuFuncLoad is from 12.4. */
    OLDEST_DRIVER = CUDA_VERSION >= 13000 ? CUDA_VERSION / 1000 * 1000 : 12040,
    OLDEST_CAPABILITY = 75,
    PCIE_5_BYTES_PER_NS = 50,
    BUS_TRIALS = 4,
};

/* First, since any other call may be one that the driver lacks. */
static bool check_driver(struct error *error) {
    int version;
    return driver_ok(cuDriverGetVersion(&version), "start CUDA", error) &&
           (version >= OLDEST_DRIVER ||
            fail(error, GPUOPS_UNSUPPORTED,
                 "the NVIDIA driver is too old: it is for CUDA %d.%d, and this build needs one for "
                 "%d.%d or later",
                 version / 1000, version % 1000 / 10, OLDEST_DRIVER / 1000,
                 OLDEST_DRIVER % 1000 / 10));
}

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

static bool find_device(struct cuda_backend *cuda, const char *wanted, int *number,
                        struct error *error) {
    int count;
    if (!driver_ok(cuInit(0), "start CUDA", error) ||
        !driver_ok(cuDeviceGetCount(&count), "list the GPUs", error))
        return false;
    for (*number = 0; *number < count; ++*number) {
        if (!driver_ok(cuDeviceGet(&cuda->device, *number), "list the GPUs", error))
            return false;
        format_uuid(cuda->device, cuda->base.device.uuid);
        if (device_matches(*number, cuda->base.device.uuid, wanted))
            return true;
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

static bool check_abilities(const struct cuda_backend *cuda, struct error *error) {
    int major = attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    int minor = attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (10 * major + minor < OLDEST_CAPABILITY)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the GPU is too old: it has compute capability %d.%d, and gpuops needs 7.5 "
                    "(Turing) or later",
                    major, minor);
    if (!attribute(cuda, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM))
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the GPU cannot reach host memory at its host address, as is the case under "
                    "WSL2: gpuops needs Linux's own NVIDIA driver");
    return attribute(cuda, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) ||
           fail(error, GPUOPS_UNSUPPORTED, "the GPU cannot export its memory as a descriptor");
}

/* Only a failure says anything: under MPS, processes share a GPU that is in exclusive mode. */
static bool open_context(struct cuda_backend *cuda, int number, struct error *error) {
    if (runtime_ok(cudaSetDevice(number), "open the GPU", error))
        return runtime_ok(cudaGetDeviceProperties(&cuda->properties, number),
                          "read the GPU's properties", error);
    if (attribute(cuda, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) != CU_COMPUTEMODE_EXCLUSIVE_PROCESS)
        return false;
    struct error cause = *error;
    return fail(
        error, cause.status, "%.200s. It is in exclusive-process mode, so %s nvidia-smi -c DEFAULT",
        cause.message,
        cuda->bare ? "users' kernels get no context beside the daemon's: run"
                   : "the daemon gets no context while another process has one: run MPS, or");
}

static void describe(struct cuda_backend *cuda) {
    struct device_info *info = &cuda->base.device;
    snprintf(info->name, sizeof info->name, "%.95s", cuda->properties.name);
    snprintf(info->arch, sizeof info->arch, "sm_%d%d", cuda->properties.major,
             cuda->properties.minor);
    info->memory_bytes = cuda->properties.totalGlobalMem;

    /* Two transfers in each cycle, of which a kernel gets nine in ten. */
    double gigahertz = attribute(cuda, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e6;
    cuda->device_bytes_per_ns = MAX(0.9 * 2 * gigahertz * cuda->properties.memoryBusWidth / 8, 100);
    cuda->host_bytes_per_ns = PCIE_5_BYTES_PER_NS;
    /* Where arithmetic has half of f32's rate, the longer routines still make it 3 times. */
    int ratio = attribute(cuda, CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO);
    cuda->f64_cost = MAX(ratio, 3);
}

bool card_open(struct cuda_backend *cuda, const char *wanted, struct error *error) {
    /* nvidia-smi counts along the bus, where CUDA would put the fastest first. */
    setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
    int number = 0;
    if (!check_driver(error) || !find_device(cuda, wanted, &number, error) ||
        !check_abilities(cuda, error) || !open_context(cuda, number, error) ||
        !memory_check_grain(&cuda->base, error))
        return false;
    describe(cuda);
    return true;
}

/* The best of a few, since other processes may use the GPU. 0 if no copy could be made. */
static uint64_t upload_ns(struct cuda_backend *cuda, size_t size) {
    cudaStream_t stream = cuda->streams[QUEUE_BULK];
    void *host = NULL, *device = NULL;
    uint64_t best = UINT64_MAX;
    bool ok = !cudaMallocHost(&host, size) && !cudaMalloc(&device, size);
    if (ok)
        memset(host, 0, size);
    for (int trial = 0; ok && trial < BUS_TRIALS; trial++) {
        uint64_t started_ns = now_ns();
        ok = !cudaMemcpyAsync(device, host, size, cudaMemcpyHostToDevice, stream) &&
             !cudaStreamSynchronize(stream);
        uint64_t took_ns = now_ns() - started_ns;
        best = MIN(best, took_ns);
    }
    cudaFree(device);
    cudaFreeHost(host);
    /* Or the next launch would take the blame. */
    (void)cudaGetLastError();
    return ok ? best : 0;
}

/* Each older generation of PCIe, and each halving of its lanes, halves the rate. Taking the nearest
 * of those rates keeps a measurement's noise out of the estimates. */
void card_measure_bus(struct cuda_backend *cuda) {
    double took_ns = (double)upload_ns(cuda, HOST_PIECE_BYTES);
    while (cuda->host_bytes_per_ns > 1 &&
           took_ns * cuda->host_bytes_per_ns > M_SQRT2 * HOST_PIECE_BYTES)
        cuda->host_bytes_per_ns /= 2;
}
