/* Groups: consecutive steps that a backend may run as one kernel. The planner marks them in its
 * steps, and keeps a group's outputs apart from all else that the group touches. The steps remain
 * the meaning, so a backend may also run them one by one. There are two kinds:
 *
 * - A row group is maps, softmaxes and reductions over the same rows, each of which reads an
 * earlier one's output only in the row that it works on. It gives the same bits as its steps.
 * - A matrix product, and a map that adds a bias to each of its rows. It may round only once. */
#pragma once

#include "kernels/step.h"

enum {
    GROUP_MAX_STEPS = 12,
    GROUP_MAX_VIEWS = 20,
    GROUP_MAX_CONSTANTS = 48,
    GROUP_MAX_RANK = 3,
    GROUP_MAX_LENGTH = 16384, /* of a row, which must fit in a block's registers */
};

/* An operand as rows. Unused members are zero. */
struct row_view {
    struct operand at;
    uint32_t rank; /* of the axes that count the rows, fastest first */
    int64_t shape[GROUP_MAX_RANK], stride[GROUP_MAX_RANK];
    int64_t length, column_stride; /* 1 and 0 where a row has one value */
    bool is_output;
};

struct group_member {
    int64_t length; /* of the rows that it reads */
    unsigned input_count;
    uint8_t inputs[FORMULA_MAX_INPUTS], output; /* views */
};

struct row_group {
    int64_t rows, length; /* the longest */
    unsigned view_count;
    struct row_view views[GROUP_MAX_VIEWS]; /* no two are equal */
    struct group_member members[GROUP_MAX_STEPS];
};

static inline bool group_takes_kind(enum step_kind kind) {
    return kind == STEP_MAP || kind == STEP_REDUCE || kind == STEP_SOFTMAX;
}

/* Null for a softmax. */
static inline const struct elements *group_elements(const struct step *step) {
    return step->kind == STEP_MAP      ? &step->map.elements
           : step->kind == STEP_REDUCE ? &step->reduce.elements
                                       : NULL;
}

/* False if these steps cannot be a row group, or would gain nothing. Operands that start at
 * different places are taken not to overlap. */
bool group_describe(const struct step *const *steps, size_t count, struct row_group *group);
/* Whether the two are different columns of one matrix. */
bool row_views_interleave(const struct row_view *a, const struct row_view *b);

/* The vector that the map adds to each row of the product; null if it does anything else. */
const struct operand *product_bias(const struct step *product, const struct step *map);
