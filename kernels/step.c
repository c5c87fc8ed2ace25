/* The table of steps as data, for code that treats every kind alike. */
#include "kernels/step.h"

#define INPUT(member, traits) \
    { offsetof(struct step, member), traits }
#define OUTPUT(member, traits) INPUT(member, (traits) | IS_OUTPUT)
#define NO_OPERANDS \
    { 0 }
// NOLINTBEGIN(bugprone-macro-parentheses): a member's name cannot be in brackets
#define FORMULA_INPUTS(of)                                                               \
    INPUT(of.inputs[0].at, 0), INPUT(of.inputs[1].at, 0), INPUT(of.inputs[2].at, 0),     \
        INPUT(of.inputs[3].at, 0), INPUT(of.inputs[4].at, 0), INPUT(of.inputs[5].at, 0), \
        INPUT(of.inputs[6].at, 0), INPUT(of.inputs[7].at, 0)
// NOLINTEND(bugprone-macro-parentheses)
_Static_assert(FORMULA_MAX_INPUTS == 8, "FORMULA_INPUTS lists each");

static const struct row {
    unsigned traits;
    struct {
        uint16_t offset; /* in struct step; 0 after the last */
        uint8_t traits;
    } operands[STEP_MAX_OPERANDS];
} rows[] = {
#define STEP(kind, name, traits, ...) {traits, {__VA_ARGS__}},
#define SPECIAL_STEP STEP
#include "kernels/steps.def"
};

bool step_has_trait(const struct step *step, enum step_trait trait) {
    return rows[step->kind].traits & trait;
}

struct step_operands step_operands(const struct step *step) {
    const struct row *row = &rows[step->kind];
    struct step_operands list = {0};
    for (uint8_t i = 0; i < STEP_MAX_OPERANDS && row->operands[i].offset; i++) {
        struct operand *operand = (struct operand *)((char *)step + row->operands[i].offset);
        if (operand->dtype)
            list.all[list.count++] = (struct operand_use){operand, row->operands[i].traits, i};
    }
    return list;
}
