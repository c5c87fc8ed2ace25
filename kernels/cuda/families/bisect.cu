/* Finds where values belong among sorted elements. A thread has one value. */
#include "kernels/cuda/families/phases.cuh"

extern "C" {
#include "kernels/bisect.h"
}

constexpr unsigned THREADS = 256;
/* Most probes hit the cache, and take as long as moving about so many bytes. */
constexpr uint64_t PROBE_BYTES = 8;

static __global__ void bisect_values(uint64_t first_block, const void *sorted, const void *values,
                                     int dtype, int64_t length, uint64_t count, bool counts_equal,
                                     int64_t *output) {
    uint64_t i = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    if (i < count)
        output[i] =
            count_before(dtype, sorted, length, scalar_load(dtype, values, i), counts_equal);
}

static void bisect(const step &whole, Phases &phases) {
    const bisect_step &step = whole.bisect;
    uint64_t count = step.count, probes = 64 - __builtin_clzll(step.length);
    phases.kernel(bisect_values, divide_up(count, THREADS), THREADS,
                  phases.elements_ns(step.values, count) + phases.elements_ns(step.output, count) +
                      phases.device_ns(PROBE_BYTES * probes * count),
                  phases.pointer<void>(step.sorted), phases.pointer<void>(step.values),
                  step.sorted.dtype, step.length, count, step.counts_equal,
                  phases.pointer<int64_t>(step.output));
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)bisect_values, failure);
}

const family bisect_family = phased_family<bisect>(warm_up);
