/* Histogram. With few bins each segment of the input gets counts of its own, which are then added
 * in order. With many, those would outgrow the input, so segments go one by one into the output. */
#include "kernels/cpu/family.h"
#include "kernels/scalar.h"

#include <string.h>

enum {
    INPUT,
    EDGES,
    WEIGHTS,
    OUTPUT,
    SEGMENT = 1 << 16,
    FEW_BINS = SEGMENT / 16,
};

/* Below `bins` whatever the edges hold, or -1 for a value outside them. */
#define DEFINE_FIND_BIN(name, type)                                           \
    static inline int64_t name(const type *edges, int64_t bins, type value) { \
        if (!(value >= edges[0] && value <= edges[bins]))                     \
            return -1;                                                        \
        int64_t bin = 0;                                                      \
        for (int64_t left = bins; left > 1; left -= left / 2)                 \
            bin += (edges[bin + left / 2] <= value) * (left / 2);             \
        return bin;                                                           \
    }
DEFINE_FIND_BIN(find_bin_f32, float)
DEFINE_FIND_BIN(find_bin_f64, double)
DEFINE_FIND_BIN(find_bin_i64, int64_t)

static void count_segment(const struct run *run, int64_t segment, union scalar *counts) {
    const struct histogram_step *histogram = &run->step->histogram;
    const void *input = run->at[INPUT], *edges = run->at[EDGES];
    const double *weights = run->at[WEIGHTS];
    int64_t bins = histogram->bins, end = MIN((segment + 1) * SEGMENT, histogram->length);
    bool is_f32 = histogram->input.dtype == GPUOPS_F32;
    bool is_i64 = histogram->input.dtype == GPUOPS_I64;
    for (int64_t i = segment * SEGMENT; i < end; i++) {
        int64_t bin = !edges   ? ((const volatile int64_t *)input)[i]
                      : is_f32 ? find_bin_f32(edges, bins, ((const float *)input)[i])
                      : is_i64 ? find_bin_i64(edges, bins, ((const int64_t *)input)[i])
                               : find_bin_f64(edges, bins, ((const double *)input)[i]);
        if (bin < 0 || bin >= bins)
            continue;
        if (weights)
            counts[bin].d += weights[i];
        else
            counts[bin].u++;
    }
}

static void count_separately(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    int64_t bins = run->step->histogram.bins;
    for (int64_t segment = first; segment < end; segment++) {
        union scalar *counts = (union scalar *)run->scratch + segment * bins;
        memset(counts, 0, (size_t)bins * sizeof *counts);
        count_segment(run, segment, counts);
    }
}

/* A unit is a bin, here and in clear_bins. */
static void add_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct histogram_step *histogram = &run->step->histogram;
    const union scalar *counts = run->scratch;
    int dtype = run->at[WEIGHTS] ? GPUOPS_F64 : GPUOPS_U64;
    for (int64_t bin = first; bin < end; bin++) {
        union scalar total = counts[bin];
        for (int64_t segment = 1; segment < piece_count(histogram->length, SEGMENT); segment++)
            total = apply(OP_ADD, dtype, total, counts[segment * histogram->bins + bin]);
        scalar_store(dtype, run->at[OUTPUT], bin, total);
    }
}

static void clear_bins(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    memset((union scalar *)run->at[OUTPUT] + first, 0,
           (size_t)(end - first) * sizeof(union scalar));
}

static void count_serially(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)first, (void)end, (void)workspace;
    count_segment(run, run->round, run->at[OUTPUT]);
}

struct recipe histogram_recipe(const struct step *step) {
    const struct histogram_step *histogram = &step->histogram;
    struct recipe recipe = {0};
    int64_t segments = piece_count(histogram->length, SEGMENT);
    double value_ns = 2 + (histogram->edges.dtype ? 1.5 * log2((double)histogram->bins) : 0);
    double segment_ns = value_ns * (double)MIN(histogram->length, SEGMENT);
    if (histogram->bins <= FEW_BINS && segments > 1) {
        add_phase(&recipe, count_separately, segments, segment_ns);
        add_phase(&recipe, add_segments, histogram->bins, 3 * (double)segments);
        recipe.scratch_bytes = (uint64_t)(segments * histogram->bins) * sizeof(union scalar);
    } else {
        add_phase(&recipe, clear_bins, histogram->bins, 1);
        add_rounds(&recipe, count_serially, segments, 1, segment_ns);
    }
    return recipe;
}
