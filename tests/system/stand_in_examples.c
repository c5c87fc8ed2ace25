/* Compiles the examples as C. Each thread of a block is a thread here, and blocks take turns. */
#include "tests/system/stand_in_examples.h"

#include "proto/util.h"

#include <pthread.h>
#include <string.h>

enum {
    MAX_THREADS = 1024
};

static _Thread_local struct { unsigned x, y; } threadIdx, blockIdx, blockDim;
static pthread_barrier_t barrier;

// NOLINTBEGIN(bugprone-*): the names are CUDA's
#define __global__ static
#define __device__ static
#define __constant__ static
#define __shared__ static
#define __syncthreads() pthread_barrier_wait(&barrier)
#include "client/examples/convolution.cu"
#include "client/examples/scan.cu"
// NOLINTEND(bugprone-*)

_Static_assert(COUNT_OF(weights) == EXAMPLE_WEIGHTS, "the stand-in keeps a copy for each module");

/* Every example takes its pointers first, and then its numbers. */
static void *pointers[3];
static unsigned numbers[2];

static void call_rows(void) {
    convolve_rows(pointers[0], pointers[1], (int)numbers[0], (int)numbers[1]);
}

static void call_columns(void) {
    convolve_columns(pointers[0], pointers[1], (int)numbers[0], (int)numbers[1]);
}

static void call_blocks(void) {
    scan_blocks(pointers[0], pointers[1], pointers[2], numbers[0]);
}

static void call_totals(void) {
    scan_totals(pointers[0], numbers[0]);
}

static void call_add(void) {
    add_totals(pointers[0], pointers[1], numbers[0]);
}

static const struct example {
    const char *name;
    void (*call)(void);
    size_t pointer_count, number_count;
} examples[] = {
    {"convolve_rows", call_rows, 2, 2}, {"convolve_columns", call_columns, 2, 2},
    {"scan_blocks", call_blocks, 3, 1}, {"scan_totals", call_totals, 1, 1},
    {"add_totals", call_add, 2, 1},
};

static const struct example *running;
static struct geometry geometry;

static void *run_thread(void *number) {
    blockDim.x = geometry.block[0];
    blockDim.y = geometry.block[1];
    threadIdx.x = (unsigned)(uintptr_t)number % blockDim.x;
    threadIdx.y = (unsigned)(uintptr_t)number / blockDim.x;
    for (blockIdx.y = 0; blockIdx.y < geometry.grid[1]; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < geometry.grid[0]; blockIdx.x++) {
            running->call();
            pthread_barrier_wait(&barrier);
        }
    return NULL;
}

bool example_run(const char *symbol, const struct kernel_launch *launch,
                 const float constant[EXAMPLE_WEIGHTS]) {
    for (running = examples; !strstr(symbol, running->name);)
        if (++running == examples + COUNT_OF(examples))
            return false;
    size_t pointer_bytes = running->pointer_count * sizeof *pointers;
    memcpy((void *)pointers, launch->parameters, pointer_bytes);
    memcpy(numbers, launch->parameters + pointer_bytes, running->number_count * sizeof *numbers);
    memcpy(weights, constant, sizeof weights);
    geometry = launch->geometry;

    pthread_t threads[MAX_THREADS];
    unsigned count = geometry.block[0] * geometry.block[1];
    pthread_barrier_init(&barrier, NULL, count);
    for (uintptr_t i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, run_thread, (void *)i))
            abort();
    for (unsigned i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&barrier);
    return true;
}
