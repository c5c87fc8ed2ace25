/* The backend's side of a shared search: one slice of rows, for all the queries in progress. Slices
 * wrap around the matrix, so a query may start at any of them, and ends once it has seen each row.
 *
 * A score is summed in f64, in an order that depends on the width alone, and rounded once to f32.
 * The answer is the best k by that score and then by the lower row, so it depends neither on where
 * a query started nor on the other queries. */
#pragma once

#include "kernels/backend.h"
#include "kernels/scalar.h"

#include <string.h>

enum {
    /* The most queries of one launch. */
    SEARCH_BATCH = 128,
    /* A slice begins at a multiple of this many rows. */
    SEARCH_GROUP = 32,
    SEARCH_MAX_K = 8192,
};

/* A row's number takes half of a key. */
#define SEARCH_MAX_ROWS 4000000000LL

/* On the device. */
struct search_rows {
    const void *data;
    int64_t width;
    gpuops_dtype dtype;
};

/* One query's part in a slice. Only `end`, `first` and `last` change between slices. */
struct search_query {
    void *state; /* device memory of state_bytes, on a 16-byte boundary */
    const void *vector;
    const uint8_t *mask; /* null, or a bool for each row */
    float *scores;
    int64_t *found;
    uint32_t k;
    uint32_t end; /* it takes the slice's rows below this, at least one */
    uint8_t dtype, metric;
    bool first; /* this slice reads `vector`, and sets up `state` */
    bool last;  /* this slice writes `scores` and `found` */
};

struct search_slice {
    struct search_rows rows;
    uint32_t begin, end; /* some query's `end` is the slice's */
    uint32_t query_count;
    struct search_query queries[SEARCH_BATCH];
};

struct search_ops {
    /* What a shared slice should take: long beside its launch, and short beside all rows. */
    uint64_t shared_slice_ns;
    /* A multiple of 16. */
    uint64_t (*state_bytes)(const struct search_rows *rows, uint32_t k);
    /* The length of a slice that takes about *ns: a multiple of SEARCH_GROUP, and one that `launch`
     * accepts for up to `query_count` queries. Sets *ns to what it expects. */
    uint32_t (*slice_rows)(struct backend *backend, const struct search_rows *rows,
                           uint32_t query_count, uint64_t *ns);
    /* On QUEUE_SEARCH. `slice` is not needed after the call. */
    bool (*launch)(struct backend *backend, const struct search_slice *slice, struct error *error);
};

/* The rest is for backends. A merit is a score of which more is better: l2's is negated. A key is a
 * merit's rank above a row's complement, so the greater key wins, and 0 stands for no row. */

/* Ascends with the merit, and is 0 for NaN alone. */
SCALAR_INLINE uint32_t search_rank(float merit) {
    uint32_t bits;
    merit += 0.0F;
    memcpy(&bits, &merit, sizeof bits);
    return merit != merit ? 0 : bits >> 31 ? ~bits : bits | 0x80000000U;
}

SCALAR_INLINE uint64_t search_key(uint32_t rank, uint32_t row) {
    return rank ? (uint64_t)rank << 32 | (uint32_t)~row : 0;
}

/* `sum` is of products, or for l2 of squared differences. The squared norms are for cosine. */
SCALAR_INLINE float search_merit(int metric, double sum, double row_square, double query_square) {
    if (metric == GPUOPS_DOT)
        return (float)sum;
    if (metric == GPUOPS_L2)
        return (float)-sqrt(sum);
    return (float)(row_square == 0 || query_square == 0 ? sum
                                                        : sum / sqrt(row_square * query_square));
}

SCALAR_INLINE void search_write_result(int metric, uint64_t key, float *score, int64_t *row) {
    uint32_t rank = (uint32_t)(key >> 32), bits = rank >> 31 ? rank & 0x7fffffffU : ~rank;
    float merit = -INFINITY;
    if (key)
        memcpy(&merit, &bits, sizeof merit);
    *score = metric == GPUOPS_L2 ? 0.0F - merit : merit;
    *row = key ? (int64_t)(uint32_t)~key : -1;
}

SCALAR_INLINE double search_element(int dtype, const void *array, int64_t index) {
    union scalar element = scalar_load(dtype, array, index);
    return dtype == GPUOPS_F64 ? element.d : element.f;
}
