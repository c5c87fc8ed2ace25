/* How a family of steps describes its work: as phases of equal, independent units.
 *
 * The backend groups units into parts and slices. What a unit does depends on the step alone, so
 * no result depends on that grouping or on the number of workers. */
#pragma once

#include "kernels/cpu/cpu.h"

enum {
    MAX_PHASES = 4
};

/* One run of a step. */
struct run {
    const struct step *step;
    void *at[STEP_MAX_OPERANDS]; /* in the order of steps.def; null for an absent one */
    uint64_t constants[FORMULA_MAX_CONSTANTS];
    void *scratch;
    struct step_report *report;
    int64_t round;
};

/* Does units `first` up to `end`. */
typedef void unit_function(const struct run *run, int64_t first, int64_t end, void *workspace);

/* Phases run one after the other, and so do the rounds of one, each over all of its units. */
struct phase {
    unit_function *function;
    int64_t rounds, units;
    double unit_ns;
};

/* All the work of one step. */
struct recipe {
    const struct elements *elements; /* if it has a formula */
    struct phase phases[MAX_PHASES];
    size_t phase_count;
    uint64_t scratch_bytes;
};

static inline void add_rounds(struct recipe *recipe, unit_function *function, int64_t rounds,
                              int64_t units, double unit_ns) {
    recipe->phases[recipe->phase_count++] = (struct phase){function, rounds, units, unit_ns};
}

static inline void add_phase(struct recipe *recipe, unit_function *function, int64_t units,
                             double unit_ns) {
    add_rounds(recipe, function, 1, units, unit_ns);
}

/* For an FFT or a factorisation, whose unit needs `bytes` of memory. Units run one at a time, each
 * as a round that has the scratch, if a worker's workspace is too small, or if they are so long
 * that they would keep every worker from other jobs. */
static inline bool units_run_serially(uint64_t bytes, double unit_ns) {
    return bytes > WORKSPACE_BYTES || unit_ns > 5 * SLICE_NS;
}

static inline int64_t piece_count(int64_t length, int64_t piece_length) {
    return (length + piece_length - 1) / piece_length;
}

/* The length of piece number `piece`: the last may be short. */
static inline int64_t piece_size(int64_t length, int64_t piece_length, int64_t piece) {
    return MIN(piece_length, length - piece * piece_length);
}

#define STEP(kind, name, ...) struct recipe name##_recipe(const struct step *step);
#include "kernels/steps.def"
