/* Softmax, in doubles. A unit is a segment of a row; a longer row is measured first. */
#include "kernels/cpu/block.h"
#include "kernels/cpu/family.h"

enum {
    INPUT,
    OUTPUT,
    SEGMENT = 1 << 14,
};

struct measure {
    double largest; /* the largest value */
    double sum;     /* of exp(value - largest) */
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
static double find_largest(const double *values, int64_t count) {
    double largest = -__DBL_MAX__;
    for (int64_t i = 0; i < count; i++)
        largest = MAX(values[i], largest);
    return largest;
}

static double exponentiate(double *values, int64_t count, double largest) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i] = exp(values[i] - largest);
    return sum;
}

static void measure_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    for (int64_t unit = first; unit < end; unit++) {
        int64_t count = load_segment(run, unit, workspace).count;
        double largest = find_largest(workspace, count);
        ((struct measure *)run->scratch)[unit] =
            (struct measure){largest, exponentiate(workspace, count, largest)};
    }
}

/* The row's measure replaces that of its first segment. */
static void measure_rows(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    int64_t segments = piece_count(run->step->softmax.length, SEGMENT);
    for (int64_t row = first; row < end; row++) {
        struct measure *measures = (struct measure *)run->scratch + row * segments;
        struct measure whole = {measures[0].largest, 0};
        for (int64_t i = 1; i < segments; i++)
            whole.largest = MAX(whole.largest, measures[i].largest);
        for (int64_t i = 0; i < segments; i++)
            whole.sum += measures[i].sum * exp(measures[i].largest - whole.largest);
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
            row.largest = find_largest(values, segment.count);
            row.sum = exponentiate(values, segment.count, row.largest);
        } else {
            row = ((const struct measure *)run->scratch)[segment.row * segments];
            exponentiate(values, segment.count, row.largest);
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
