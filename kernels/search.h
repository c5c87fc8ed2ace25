/* The backend's side of a shared search: one slice of rows, for all the queries in progress. Slices
 * wrap around the matrix, so a query may start at any of them, and ends once it has seen each row.
 *
 * A score is summed in f64, in an order that depends on the width alone, and rounded once to f32.
 * A bias is added to that in f32.
 * The answer is the best k by that score and then by the lower row, so it depends neither on where
 * a query started nor on the other queries. */
#pragma once

#include "kernels/backend.h"
#include "kernels/keys.h"

enum {
    /* The most queries of one launch. */
    SEARCH_BATCH = 128,
    /* A slice begins at a multiple of this many rows. */
    SEARCH_GROUP = 32,
    SEARCH_MAX_K = 8192,
    SEARCH_NO_FILTER = UINT8_MAX,
};

/* A row's number takes half of a key. */
#define SEARCH_MAX_ROWS 4000000000LL

/* On the device. Searches of equal rows may share a slice. */
struct search_rows {
    const void *data;
    int64_t width, stride; /* in elements */
    gpuops_dtype dtype;
    bool are_bits; /* u8, for Hamming distance */
    /* So many of the first rows are in every query's snapshot: a power of two. */
    uint32_t common;
};

static inline struct search_rows search_rows_of(const struct search_step *step, const void *data,
                                                int64_t row_count) {
    struct search_rows rows = {data,
                               step->width,
                               step->row_stride,
                               step->rows.dtype,
                               step->metric == GPUOPS_HAMMING,
                               1U << (31 - __builtin_clz((uint32_t)row_count))};
    return rows;
}

/* Whether a row's key is in the set, or else from `low` to `low + span`, which may wrap. */
struct search_test {
    const void *column;
    union {
        struct key_set set;
        struct {
            uint64_t low, span;
        } range;
    };
    uint8_t dtype;
    bool has_set, is_inverted;
};

/* As in struct search_step. Unused bytes are zero, so filters compare as bytes. */
struct search_filter {
    struct search_test tests[SEARCH_MAX_TESTS];
    uint16_t truth_table, test_count;
    uint32_t end; /* the furthest of its queries */
};

/* One query's part in a slice. Only `end`, `filter`, `first` and `last` change between slices. */
struct search_query {
    void *state; /* device memory of state_bytes, on a 16-byte boundary */
    const void *vector;
    const float *bias; /* may be null, */
    const void *ids;   /* and so may these */
    float *scores;
    void *found;
    /* Unless this is null, the backend may give up a query that would hold up the others. It then
     * sets `index` to 1 if the report holds no error, and the query's results mean nothing. */
    struct step_report *report;
    uint32_t k;
    uint32_t end; /* it takes the slice's rows below this, at least one */
    uint8_t dtype, found_dtype, metric;
    uint8_t filter; /* of the slice, or SEARCH_NO_FILTER */
    bool first;     /* this slice reads `vector`, and sets up `state` */
    bool last;      /* this slice writes `scores` and `found` */
};

struct search_slice {
    struct search_rows rows;
    uint32_t begin, end; /* some query's `end` is the slice's */
    uint32_t query_count, filter_count;
    struct search_query queries[SEARCH_BATCH];
    struct search_filter filters[SEARCH_BATCH]; /* all different */
};

struct search_ops {
    /* What a shared slice should take: long beside its launch, and short beside all rows. */
    uint64_t shared_slice_ns;
    /* A multiple of 16. */
    uint64_t (*state_bytes)(const struct search_rows *rows, uint32_t k);
    /* The length of a slice that takes about *ns: a multiple of SEARCH_GROUP, and one that `launch`
     * accepts for up to `query_count` queries. Sets *ns to what it expects. With `is_thorough` the
     * queries cannot be given up, and may have to score every row. */
    uint32_t (*slice_rows)(struct backend *backend, const struct search_rows *rows,
                           uint32_t query_count, bool is_thorough, uint64_t *ns);
    /* On QUEUE_SEARCH. `slice` is not needed after the call. */
    bool (*launch)(struct backend *backend, const struct search_slice *slice, struct error *error);
};

/* The rest is for backends. A merit is a score of which more is better: a distance is negated. A
 * key is a merit's rank above a row's complement, so the greater key wins, and 0 stands for no row.
 */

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

/* `sum` is of products, of squared differences for l2, or of unequal bits for Hamming. The squared
 * norms are for cosine. */
SCALAR_INLINE float search_merit(int metric, double sum, double row_square, double query_square) {
    if (metric == GPUOPS_DOT)
        return (float)sum;
    if (SEARCH_IS_DISTANCE(metric))
        return (float)-(metric == GPUOPS_L2 ? sqrt(sum) : sum);
    return (float)(row_square == 0 || query_square == 0 ? sum
                                                        : sum / sqrt(row_square * query_square));
}

SCALAR_INLINE float search_add_bias(int metric, float merit, float bias) {
    return SEARCH_IS_DISTANCE(metric) ? merit - bias : merit + bias;
}

SCALAR_INLINE void search_write_result(const struct search_query *query, uint32_t place,
                                       uint64_t key) {
    uint32_t rank = (uint32_t)(key >> 32), bits = rank >> 31 ? rank & 0x7fffffffU : ~rank;
    float merit = -INFINITY;
    union scalar found = scalar_i64(-1);
    if (key) {
        memcpy(&merit, &bits, sizeof merit);
        uint32_t row = ~(uint32_t)key;
        found = query->ids ? scalar_load(query->found_dtype, query->ids, row) : scalar_i64(row);
    }
    query->scores[place] = SEARCH_IS_DISTANCE(query->metric) ? 0.0F - merit : merit;
    scalar_store(query->found_dtype, query->found, place, found);
}

SCALAR_INLINE double search_element(int dtype, const void *array, int64_t index) {
    return scalar_to_double(class_of(dtype), scalar_load(dtype, array, index));
}

/* Applies a filter's truth table to 32 rows at once. */
SCALAR_INLINE uint32_t search_combine(uint16_t truth_table,
                                      const uint32_t outcomes[SEARCH_MAX_TESTS]) {
    uint32_t taken = 0;
    for (unsigned entry = 0; entry < 1 << SEARCH_MAX_TESTS; entry++) {
        uint32_t rows = 0U - (truth_table >> entry & 1U);
        for (unsigned i = 0; i < SEARCH_MAX_TESTS; i++)
            rows &= entry >> i & 1 ? outcomes[i] : ~outcomes[i];
        taken |= rows;
    }
    return taken;
}
