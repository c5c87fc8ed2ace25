/* Making a hash set, and looking elements up in it. A thread has one element. */
#include "kernels/cuda/families/phases.cuh"

extern "C" {
#include "kernels/keys.h"
}

constexpr unsigned THREADS = 256;
/* An access at a random address takes as long as moving about so many bytes. */
constexpr uint64_t RANDOM_ACCESS_BYTES = 64;

static __global__ void add_values(uint64_t first_block, const void *values, int dtype,
                                  uint64_t length, key_set set) {
    uint64_t i = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    if (i >= length)
        return;
    uint64_t key = key_load(dtype, values, i);
    if (!key_is_nan(dtype, key))
        set_add(&set, key);
}

static __global__ void look_up(uint64_t first_block, const void *input, int dtype, uint64_t length,
                               key_set set, uint8_t *output) {
    uint64_t i = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    if (i >= length)
        return;
    uint64_t key = key_load(dtype, input, i);
    output[i] = set_may_have(&set, (const uint32_t *)set.table, key) && set_has(&set, key);
}

static void make_set(const step &whole, Phases &phases) {
    const set_step &step = whole.set;
    uint64_t *table = phases.pointer<uint64_t>(step.set.table), length = step.length;
    phases.clear(table, set_table_words(&step.set));
    phases.kernel(
        add_values, divide_up(length, THREADS), THREADS,
        phases.elements_ns(step.input, length) + phases.device_ns(3 * RANDOM_ACCESS_BYTES * length),
        phases.pointer<void>(step.input), step.input.dtype, length, key_set_at(&step.set, table));
}

static void isin(const step &whole, Phases &phases) {
    const set_step &step = whole.set;
    uint64_t length = step.length;
    phases.kernel(look_up, divide_up(length, THREADS), THREADS,
                  phases.elements_ns(step.input, length) + phases.elements_ns(step.output, length) +
                      phases.device_ns(RANDOM_ACCESS_BYTES / 4 * length),
                  phases.pointer<void>(step.input), step.input.dtype, length,
                  key_set_at(&step.set, phases.pointer<void>(step.set.table)),
                  phases.pointer<uint8_t>(step.output));
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)look_up, failure);
}

const family make_set_family = phased_family<make_set>(warm_up);
const family isin_family = phased_family<isin>(nullptr);
