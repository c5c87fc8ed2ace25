/* Softmax, in doubles. A unit is a segment of a row; a longer row is measured first. */
#include "kernels/cpu/block.h"
#include "kernels/cpu/family.h"

enum {
    INPUT,
    OUTPUT,
    SEGMENT = 1 << 14,
};

struct measure {
    double peak; /* the largest value */
    double sum;  /* of exp(value - peak) */
};

struct segment {
    int64_t row, count, offset /* in bytes */;
};

static struct segment load_segment(const struct run *run, int64_t unit, double *values) {
    const struct softmax_step *softmax = &run->step->softmax;
    int64_t segments = piece_count(softmax->length, SEGMENT), number = unit % segments;
    struct segment segment = {unit / segments, piece_size(softmax->length, SEGMENT, number), 0};
    segment.offset = (segment.row * softmax->length + number * SEGMENT) *
                     (int64_t)dtype_size(softmax->input.dtype);
    doubles_load(softmax->input.dtype, values, (const char *)run->at[INPUT] + segment.offset,
                 segment.count);
    return segment;
}

/* Never minus infinity, so that a segment masked out with it adds 0 to its row, and not NaN. */
static double find_peak(const double *values, int64_t count) {
    double peak = -__DBL_MAX__;
    for (int64_t i = 0; i < count; i++)
        peak = MAX(values[i], peak);
    return peak;
}

static double exponentiate(double *values, int64_t count, double peak) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i] = exp(values[i] - peak);
    return sum;
}

static void measure_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    for (int64_t unit = first; unit < end; unit++) {
        int64_t count = load_segment(run, unit, workspace).count;
        double peak = find_peak(workspace, count);
        ((struct measure *)run->scratch)[unit] =
            (struct measure){peak, exponentiate(workspace, count, peak)};
    }
}

/* The row's measure replaces that of its first segment. */
static void measure_rows(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    int64_t segments = piece_count(run->step->softmax.length, SEGMENT);
    for (int64_t row = first; row < end; row++) {
        struct measure *measures = (struct measure *)run->scratch + row * segments;
        struct measure whole = {measures[0].peak, 0};
        for (int64_t i = 1; i < segments; i++)
            whole.peak = MAX(whole.peak, measures[i].peak);
        for (int64_t i = 0; i < segments; i++)
            whole.sum += measures[i].sum * exp(measures[i].peak - whole.peak);
        measures[0] = whole;
    }
}

static void write_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct softmax_step *softmax = &run->step->softmax;
    int64_t segments = piece_count(softmax->length, SEGMENT);
    double *values = workspace;
    for (int64_t unit = first; unit < end; unit++) {
        struct segment segment = load_segment(run, unit, values);
        struct measure row;
        if (segments == 1) {
            row.peak = find_peak(values, segment.count);
            row.sum = exponentiate(values, segment.count, row.peak);
        } else {
            row = ((const struct measure *)run->scratch)[segment.row * segments];
            exponentiate(values, segment.count, row.peak);
        }
        for (int64_t i = 0; i < segment.count; i++)
            values[i] /= row.sum;
        doubles_store(softmax->output.dtype, (char *)run->at[OUTPUT] + segment.offset, values,
                      segment.count);
    }
}

struct recipe softmax_recipe(const struct step *step) {
    const struct softmax_step *softmax = &step->softmax;
    struct recipe recipe = {0};
    int64_t segments = piece_count(softmax->length, SEGMENT), units = softmax->rows * segments;
    double segment_ns = 7 * (double)MIN(softmax->length, SEGMENT) + 30;
    if (segments > 1) {
        add_phase(&recipe, measure_segments, units, segment_ns);
        add_phase(&recipe, measure_rows, softmax->rows, 7 * (double)segments);
        recipe.scratch_bytes = (uint64_t)units * sizeof(struct measure);
    }
    add_phase(&recipe, write_segments, units, segment_ns);
    return recipe;
}
