/* The functions of the language. Each file in functions/ has one family, with its table. */
#pragma once

#include "server/plan/language/lexer.h"
#include "server/plan/language/spelling.h"

struct graph;

enum {
    MAX_PARAMETERS = 8
};

struct function {
    const char *name, *signature, *summary;
    /* Either this, which gets a value for each parameter, and the row's `variant`; */
    struct value (*build)(struct graph *graph, const struct value *args, int variant);
    const char *text; /* or an expression in the parameters */
    int variant;
    uint8_t width; /* the length of the tuple that it gives, if that is fixed */
    /* These have a PARAMETER bit for each parameter that: */
    uint8_t free_parameters;        /* only makes a constant of a number: see numbers.h */
    uint8_t searched_parameters;    /* may have any number of rows, with no new plan */
    uint8_t elementwise_parameters; /* is read element by element */
    bool takes_bare_tuple;          /* x.f(1, 2) means f(x, (1, 2)) */
};

#define PARAMETER(position) (1 << (position))

/* A table's row. The parser reads the parameters and their defaults from the signature. */
#define FUNCTION(name_, parameters, summary_, ...) \
    { .name = name_, .signature = name_ "(" parameters ")", .summary = summary_, __VA_ARGS__ }

/* Each ends with an empty row. */
extern const struct function elementwise_functions[], reduction_functions[], ordering_functions[],
    product_functions[], softmax_functions[], search_functions[], set_functions[],
    indexing_functions[], nonzero_functions[], counting_functions[], property_functions[],
    shaping_functions[], creation_functions[], composite_functions[], attention_functions[],
    window_functions[], extending_functions[], einsum_functions[], scatter_functions[],
    interpolation_functions[], assignment_functions[], running_functions[], statistics_functions[],
    signal_functions[], random_functions[], fourier_functions[], linalg_functions[];

const struct function *function_find(struct word name);
struct spelling_hint function_hint(struct word name);
/* Whether NumPy has this function, and the language does not. */
bool function_is_unsupported(struct word name);
