/* Turns a step's shape and strides into what a kernel walks, and estimates the walk. */
#include "kernels/cuda/formula/formulas.h"

_Static_assert((int)LAYOUT_MAX_RANK == GPUOPS_MAX_RANK, "a layout holds any shape");

struct divisor make_divisor(uint64_t value) {
    uint32_t shift = value > 1 ? 64 - __builtin_clzll(value - 1) : 0;
    unsigned __int128 power = (unsigned __int128)1 << (63 + shift);
    return (struct divisor){value, (uint64_t)((power + value - 1) / value), shift};
}

uint64_t element_count(const struct elements *elements, uint32_t first_axis, uint32_t end_axis) {
    uint64_t count = 1;
    for (uint32_t axis = first_axis; axis < end_axis; axis++)
        count *= (uint64_t)elements->shape[axis];
    return count;
}

static uint32_t step_axis(const struct elements *elements, uint32_t slowest, uint32_t layout_axis) {
    return (slowest + elements->rank - 1 - layout_axis) % elements->rank;
}

void walk_init(struct walk *walk, const struct elements *elements, const struct strided *operand,
               uint32_t slowest) {
    int64_t dense_stride = 1;
    walk->dense = true;
    for (uint32_t i = 0; i < elements->rank; i++) {
        uint32_t axis = step_axis(elements, slowest, i);
        walk->stride[i] = operand->stride[axis];
        walk->dense &= operand->stride[axis] == dense_stride;
        dense_stride *= elements->shape[axis];
    }
}

void layout_init(struct layout *layout, const struct elements *elements, uint32_t slowest) {
    layout->rank = elements->rank;
    for (uint32_t i = 0; i < elements->rank; i++)
        layout->axes[i] = make_divisor((uint64_t)elements->shape[step_axis(elements, slowest, i)]);
    for (uint32_t i = 0; i < elements->formula.input_count; i++)
        walk_init(&layout->inputs[i], elements, &elements->inputs[i], slowest);
}

bool walk_bind(struct walk *walk, const struct operand *operand, const uint64_t *buffers) {
    walk->address = (uintptr_t)operand_pointer(operand, buffers);
    return walk->dense && walk->address % VECTOR_BYTES == 0;
}

bool layout_bind(struct layout *layout, const struct elements *elements, const uint64_t *buffers) {
    elements_constants(elements, buffers, layout->constants);
    bool plain = true;
    for (uint32_t i = 0; i < elements->formula.input_count; i++)
        plain &= walk_bind(&layout->inputs[i], &elements->inputs[i].at, buffers);
    return plain;
}

uint32_t input_bytes(const struct elements *elements) {
    uint32_t bytes = 0;
    for (uint32_t i = 0; i < elements->formula.input_count; i++)
        bytes += dtype_size(elements->inputs[i].at.dtype);
    return bytes;
}

/* Roughly the machine instructions that each of a formula's takes. */
static uint32_t instruction_cost(const struct cuda_backend *cuda,
                                 const struct instruction *instruction) {
    static const unsigned char typings[OPCODE_COUNT] = {
#define OPERATION(code, name, arity, typing, ...) [OP_##code] = TYPING_##typing,
#include "kernels/operations.def"
#undef OPERATION
    };
    enum typing typing = typings[instruction->opcode];
    uint32_t cost = typing == TYPING_COUNTED || typing == TYPING_HASH ? 60
                    : typing == TYPING_FLOAT                          ? 20
                    : typing == TYPING_QUOTIENT                       ? 10
                                                                      : 1;
    return instruction->dtype == GPUOPS_F64 ? cuda->f64_cost * cost : cost;
}

/* What a broadcast repeats comes from the cache; a wide stride wastes most of each sector. */
static double bytes_read(const struct elements *elements, const struct strided *input) {
    const double sector = 32;
    double count = 1, size = (double)dtype_size(input->at.dtype), gap = sector;
    for (uint32_t axis = 0; axis < elements->rank; axis++) {
        if (input->stride[axis] || input->at.on_host)
            count *= (double)elements->shape[axis];
        if (input->stride[axis])
            gap = MIN(gap, size * (double)llabs(input->stride[axis]));
    }
    return count * gap;
}

uint64_t formula_ns(const struct cuda_backend *cuda, const struct elements *elements,
                    const struct operand *output, uint64_t output_count) {
    const double most = 1e18, instructions_per_ns = 150.0 * cuda->properties.multiProcessorCount;
    double bytes[2] = {0, 0}, cost = 4;
    bytes[output->on_host] = (double)output_count * (double)dtype_size(output->dtype);
    for (uint32_t i = 0; i < elements->formula.input_count; i++)
        bytes[elements->inputs[i].at.on_host] += bytes_read(elements, &elements->inputs[i]);
    for (uint32_t i = 0; i < elements->formula.length; i++)
        cost += instruction_cost(cuda, &elements->formula.code[i]);
    double computing =
        cost * (double)element_count(elements, 0, elements->rank) / instructions_per_ns;
    uint64_t moving =
        estimate_ns(cuda, (uint64_t)MIN(bytes[false], most), (uint64_t)MIN(bytes[true], most));
    return MAX(moving, (uint64_t)MIN(computing, most));
}
