/* The expression language: text to a program, and a program with its arguments' types to a plan.
 * Pure: nothing here knows a client, an address or a device. */
#pragma once

#include "kernels/step.h"
#include "proto/limits.h"
#include "server/plan/language/bundle.h"

struct expression;

bool expression_parse(const char *text, size_t length, struct expression **expression,
                      struct error *error);
void expression_free(struct expression *expression);
/* The variables that it reads before assigning them, in order of appearance. Those that have a
 * constant's name (pi, e, nan, inf) are optional, and come after the required ones.
 *
 * Last come *members*: w["key"], where w is a variable, is a variable of its own while there is
 * room for one. Its name is the key. Any further ones are found in w's `bundle`, when planning. */
size_t expression_variable_count(const struct expression *expression);
size_t expression_required_count(const struct expression *expression);
const char *expression_variable(const struct expression *expression, size_t index);
/* The count of those that are not members. */
size_t expression_named_count(const struct expression *expression);
/* The variable that a member is taken from. */
size_t expression_member_parent(const struct expression *expression, size_t index);
bool expression_has_calls(const struct expression *expression);
size_t expression_result_count(const struct expression *expression);
/* A bit for each variable that is used only in the rows, filters, biases and ids of searches. */
uint64_t expression_searched_variables(const struct expression *expression);
/* A value that the text does not read is ignored. But one named for an option that a call leaves
 * out, such as `axis`, was meant for that call, and is refused. */
bool expression_check_spare(const struct expression *expression, const char *name,
                            struct error *error);

struct function_help {
    const char *name, *signature, *summary;
};
/* Every function of the language, the named operations included. False past the last. */
bool expression_function(size_t index, struct function_help *help);

enum argument_kind {
    ARGUMENT_ARRAY,
    ARGUMENT_INT, /* weak scalars, which may also be an axis, a k or a length */
    ARGUMENT_UINT,
    ARGUMENT_FLOAT,
    ARGUMENT_TRUTH,
};

enum collection_part {
    PART_NONE,
    PART_COLLECTION,    /* itself, as a bool for each stored row that says whether it is live */
    PART_COLUMN,        /* c["name"], of which only the live rows count */
    PART_STORED_COLUMN, /* for a filter or a search, dead rows included */
    PART_LIVE_MASK,     /* the one that says which rows of those are live */
};

struct argument {
    enum argument_kind kind;
    bool on_host;
    /* A bit for each result whose memory overlaps this array; and for each that starts at the same
     * address too. */
    uint16_t overlaps, coincides;
    const struct bundle *bundle; /* if the array is the bytes of one */
    uint8_t part;                /* an enum collection_part */
    uint8_t collection;          /* the variable that a PART_COLUMN is taken from */
    bool is_text;
    int64_t live_rows; /* of a PART_COLLECTION */
    union {
        struct array_type type;
        int64_t integer;
        uint64_t natural;
        double real;
        bool truth;
    };
};

/* The argument for a variable that the caller left out. False if it is a required one. */
bool expression_variable_default(const struct expression *expression, size_t index,
                                 struct argument *argument);

enum {
    MAX_PROBED = 64,
    MAX_NUMBERS = 128, /* a plan depends on the values of any further ones */
    MAX_PLAN_STEPS = 1024,
    MAX_SEARCH_K = 8192,
    /* Slices cut only between rows, so one row must not take long. */
    MAX_SEARCH_WIDTH = 1 << 20,
    /* A sum of products of bytes must fit 32 bits. */
    MAX_SEARCH_BYTE_WIDTH = 1 << 16,
};

/* All that a plan depends on besides the expression. */
struct plan_request {
    const struct argument *arguments; /* one for each variable */
    uint16_t results_on_host;         /* a bit for each result that may be placed there */
    const int64_t *probed;            /* what the probes so far have found, in order */
    size_t probed_count;
    /* A bit for each variable whose value the plan should leave open if it can: a scalar, or the
     * row count of a searched variable that is on the device and has several rows. Planning may
     * then fail where it would not otherwise, so an error counts only if this is 0. */
    uint64_t free_variables;
    bool gives_up_early; /* with GPUOPS_LIMIT, where planning would take long */
};

/* A temporary's place in its buffer, which later ones may take over. */
struct temporary_place {
    uint64_t offset, bytes;
    uint32_t first_step;
};

/* Buffers are numbered: the variables (a scalar's is unused), the results, then one that holds all
 * the temporaries. Further entries hold no address, but a constant that plan_bind_numbers sets.
 *
 * Where a shape depends on data (x[mask], bincount) the plan is a probe: its results are i64
 * scalars on the host, which are added to `probed` before planning again. */
struct plan {
    struct step *steps;
    size_t step_count;
    bool is_probe;
    size_t result_count;
    uint64_t temporary_bytes;
    struct temporary_place *temporaries; /* in the order of their first steps */
    size_t temporary_count;
    uint64_t specialised; /* the free variables whose values it depends on after all */
    const struct number *numbers;
    size_t number_count;
    struct array_type results[MAX_RESULTS];
};

/* Enough for any plan of an expression, probes included. */
static inline size_t plan_buffer_count(size_t variable_count) {
    return variable_count + MAX_RESULTS + 1 + MAX_NUMBERS;
}

bool plan_make(const struct expression *expression, const struct plan_request *request,
               struct plan **plan, struct error *error);
void plan_free(struct plan *plan);
/* Sets the constants that follow from free variables. False if these values need a plan of their
 * own, or are an error: plan with no free variable then. */
bool plan_bind_numbers(const struct plan *plan, const struct argument *arguments,
                       size_t variable_count, uint64_t *buffers);
/* Whether plan_bind_numbers sets the buffer of the number at this place. */
bool plan_number_has_buffer(const struct plan *plan, size_t place);
