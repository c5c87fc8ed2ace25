/* Encodes formulas for the interpreter. */
#include "kernels/cuda/formula/formulas.h"

_Static_assert((int)FORMULA_MAX_REGISTERS <= NO_TARGET && FORMULA_MAX_CONSTANTS <= 16 &&
                   DTYPE_END <= 16 && OPCODE_COUNT <= 256 && FORMULA_MAX_LENGTH < 128,
               "the fields of a word are wide enough");

enum {
    NO_INSTRUCTION = FORMULA_MAX_LENGTH
};

/* Which instructions an instruction reads, and how others read it. */
struct flow {
    uint8_t operand_count, from[3];
    uint8_t constant; /* the operand that joins its word, or NO_INSTRUCTION */
    bool has_word;    /* false for a constant that joins all that read it */
    bool needs_register;
};

static uint8_t operand_count(uint8_t opcode) {
    static const uint8_t counts[OPCODE_COUNT] = {
        [OP_CAST] = 1,
        [OP_WHERE] = 3,
#define OPERATION(code, name, arity, ...) [OP_##code] = (arity),
#include "kernels/operations.def"
#undef OPERATION
    };
    return counts[opcode];
}

static void trace_flows(const struct formula *formula, struct flow *flows) {
    uint8_t writers[FORMULA_MAX_REGISTERS] = {0};
    for (uint8_t at = 0; at < formula->length; at++) {
        struct instruction op = formula->code[at];
        struct flow *flow = &flows[at];
        *flow = (struct flow){.operand_count = operand_count(op.opcode),
                              .constant = NO_INSTRUCTION,
                              .has_word = op.opcode != OP_CONSTANT || at + 1 == formula->length};
        const uint8_t operands[] = {op.a, op.b, op.c};
        for (uint8_t i = 0; i < flow->operand_count && i < sizeof operands; i++) {
            uint8_t from = flow->from[i] = writers[operands[i]];
            if (op.opcode > OP_WHERE && formula->code[from].opcode == OP_CONSTANT &&
                flow->constant == NO_INSTRUCTION)
                flow->constant = from;
            flows[from].has_word |= from != flow->constant;
        }
        writers[op.target] = at;
    }
}

/* Also notes which of the operands need a register. */
static uint32_t choose_flags(uint8_t opcode, struct flow *flows, uint32_t at, uint32_t previous) {
    const struct flow *flow = &flows[at];
    uint32_t flags = opcode > OP_WHERE && flow->operand_count == 1 ? B_IS_PREVIOUS : 0;
    for (uint32_t i = 0; i < flow->operand_count; i++) {
        if (flow->from[i] == flow->constant)
            flags |= A_IS_CONSTANT << i;
        else if (flow->from[i] == previous && opcode != OP_WHERE)
            flags |= A_IS_PREVIOUS << i;
        else
            flows[flow->from[i]].needs_register = true;
    }
    return flags;
}

uint32_t encode_program(const struct formula *formula, struct program *program) {
    struct flow flows[FORMULA_MAX_LENGTH];
    uint32_t flags[FORMULA_MAX_LENGTH], register_count = 1, inputs_seen = 0;
    trace_flows(formula, flows);
    for (uint32_t at = 0, previous = NO_INSTRUCTION; at < formula->length; at++) {
        flags[at] = choose_flags(formula->code[at].opcode, flows, at, previous);
        if (flows[at].has_word)
            previous = at;
    }
    program->summary = (struct summary){.dtype = formula->result_dtype};
    for (uint32_t at = 0; at < formula->length; at++) {
        const struct flow *flow = &flows[at];
        struct instruction op = formula->code[at];
        if (!flow->has_word)
            continue;
        if (op.opcode > OP_WHERE)
            op.c = is_predicate(op.opcode) ? GPUOPS_BOOL : op.dtype;
        if (op.opcode == OP_INPUT && ++inputs_seen == 2)
            program->summary.second_input = program->summary.length;
        if (flow->needs_register)
            register_count = MAX(register_count, op.target + 1U);
        else
            op.target = NO_TARGET;
        uint32_t constant = op.opcode == OP_CONSTANT ? at : flow->constant;
        program->words[program->summary.length++] = (struct word){
            .value = constant == NO_INSTRUCTION ? 0 : formula->code[constant].a,
            .flags = flags[at],
            .code = op.opcode | op.dtype << CODE_DTYPE | op.target << CODE_TARGET | op.a << CODE_A |
                    op.b << CODE_B | op.c << CODE_C,
        };
    }
    return register_count;
}

uint32_t map_pack_length(const struct map_step *map) {
    bool halves = map->output.at.on_host && dtype_size(map->output.at.dtype) == 8;
    for (uint32_t i = 0; i < map->elements.formula.input_count; i++) {
        const struct operand *input = &map->elements.inputs[i].at;
        halves |= input->on_host && dtype_size(input->dtype) == 8;
    }
    return halves ? 2 : PACK_LENGTH;
}
