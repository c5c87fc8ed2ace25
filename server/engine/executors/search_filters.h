/* The filters of a slice of a search pass. */
#pragma once

#include "kernels/search.h"

/* A hash of each of the slice's filters. */
struct filter_index {
    uint64_t hashes[SEARCH_BATCH];
};

/* Gives the slice the filter of the step's query number `query`, for the rows below `end`, unless
 * it has an equal one. Returns what struct search_query takes as `filter`. */
uint8_t search_add_filter(struct search_slice *slice, struct filter_index *index,
                          const struct search_step *step, const uint64_t *buffers, int64_t query,
                          uint32_t end);
