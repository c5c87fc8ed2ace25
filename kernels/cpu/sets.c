/* Making a hash set, and looking elements up in it. A unit is an element, or a word to clear. */
#include "kernels/cpu/family.h"
#include "kernels/keys.h"

enum {
    INPUT,
    TABLE,
    OUTPUT,
};

static void clear_table(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    memset((uint64_t *)run->at[TABLE] + first, 0, (size_t)(end - first) * sizeof(uint64_t));
}

static void add_values(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct set_step *step = &run->step->set;
    struct key_set set = key_set_at(&step->set, run->at[TABLE]);
    for (int64_t i = first; i < end; i++) {
        uint64_t key = key_load(step->input.dtype, run->at[INPUT], i);
        if (!key_is_nan(step->input.dtype, key))
            set_add(&set, key);
    }
}

static void look_up(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct set_step *step = &run->step->set;
    struct key_set set = key_set_at(&step->set, run->at[TABLE]);
    for (int64_t i = first; i < end; i++) {
        uint64_t key = key_load(step->input.dtype, run->at[INPUT], i);
        ((uint8_t *)run->at[OUTPUT])[i] =
            set_may_have(&set, run->at[TABLE], key) && set_has(&set, key);
    }
}

struct recipe make_set_recipe(const struct step *step) {
    struct recipe recipe = {0};
    add_phase(&recipe, clear_table, set_table_words(&step->set.set), 1);
    add_phase(&recipe, add_values, step->set.length, 40);
    return recipe;
}

struct recipe isin_recipe(const struct step *step) {
    struct recipe recipe = {0};
    add_phase(&recipe, look_up, step->set.length, 10);
    return recipe;
}
