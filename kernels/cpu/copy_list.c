/* A list of copies: a unit is one of them. */
#include "kernels/cpu/family.h"

#include <string.h>

static void copy_entries(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct copy_entry *list = run->at[0];
    for (int64_t i = first; i < end; i++)
        if (list[i].size)
            memcpy((void *)(uintptr_t)list[i].target, (const void *)(uintptr_t)list[i].source,
                   list[i].size);
}

struct recipe copy_list_recipe(const struct step *step) {
    const struct copy_list_step *copies = &step->copy_list;
    struct recipe recipe = {0};
    add_phase(&recipe, copy_entries, copies->count,
              10 + 0.2 * (double)copies->total_bytes / (double)copies->count);
    return recipe;
}
