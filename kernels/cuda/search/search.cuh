/* What the three kernels of a search share. For each slice:
 *
 *   join    prepares the queries that start with this slice;
 *   bound   multiplies all rows by all queries on the tensor cores, and gives each pair a merit
 *           that the true one cannot exceed;
 *   select  scores in f64 the few rows whose bound reaches a query's best k, and keeps the best.
 *
 * So the tensor cores' rounding costs a few more candidates, and never shows in an answer. */
#pragma once

#include "kernels/cuda/runtime/device.h"

extern "C" {
#include "kernels/search.h"
}

constexpr unsigned ALL_LANES = 0xffffffff;
/* The tensor cores take rows and queries in chunks of this many bytes. */
constexpr int CHUNK_BYTES = 128;
/* The most rows times queries of one launch. */
constexpr uint32_t MAX_BOUNDS = 18 << 20;
/* With no more queries than this, several blocks select for each, into lists of their own. */
constexpr uint32_t MAX_SPLIT_QUERIES = 32, MAX_SPLIT_KEYS = 16384;

/* Turns the product of a row and the rounded query into a bound. */
struct alignas(16) filter {
    const uint8_t *mask;
    uint64_t threshold; /* the key to beat: the kth best so far */
    float slack;        /* the product's error for each unit of the row's norm */
    float factor;       /* undoes the query's scaling, as the metric needs it */
    float square;       /* the query's squared norm, rounded down */
    int metric;
};

/* The start of a query's state. The rounded query, the exact one and the best keys follow. */
struct query_state {
    struct filter filter;
    float *scores;
    int64_t *found;
    double square;
    uint32_t k, arrivals;
};

struct rows_layout {
    const char *data;
    int64_t width, row_bytes, padded_bytes;
    int dtype;
    float error; /* of a product on the tensor cores, relative to the two norms */

    __device__ char *rounded(query_state *state) const {
        return (char *)(state + 1);
    }
    __device__ double *exact(query_state *state) const {
        return (double *)(rounded(state) + padded_bytes);
    }
    /* k keys in descending order. */
    __device__ uint64_t *best(query_state *state) const {
        return (uint64_t *)(exact(state) + width);
    }
};

/* The parameter of bound and select. */
struct pass {
    rows_layout rows;
    uint32_t begin, end, groups, count;
    /* [query][group]: the rank of the greatest bound among a group's rows. */
    uint32_t *peaks;
    /* [query][row]: NaN for a row that is left out. Written where the peak meets the threshold. */
    float *bounds;
    uint64_t *lists;
    query_state *states[SEARCH_BATCH];
    uint32_t ends[SEARCH_BATCH];
    bool last[SEARCH_BATCH];
};

__device__ inline void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* On Hopper a kernel's blocks may start before the last kernel has ended, which hides the launch.
 */
__device__ inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* For a kernel of one parameter that begins with wait_for_last_kernel. */
bool search_launch(cuda_backend *cuda, const void *kernel, dim3 grid, unsigned threads,
                   size_t shared_bytes, const void *parameter, error *error);

/* A block of bound or select fills a multiprocessor, so a few are left to small jobs. */
inline uint32_t search_blocks(const cuda_backend *cuda) {
    uint32_t all = cuda->properties.multiProcessorCount;
    return all - (all + 16) / 32;
}

bool search_bound_warm_up(cuda_backend *cuda, error *error);
/* The rows that give each multiprocessor one tile. */
uint32_t search_bound_wave(const cuda_backend *cuda);
bool search_bound(cuda_backend *cuda, const pass &pass, error *error);

bool search_select_warm_up(error *error);
bool search_select(cuda_backend *cuda, const pass &pass, uint32_t greatest_k, error *error);
