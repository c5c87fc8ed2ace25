/* isin, by a hash set of the values. */
#include "server/plan/language/functions/families.h"

#include <sys/random.h>

/* Secret, so that nobody can choose values that collide. No result depends on it. */
static uint64_t set_seed = 0x9e3779b97f4a7c15;

__attribute__((constructor)) static void choose_set_seed(void) {
    if (getrandom(&set_seed, sizeof set_seed, 0) == sizeof set_seed)
        set_seed |= 1;
}

static struct value build_isin(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *values = to_array(graph, args[1]);
    struct array_type type = x->type;
    type.dtype = GPUOPS_BOOL;
    const struct lazy *found = lazy_filled(graph, type, truth_value(false));
    if (lazy_count(x) && lazy_count(values)) {
        gpuops_dtype ours = x->type.dtype, theirs = values->type.dtype;
        if (dtype_is_float(ours) && !dtype_is_float(theirs))
            values = lazy_cast(graph, values, dtype_promote(ours, theirs));
        else if (dtype_is_float(theirs) && !dtype_is_float(ours))
            x = lazy_cast(graph, x, dtype_promote(ours, theirs));
        struct step make = {STEP_MAKE_SET, .set = {.length = lazy_count(values)}};
        struct set_operand *set = &make.set.set;
        *set = (struct set_operand){.seed = set_seed, .bits = 4};
        set->mixes_signs = (x->type.dtype == GPUOPS_U64) != (values->type.dtype == GPUOPS_U64);
        while (1LL << (set->bits - 1) < make.set.length)
            set->bits++;
        step_bind_input(graph, &make, &make.set.input, values);
        step_bind_output(
            graph, &set->table,
            (struct array_type){.dtype = GPUOPS_U64, .rank = 1, .shape = {set_table_words(set)}});
        step_emit(graph, &make);

        struct step step = {STEP_ISIN, .set = {.set = *set, .length = lazy_count(x)}};
        step_bind_input(graph, &step, &step.set.input, x);
        found = step_bind_output(graph, &step.set.output, type);
        step_emit(graph, &step);
    }
    return array_value(
        to_flag(graph, args[2], "invert") ? lazy_apply(graph, OP_LOGICAL_NOT, found, NULL) : found);
}

const struct function set_functions[] = {
    FUNCTION("isin", "x, values, *, invert=False", "whether each element of x is among the values",
             .build = build_isin, .elementwise_parameters = PARAMETER(0)),
    {0},
};
