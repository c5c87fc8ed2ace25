/* Finds functions by name, and lists them. */
#include "server/plan/language/function.h"

#include "proto/util.h"
#include "server/plan/language/expr.h"

static const struct function *const families[] = {
    elementwise_functions, reduction_functions, ordering_functions,   product_functions,
    softmax_functions,     search_functions,    set_functions,        indexing_functions,
    nonzero_functions,     counting_functions,  property_functions,   shaping_functions,
    creation_functions,    composite_functions, attention_functions,  window_functions,
    extending_functions,   einsum_functions,    scatter_functions,    interpolation_functions,
    assignment_functions,  running_functions,   statistics_functions, signal_functions,
    random_functions,      fourier_functions,   linalg_functions,
};

static const char *const aliases[][2] = {
    {"absolute", "abs"},
    {"acos", "arccos"},
    {"amax", "max"},
    {"amin", "min"},
    {"around", "round"},
    {"asarray", "array"},
    {"asin", "arcsin"},
    {"atan", "arctan"},
    {"atan2", "arctan2"},
    {"bitwise_not", "invert"},
    {"concat", "concatenate"},
    {"copy", "array"},
    {"fix", "trunc"},
    {"flatten", "ravel"},
    {"mod", "remainder"},
    {"permute_dims", "transpose"},
    {"pow", "power"},
    {"asinh", "arcsinh"},
    {"acosh", "arccosh"},
    {"atanh", "arctanh"},
    {"true_divide", "divide"},
    {"bitwise_invert", "invert"},
    {"bitwise_left_shift", "left_shift"},
    {"bitwise_right_shift", "right_shift"},
};

const struct function *function_find(struct word name) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const struct function *function = families[i]; function->name; function++)
            if (word_is(name, function->name))
                return function;
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (word_is(name, aliases[i][0]))
            return function_find(word_of(aliases[i][1]));
    return NULL;
}

struct spelling_hint function_hint(struct word name) {
    struct spelling spelling = spelling_start(name.start, (size_t)name.length);
    struct function_help help;
    for (size_t i = 0; expression_function(i, &help); i++)
        spelling_offer(&spelling, help.name);
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        spelling_offer(&spelling, aliases[i][0]);
    return spelling_hint(&spelling);
}

bool expression_function(size_t index, struct function_help *help) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const struct function *function = families[i]; function->name; function++)
            if (!index--) {
                *help =
                    (struct function_help){function->name, function->signature, function->summary};
                return true;
            }
    return false;
}
