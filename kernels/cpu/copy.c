/* Copy: a unit is one cache line. */
#include "kernels/cpu/family.h"

#include <string.h>

enum {
    SOURCE,
    TARGET,
    LINE_BYTES = 64,
};

static void copy_lines(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    size_t offset = (size_t)first * LINE_BYTES;
    size_t size = MIN((size_t)end * LINE_BYTES, run->step->copy.size) - offset;
    if (run->at[SOURCE])
        memcpy((char *)run->at[TARGET] + offset, (const char *)run->at[SOURCE] + offset, size);
    else
        memset((char *)run->at[TARGET] + offset, 0, size);
}

struct recipe copy_recipe(const struct step *step) {
    struct recipe recipe = {0};
    add_phase(&recipe, copy_lines, piece_count((int64_t)step->copy.size, LINE_BYTES), 12);
    return recipe;
}
