/* Nonzero. Each segment of the mask is counted, and then fills its own range of the output, so a
 * mask that changes in between cannot move a write. The scratch holds where each range starts. */
#include "kernels/cpu/family.h"

#include <string.h>

enum {
    MASK,
    OUTPUT,
    SEGMENT = 1 << 16,
};

VECTORISED static void count_segments(const struct run *run, int64_t first, int64_t end,
                                      void *workspace) {
    (void)workspace;
    for (int64_t segment = first; segment < end; segment++) {
        const uint8_t *mask = (const uint8_t *)run->at[MASK] + segment * SEGMENT;
        int64_t length = piece_size(run->step->nonzero.length, SEGMENT, segment);
        uint32_t count = 0;
        for (int64_t i = 0; i < length; i++)
            count += mask[i] != 0;
        ((int64_t *)run->scratch)[segment + 1] = count;
    }
}

static void place_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)first, (void)end, (void)workspace;
    const struct nonzero_step *nonzero = &run->step->nonzero;
    int64_t *starts = run->scratch;
    starts[0] = 0;
    for (int64_t i = 0; i < piece_count(nonzero->length, SEGMENT); i++)
        starts[i + 1] = MIN(starts[i] + starts[i + 1], nonzero->count);
}

static void write_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const uint8_t *mask = run->at[MASK];
    const int64_t *starts = run->scratch;
    int64_t *output = run->at[OUTPUT];
    for (int64_t segment = first; segment < end; segment++) {
        int64_t next = starts[segment], stop = starts[segment + 1];
        int64_t last = MIN((segment + 1) * SEGMENT, run->step->nonzero.length);
        for (int64_t i = segment * SEGMENT; i < last && next < stop; i++) {
            output[next] = i;
            next += mask[i] != 0;
        }
        memset(output + next, 0, (size_t)(stop - next) * sizeof *output);
    }
}

/* A unit is one element of the output. */
static void zero_the_rest(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    int64_t found =
        ((const int64_t *)run->scratch)[piece_count(run->step->nonzero.length, SEGMENT)];
    for (int64_t i = MAX(first, found); i < end; i++)
        ((int64_t *)run->at[OUTPUT])[i] = 0;
}

struct recipe nonzero_recipe(const struct step *step) {
    const struct nonzero_step *nonzero = &step->nonzero;
    int64_t segments = piece_count(nonzero->length, SEGMENT);
    double length = (double)MIN(nonzero->length, SEGMENT);
    struct recipe recipe = {.scratch_bytes = (uint64_t)(segments + 1) * sizeof(int64_t)};
    add_phase(&recipe, count_segments, segments, 0.1 * length);
    add_phase(&recipe, place_segments, 1, (double)segments);
    add_phase(&recipe, write_segments, segments, length);
    add_phase(&recipe, zero_the_rest, nonzero->count, 0.1);
    return recipe;
}
