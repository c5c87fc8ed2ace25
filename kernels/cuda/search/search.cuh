/* What the kernels of a search share. For each slice:
 *
 *   join    prepares the queries that start with this slice;
 *   filter  meanwhile gives each filter a bit for each row;
 *   bound   multiplies all rows by all queries on the tensor cores, and gives each pair a merit
 *           that the true one cannot exceed;
 *   select  scores in f64 the few rows whose bound reaches a query's best k, and keeps the best.
 *
 * So the tensor cores' rounding costs a few more candidates, and never shows in an answer. */
#pragma once

#include "kernels/cuda/runtime/device.h"
#include "kernels/cuda/runtime/overlap.cuh"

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

/* The rows' format is their dtype, or this. */
constexpr int PACKED_BITS = 0;
constexpr uint32_t NO_ROW = UINT32_MAX;

/* Turns the product of a row and the rounded query into a bound. */
struct alignas(16) bounding {
    const float *bias;
    uint64_t threshold; /* the key to beat: the kth best so far */
    float slack;        /* the product's error for each unit of the row's norm */
    float factor;       /* undoes the query's scaling, as the metric needs it */
    /* For dot, the product with the center, rounded up; for cosine, the cosine with the center; for
     * l2, the squared distance from it, rounded down; for Hamming, the count of ones. */
    float offset;
    float repeated_merit;
    int metric;
    uint32_t end, filter; /* in a block's copy: as in struct search_query */
};

/* The same for all queries of a pass: see sample.cuh. A product's error grows with the norms, so
 * rows far from the origin have a center subtracted first. Copies of the repeated row have its
 * exact merit for a bound, so that they need not be scored to settle their tie. */
struct alignas(16) sample_findings {
    float center_norm; /* 0 if there is no center */
    float error;       /* as in struct rows_layout, with that of subtracting the center */
    uint32_t repeated_row = NO_ROW;
};

/* The start of a query's state. The arrays of struct rows_layout follow. */
struct query_state {
    bounding terms;
    sample_findings findings;
    search_query query;
    double square;
    uint32_t arrivals;
};

struct rows_layout {
    const char *data;
    int64_t width, row_bytes, stride_bytes, padded_bytes;
    uint32_t common;
    int format;
    float error; /* of a product on the tensor cores, relative to the two norms */

    __host__ __device__ bool has_bytes() const {
        return format <= GPUOPS_U8;
    }
    __device__ const char *at(uint32_t row) const {
        return data + row * stride_bytes;
    }
    /* Its lowest bit is the widest word that all rows are made of. */
    __device__ uint32_t alignment() const {
        return (uintptr_t)data | row_bytes | stride_bytes;
    }
    /* These three are in the rows' format, padded with zeroes. */
    __device__ char *rounded(query_state *state) const {
        return (char *)(state + 1);
    }
    __device__ char *center(query_state *state) const {
        return rounded(state) + padded_bytes;
    }
    __device__ char *repeated(query_state *state) const {
        return center(state) + padded_bytes;
    }
    __device__ double *exact(query_state *state) const {
        return (double *)(repeated(state) + padded_bytes);
    }
    /* k keys in descending order. */
    __device__ uint64_t *best(query_state *state) const {
        return (uint64_t *)(exact(state) + width);
    }
};

/* The parameter of bound and select. */
struct pass {
    rows_layout rows;
    uint32_t begin, end, groups, count, filter_count;
    bool has_biases;
    uint32_t sparse_limit; /* see is_sparse; 0 if some query has no filter */
    /* [filter][group]: a bit for each row that it takes. [filter]: how many those are. */
    uint32_t *taken, *counts;
    /* [query][group]: the rank of the greatest bound among a group's rows. */
    uint32_t *peaks;
    /* [query][row]: NaN for a row that is left out. Written where the peak beats the threshold. */
    float *bounds;
    uint64_t *lists;
    query_state *states[SEARCH_BATCH];
    uint32_t ends[SEARCH_BATCH];
    uint8_t filters[SEARCH_BATCH];
    bool last[SEARCH_BATCH];
};

/* A bit for each row of the group at `first` that is below `end`. */
__device__ inline uint32_t rows_below(uint32_t first, uint32_t end) {
    return first < end ? ALL_LANES >> (SEARCH_GROUP - min(end - first, SEARCH_GROUP)) : 0;
}

/* Whether the filters leave so few rows that scoring them all beats reading the slice. A whole
 * block asks together. */
__device__ inline bool is_sparse(const pass &pass) {
    return pass.sparse_limit &&
           __syncthreads_and(threadIdx.x >= pass.filter_count ||
                             __ldcg(pass.counts + threadIdx.x) <= pass.sparse_limit);
}

__device__ inline void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* For a kernel of one parameter that calls wait_for_last_kernel. */
bool search_launch(cuda_backend *cuda, const void *kernel, dim3 grid, unsigned threads,
                   size_t shared_bytes, const void *parameter, error *error);

/* A block of bound or select fills a multiprocessor, so a few are left to small jobs. */
inline uint32_t search_blocks(const cuda_backend *cuda) {
    uint32_t all = cuda->properties.multiProcessorCount;
    return all - (all + 16) / 32;
}

bool search_filter_warm_up(error *error);
/* It adds to pass.counts, and zeroes `next_counts`. */
bool search_filter_rows(cuda_backend *cuda, const pass &pass, const search_filter *filters,
                        uint32_t *next_counts, error *error);

bool search_join_warm_up(error *error);
bool search_join(cuda_backend *cuda, const search_slice *slice, const rows_layout &rows,
                 error *error);

bool search_bound_warm_up(cuda_backend *cuda, error *error);
/* The rows that give each multiprocessor one tile. */
uint32_t search_bound_wave(const cuda_backend *cuda);
bool search_bound(cuda_backend *cuda, const pass &pass, error *error);

bool search_select_warm_up(error *error);
/* Idle multiprocessors share the work on a query, in up to so many blocks. */
uint32_t search_select_shares(const cuda_backend *cuda, uint32_t query_count);
bool search_select(cuda_backend *cuda, const pass &pass, uint32_t shares, error *error);
