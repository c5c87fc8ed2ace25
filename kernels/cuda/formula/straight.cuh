/* A formula that is known at compile time, as straight code for one element. Only NVRTC compiles
 * this file. F has the formula's `code`, and Inputs gives input<DTYPE, NUMBER>(). */
#pragma once

#include "kernels/cuda/formula/packs.cuh"

template <class F, int AT, class Inputs>
DEVICE scalar run_from(scalar *registers, const Inputs &inputs, const uint64_t *constants,
                       uint64_t index) {
    constexpr instruction op = F::code[AT];
    constexpr int OPCODE = op.opcode, DTYPE = op.dtype, A = op.a, B = op.b, C = op.c;
    constexpr int TARGET = op.target;
    scalar result;
    if constexpr (OPCODE == OP_INPUT)
        result = inputs.template input<DTYPE, A>();
    else if constexpr (OPCODE == OP_CONSTANT)
        result = scalar_u64(constants[A]);
    else if constexpr (OPCODE == OP_INDEX)
        result = scalar_u64(index);
    else if constexpr (OPCODE == OP_CAST)
        result = scalar_cast(DTYPE, B, registers[A]);
    else if constexpr (OPCODE == OP_WHERE)
        result = scalar_u64(registers[A].u ? registers[B].u : registers[C].u);
    else
        result = apply<OPCODE>(DTYPE, registers[A], registers[B]);
    registers[TARGET] = result;
    if constexpr (AT + 1 < sizeof F::code / sizeof F::code[0])
        return run_from<F, AT + 1>(registers, inputs, constants, index);
    else
        return result;
}

template <class F, class Inputs>
DEVICE scalar formula_value(const Inputs &inputs, const uint64_t *constants, uint64_t index) {
    scalar registers[FORMULA_MAX_REGISTERS] = {};
    return run_from<F, 0>(registers, inputs, constants, index);
}
