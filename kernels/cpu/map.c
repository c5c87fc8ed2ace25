/* Map: a unit is one block of elements. */
#include "kernels/cpu/evaluate.h"
#include "kernels/cpu/family.h"

enum {
    OUTPUT = FORMULA_MAX_INPUTS
};

static void map_blocks(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct map_step *map = &run->step->map;
    int64_t total = axes_count(&map->elements, 0, map->elements.rank);
    for (int64_t block = first; block < end; block++) {
        int64_t position = block * BLOCK_LENGTH, count = piece_size(total, BLOCK_LENGTH, block);
        const void *values =
            evaluate(&map->elements, run->at, run->constants, position, count, workspace);
        store_strided(&map->elements, &map->output, run->at[OUTPUT], position, count, values);
    }
}

struct recipe map_recipe(const struct step *step) {
    const struct elements *elements = &step->map.elements;
    struct recipe recipe = {.elements = elements};
    int64_t total = axes_count(elements, 0, elements->rank);
    add_phase(&recipe, map_blocks, piece_count(total, BLOCK_LENGTH),
              element_ns(elements) * (double)MIN(total, BLOCK_LENGTH));
    return recipe;
}
