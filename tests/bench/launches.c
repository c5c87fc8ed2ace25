/* Times launches of one kernel, with a wait after each LENGTH of them: through gpuops, where
 * several are a sequence, and in this process.
 *
 * usage: bench-launches CUBIN NANOSECONDS COUNT LENGTH. The kernel is `hold(unsigned *count, long
 * long ns)`, which adds one to the count. Prints the two medians, in microseconds. */
#include "proto/limits.h"
#include "proto/util.h"

#include <cuda.h>
#include <err.h>
#include <gpuops.h>
#include <stdio.h>

enum {
    WARM_UPS = 200
};

static char cubin[1 << 16];
static size_t cubin_size, count, length;
static long long hold_ns;
static uint64_t *times;

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static double median_us(unsigned counted) {
    if (counted != (WARM_UPS + count) * length)
        errx(1, "the kernel ran %u times, not %zu", counted, (WARM_UPS + count) * length);
    qsort(times + WARM_UPS, count, sizeof *times, ascending);
    uint64_t median = times[WARM_UPS + count / 2];
    return (double)median / MICROSECOND;
}

static double through_gpuops(void) {
    gpuops_connection *connection;
    gpuops_program *kernel;
    gpuops_array *array;
    gpuops_source source = {.size = sizeof source, .code = {"hold.cubin", cubin, cubin_size}};
    if (gpuops_connect(NULL, &connection) ||
        gpuops_kernel_load(connection, &source, "hold", &kernel) ||
        gpuops_array_new(connection, GPUOPS_DEVICE, GPUOPS_U32, 0, NULL, &array))
        errx(1, "%s", gpuops_error_message(connection));
    gpuops_value args[] = {gpuops_use(NULL, array),
                           {.kind = GPUOPS_BYTES, .as.bytes = {&hold_ns, sizeof hold_ns}}};
    gpuops_launch launches[MAX_LAUNCHES];
    for (size_t i = 0; i < length; i++)
        launches[i] = (gpuops_launch){kernel, args, COUNT_OF(args), {1}, {1}, 0};
    gpuops_job_options options = {.size = sizeof options, .grid = {1}, .block = {1}};
    for (size_t i = 0; i < WARM_UPS + count; i++) {
        uint64_t start = now_ns();
        if (length > 1 ? gpuops_sequence_run(connection, launches, length, NULL)
                       : gpuops_run(kernel, args, COUNT_OF(args), NULL, 0, &options))
            errx(1, "%s", gpuops_error_message(connection));
        times[i] = now_ns() - start;
    }
    unsigned counted = 0;
    gpuops_array_read(array, 0, &counted, sizeof counted);
    gpuops_close(connection);
    return median_us(counted);
}

static double in_process(void) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    CUstream stream;
    CUdeviceptr array;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuModuleLoadData(&module, cubin) || cuModuleGetFunction(&kernel, module, "hold") ||
        cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&array, sizeof(unsigned)) ||
        cuMemsetD32Async(array, 0, 1, stream))
        errx(1, "CUDA does not start");
    void *args[] = {&array, &hold_ns};
    for (size_t i = 0; i < WARM_UPS + count; i++) {
        uint64_t start = now_ns();
        for (size_t j = 0; j < length; j++)
            if (cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, args, NULL))
                errx(1, "a launch was refused");
        if (cuStreamSynchronize(stream))
            errx(1, "a launch failed");
        times[i] = now_ns() - start;
    }
    unsigned counted = 0;
    cuMemcpyDtoH(&counted, array, sizeof counted);
    return median_us(counted);
}

int main(int argc, char **argv) {
    FILE *file = argc == 5 ? fopen(argv[1], "rb") : NULL;
    if (!file)
        errx(2, "usage: bench-launches CUBIN NANOSECONDS COUNT LENGTH");
    cubin_size = fread(cubin, 1, sizeof cubin, file);
    fclose(file);
    hold_ns = strtoll(argv[2], NULL, 10);
    count = strtoul(argv[3], NULL, 10);
    length = strtoul(argv[4], NULL, 10);
    if (!count || !length || length > MAX_LAUNCHES ||
        !(times = calloc(WARM_UPS + count, sizeof *times)))
        errx(2, "cannot time %zu launches", count);
    printf("%.3f ", through_gpuops());
    printf("%.3f\n", in_process());
    return 0;
}
