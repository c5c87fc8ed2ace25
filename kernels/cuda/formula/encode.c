/* Encodes formulas for the interpreter, and small steps as express packets. */
#include "kernels/cuda/express/express.h"
#include "kernels/cuda/formula/formulas.h"

#include <string.h>

_Static_assert((int)FORMULA_MAX_REGISTERS <= NO_TARGET && FORMULA_MAX_CONSTANTS <= 16 &&
                   DTYPE_END <= 16 && OPCODE_COUNT <= 256 && FORMULA_MAX_LENGTH < 128,
               "the fields of a word are wide enough");
_Static_assert((int)EXPRESS_PACKET_WORDS > FORMULA_MAX_LENGTH, "a packet holds any formula");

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
        for (uint8_t i = 0; i < flow->operand_count; i++) {
            uint8_t from = flow->from[i] = writers[(uint8_t[]){op.a, op.b, op.c}[i]];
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

static void add_patch(struct packet *packet, uint32_t word, uint32_t buffer) {
    packet->patches[packet->patch_count++] = (struct patch){(uint16_t)word, (uint16_t)buffer};
}

static void add_operand(struct packet *packet, uint32_t word, const struct operand *operand) {
    add_patch(packet, word, operand->buffer);
    packet->words[word].value = (uint64_t)operand->offset;
}

static void add_constant(struct packet *packet, uint32_t word, const struct elements *elements) {
    uint64_t number = packet->words[word].value;
    uint32_t buffer = elements->constant_buffers[number];
    packet->words[word].value = buffer ? 0 : elements->constants[number];
    if (buffer)
        add_patch(packet, word, buffer);
}

static bool add_input(struct packet *packet, uint32_t word, const struct strided *input,
                      uint32_t rank) {
    for (uint32_t i = 0; i < rank; i++) {
        int64_t stride = input->stride[rank - 1 - i];
        if (stride < INT16_MIN || stride > INT16_MAX)
            return false;
        packet->words[word].stride[i] = (int16_t)stride;
    }
    add_operand(packet, word, &input->at);
    return true;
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
        encode_program(formula, &program) > EXPRESS_REGISTERS)
        return NULL;

    uint32_t word_count = program.summary.length + 1;
    struct packet *packet =
        calloc(1, sizeof *packet + word_count * (sizeof(struct word) + sizeof(struct patch)));
    if (!packet)
        return NULL;
    packet->word_count = word_count;
    packet->patches = (struct patch *)(packet->words + word_count);
    struct word *header = packet->words;
    program.summary.pack_length = pack_length;
    memcpy(&header->code, &program.summary, sizeof header->code);
    header->code &= (1U << CODE_LAP) - 1;
    header->shape[0] = elements->rank ? elements->shape[elements->rank - 1] : 1;
    header->shape[1] = count;
    memcpy(header + 1, program.words, program.summary.length * sizeof(struct word));

    add_operand(packet, 0, &map->output.at);
    bool fits = true;
    for (uint32_t at = 1; fits && at < word_count; at++) {
        const struct word *word = &packet->words[at];
        uint8_t opcode = (uint8_t)word->code;
        if (opcode == OP_INPUT)
            fits =
                add_input(packet, at, &elements->inputs[word->code >> CODE_A & 15], elements->rank);
        else if (opcode == OP_CONSTANT || word->flags & (A_IS_CONSTANT | B_IS_CONSTANT))
            add_constant(packet, at, elements);
    }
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
