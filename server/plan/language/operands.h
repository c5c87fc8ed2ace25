/* Lists what a step reads and writes. */
#pragma once

#include "kernels/step.h"

struct step_operands {
    unsigned input_count, count;
    struct operand *all[FORMULA_MAX_INPUTS + 1]; /* the inputs, then the outputs; none is absent */
};

struct step_operands step_operands(struct step *step);
