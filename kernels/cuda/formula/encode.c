/* Encodes formulas for the interpreter, and small steps as express packets. */
#include "kernels/cuda/express/express.h"
#include "kernels/cuda/formula/formulas.h"

#include <string.h>

_Static_assert(FORMULA_MAX_REGISTERS <= 16 && FORMULA_MAX_CONSTANTS <= 16 && DTYPE_END <= 16 &&
                   OPCODE_COUNT <= 256 && FORMULA_MAX_LENGTH < 128,
               "the fields of a word are wide enough");
_Static_assert((int)EXPRESS_PACKET_WORDS > FORMULA_MAX_LENGTH, "a packet holds any formula");

uint32_t encode_program(const struct formula *formula, const uint64_t *constants,
                        struct program *program) {
    uint32_t register_count = 1, inputs_seen = 0;
    program->summary = (struct summary){.length = formula->length, .dtype = formula->result_dtype};
    for (uint32_t at = 0; at < formula->length; at++) {
        struct instruction op = formula->code[at];
        if (op.opcode > OP_WHERE)
            op.c = is_predicate(op.opcode) ? GPUOPS_BOOL : op.dtype;
        if (op.opcode == OP_INPUT && ++inputs_seen == 2)
            program->summary.second_input = at;
        /* The result never reaches a register. */
        if (at + 1 < formula->length)
            register_count = MAX(register_count, op.target + 1U);
        program->words[at] = (struct word){
            .value = op.opcode == OP_CONSTANT ? constants[op.a] : 0,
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

static bool add_operand(struct packet *packet, uint32_t word, const struct operand *operand) {
    if (packet->operand_count == COUNT_OF(packet->operands))
        return false;
    packet->operands[packet->operand_count].word = word;
    packet->operands[packet->operand_count++].buffer = operand->buffer;
    packet->words[word].value = (uint64_t)operand->offset;
    return true;
}

static bool add_input(struct packet *packet, uint32_t word, const struct strided *input,
                      uint32_t rank) {
    for (uint32_t i = 0; i < rank; i++) {
        int64_t stride = input->stride[rank - 1 - i];
        if (stride < INT16_MIN || stride > INT16_MAX)
            return false;
        packet->words[word].stride[i] = (int16_t)stride;
    }
    return add_operand(packet, word, &input->at);
}

static struct packet *encode_map(const struct map_step *map) {
    const struct elements *elements = &map->elements;
    const struct formula *formula = &elements->formula;
    uint64_t count = element_count(elements, 0, elements->rank);
    uint32_t pack_length = map_pack_length(map);
    struct walk output;
    struct program program;
    walk_init(&output, elements, &map->output, 0);
    if (elements->rank > 2 || count > EXPRESS_MAX_PACKS * pack_length || !output.dense ||
        encode_program(formula, elements->constants, &program) > EXPRESS_REGISTERS)
        return NULL;

    struct packet *packet = calloc(1, sizeof *packet + (formula->length + 1) * sizeof(struct word));
    if (!packet)
        return NULL;
    packet->word_count = formula->length + 1;
    struct word *header = packet->words;
    program.summary.pack_length = pack_length;
    memcpy(&header->code, &program.summary, sizeof header->code);
    header->code &= (1U << CODE_LAP) - 1;
    header->shape[0] = elements->rank ? elements->shape[elements->rank - 1] : 1;
    header->shape[1] = count;
    memcpy(header + 1, program.words, formula->length * sizeof(struct word));

    bool fits = add_operand(packet, 0, &map->output.at);
    for (uint32_t at = 0; fits && at < formula->length; at++)
        if (formula->code[at].opcode == OP_INPUT)
            fits =
                add_input(packet, at + 1, &elements->inputs[formula->code[at].a], elements->rank);
    if (fits)
        return packet;
    free(packet);
    return NULL;
}

/* As a map of unsigned integers, from an input or from the constant 0. */
static struct packet *encode_copy(const struct copy_step *copy) {
    bool has_source = copy->source.dtype;
    uint64_t bits = copy->size | (uint64_t)copy->target.offset |
                    (has_source ? (uint64_t)copy->source.offset : 0);
    gpuops_dtype dtype = bits % 4 == 0 ? GPUOPS_U32 : bits % 2 == 0 ? GPUOPS_U16 : GPUOPS_U8;
    struct map_step map = {
        .elements.rank = 1,
        .elements.shape = {(int64_t)(copy->size / dtype_size(dtype))},
        .elements.formula = {.length = 1,
                             .input_count = has_source,
                             .constant_count = !has_source,
                             .result_dtype = dtype,
                             .code = {{.opcode = has_source ? OP_INPUT : OP_CONSTANT,
                                       .dtype = dtype}}},
        .elements.inputs = {{.at = copy->source, .stride = {1}}},
        .output = {.at = copy->target, .stride = {1}},
    };
    map.elements.inputs[0].at.dtype = map.output.at.dtype = dtype;
    return encode_map(&map);
}

struct packet *encode_packet(const struct step *step) {
    return step->kind == STEP_MAP    ? encode_map(&step->map)
           : step->kind == STEP_COPY ? encode_copy(&step->copy)
                                     : NULL;
}
