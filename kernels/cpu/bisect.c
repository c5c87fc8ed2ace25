/* Finds where values belong among sorted elements. A unit is a value. */
#include "kernels/bisect.h"
#include "kernels/cpu/family.h"

enum {
    SORTED,
    VALUES,
    OUTPUT,
};

static void bisect_values(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct bisect_step *step = &run->step->bisect;
    gpuops_dtype dtype = step->sorted.dtype;
    for (int64_t i = first; i < end; i++)
        ((int64_t *)run->at[OUTPUT])[i] =
            count_before(dtype, run->at[SORTED], step->length,
                         scalar_load(dtype, run->at[VALUES], i), step->counts_equal);
}

struct recipe bisect_recipe(const struct step *step) {
    struct recipe recipe = {0};
    add_phase(&recipe, bisect_values, step->bisect.count,
              10 * (1 + log2((double)step->bisect.length)));
    return recipe;
}
