/* Runs a formula over a block of elements, one instruction at a time. */
#include "kernels/cpu/evaluate.h"

#include "kernels/operations.h"
#include "proto/util.h"

/* Goes through a strided operand in runs along its last axis. */
struct walk {
    const struct elements *elements;
    const int64_t *strides;
    int64_t index[GPUOPS_MAX_RANK];
    int64_t offset, stride; /* of the run, in elements */
    int64_t length;         /* up to the end of the last axis */
};

static inline void walk_start(struct walk *walk, const struct elements *elements,
                              const struct strided *operand, int64_t position) {
    *walk =
        (struct walk){.elements = elements, .strides = operand->stride, .stride = 1, .length = 1};
    if (elements->rank == 0)
        return;
    uint32_t last = elements->rank - 1;
    for (uint32_t axis = last; axis > 0; axis--) {
        walk->index[axis] = position % elements->shape[axis];
        position /= elements->shape[axis];
        walk->offset += walk->index[axis] * operand->stride[axis];
    }
    walk->index[0] = position;
    walk->offset += position * operand->stride[0];
    walk->stride = operand->stride[last];
    walk->length = elements->shape[last] - walk->index[last];
}

static inline void walk_on(struct walk *walk) {
    const int64_t *shape = walk->elements->shape;
    for (uint32_t axis = walk->elements->rank; axis-- > 0;) {
        bool is_last = axis + 1 == walk->elements->rank;
        if (is_last) {
            walk->length = shape[axis];
        } else if (walk->index[axis] + 1 < shape[axis]) {
            walk->index[axis]++;
            walk->offset += walk->strides[axis];
            return;
        }
        walk->offset -= walk->index[axis] * walk->strides[axis];
        walk->index[axis] = 0;
    }
}

static const void *load_strided(const struct elements *elements, const struct strided *input,
                                const char *array, int64_t first, int64_t count, char *block) {
    gpuops_dtype dtype = input->at.dtype;
    int64_t size = (int64_t)dtype_size(dtype), value_size = (int64_t)block_value_size(dtype);
    struct walk walk;
    walk_start(&walk, elements, input, first);
    /* Integers are always copied: a divisor must not change between its check and its use. */
    if (walk.stride == 1 && walk.length >= count && (dtype == GPUOPS_F32 || dtype == GPUOPS_F64))
        return array + walk.offset * size;
    for (int64_t done = 0;; walk_on(&walk)) {
        int64_t length = MIN(walk.length, count - done);
        block_load(dtype, block + done * value_size, array + walk.offset * size, walk.stride,
                   length);
        done += length;
        if (done == count)
            return block;
    }
}

void store_strided(const struct elements *elements, const struct strided *output, void *array,
                   int64_t first, int64_t count, const void *block) {
    gpuops_dtype dtype = output->at.dtype;
    int64_t size = (int64_t)dtype_size(dtype), value_size = (int64_t)block_value_size(dtype);
    struct walk walk;
    walk_start(&walk, elements, output, first);
    for (int64_t done = 0;; walk_on(&walk)) {
        int64_t length = MIN(walk.length, count - done);
        char *to = (char *)array + walk.offset * size;
        const char *from = (const char *)block + done * value_size;
        if (to != from)
            block_store(dtype, to, walk.stride, from, length);
        done += length;
        if (done == count)
            return;
    }
}

const void *evaluate(const struct elements *elements, void *const *inputs,
                     const uint64_t *constants, int64_t first, int64_t count,
                     struct evaluator *evaluator) {
    const void *values[FORMULA_MAX_REGISTERS] = {0}, *result = NULL;
    void *owned[FORMULA_MAX_REGISTERS], *spare = evaluator->blocks[FORMULA_MAX_REGISTERS];
    for (size_t i = 0; i < FORMULA_MAX_REGISTERS; i++)
        owned[i] = evaluator->blocks[i];
    for (size_t at = 0; at < elements->formula.length; at++) {
        struct instruction code = elements->formula.code[at];
        void *block = spare;
        result = block;
        switch (code.opcode) {
        case OP_INPUT:
            result = load_strided(elements, &elements->inputs[code.a], inputs[code.a], first, count,
                                  block);
            break;
        case OP_CONSTANT:
            block_fill(code.dtype, block, scalar_u64(constants[code.a]), count);
            break;
        case OP_INDEX:
            for (int64_t i = 0; i < count; i++)
                ((int64_t *)block)[i] = first + i;
            break;
        case OP_CAST:
            block_cast(code.dtype, block, code.b, values[code.a], count);
            break;
        case OP_WHERE:
            block_select(code.dtype, block, values[code.a], values[code.b], values[code.c], count);
            break;
        default:
            block_apply(code.opcode, code.dtype, block, values[code.a],
                        values[operations[code.opcode].arity == 2 ? code.b : code.a], count);
        }
        values[code.target] = result;
        spare = owned[code.target];
        owned[code.target] = block;
    }
    return result;
}

int64_t axes_count(const struct elements *elements, uint32_t first, uint32_t end) {
    int64_t count = 1;
    for (uint32_t axis = first; axis < end; axis++)
        count *= elements->shape[axis];
    return count;
}

double element_ns(const struct elements *elements) {
    uint32_t last = MAX(elements->rank, 1) - 1;
    double total = 0.3;
    for (size_t at = 0; at < elements->formula.length; at++) {
        struct instruction code = elements->formula.code[at];
        enum typing typing = operations[code.opcode].typing;
        if (code.opcode != OP_INPUT)
            total += typing == TYPING_FLOAT || typing == TYPING_COUNTED || typing == TYPING_HASH
                         ? 10
                         : 0.15;
        else if (elements->rank == 0)
            total += 1;
        else
            total += (llabs(elements->inputs[code.a].stride[last]) > 1 ? 3 : 0.3) +
                     5.0 / (double)elements->shape[last];
    }
    return total;
}
