/* One rule for each kind of step, which makes one job's step serve all the jobs of a batch. */
#pragma once

#include "kernels/step.h"

enum {
    MAX_HELPER_STEPS = FORMULA_MAX_INPUTS
};

/* A step whose operands are those of the batch's first job. */
struct batched_step {
    struct step step;
    int64_t jobs;
    struct step_operands operands;
    /* For each operand, the bytes from one job's to the next: 0 where they share it. */
    int64_t job_strides[STEP_MAX_OPERANDS];

    /* Steps that a rule puts first, and the part of the arena that they may write. */
    struct step helpers[MAX_HELPER_STEPS];
    unsigned helper_count;
    struct operand spare;
};

/* The step's formula, or null. */
struct elements *batch_elements(struct step *step);
/* Whether this file knows the kind, and so all the constants that the step reads. */
bool batch_knows(const struct step *step);
/* False if there is no rule for this step, or none for its layout. It must then run once for each
 * job, and what the rule has changed must be discarded. */
bool batch_apply_rule(struct batched_step *batched);
