/* A map that is all f32, whose inputs are aligned lines or single elements. With no dtypes or
 * strides to decode, it spares the commonest jobs most of the interpreter's latency. */
#pragma once

#include "kernels/cuda/express/locals.cuh"

struct Floats {
    float at[PACK_LENGTH];

    static DEVICE Floats of(uint4 bits) {
        return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                __uint_as_float(bits.w)};
    }

    static DEVICE Floats all(uint32_t bits) {
        return of(make_uint4(bits, bits, bits, bits));
    }

    /* The last pack of a line may reach past its end, but not past a multiple of 16 bytes. */
    static DEVICE Floats load(const word &input, Locals locals, uint32_t index) {
        const uint64_t address = locals.resolve(input.value);
        return input.stride[0] ? of(read<uint4, true>(address + index * sizeof(float)))
                               : all(read<uint32_t, true>(address));
    }

    /* Where the interpreter would keep it. */
    static DEVICE uint4 &in_register(uint32_t code, int field) {
        return shared_memory()[2 * (code >> field & 15) * EXPRESS_THREADS + threadIdx.x];
    }

    DEVICE uint4 bits() const {
        return make_uint4(__float_as_uint(at[0]), __float_as_uint(at[1]), __float_as_uint(at[2]),
                          __float_as_uint(at[3]));
    }

    /* Operand 0 or 1 of the word that follows the one that gave this. */
    DEVICE Floats operand(const word &op, int side) const {
        return op.flags & A_IS_CONSTANT << side ? all(op.value)
               : op.flags & A_IS_PREVIOUS << side
                   ? *this
                   : of(in_register(op.code, side ? CODE_B : CODE_A));
    }
};

DEVICE Floats operate_on_floats(int opcode, Floats a, const Floats b) {
    switch (opcode) {
#define OPERATION(name, text, arity, typing, ...)                                               \
    case OP_##name:                                                                             \
        if constexpr (is_long(TYPING_##typing) && OP_##name != OP_DIVIDE)                       \
            break;                                                                              \
        else                                                                                    \
            return {                                                                            \
                apply_f32<OP_##name>(a.at[0], b.at[0]), apply_f32<OP_##name>(a.at[1], b.at[1]), \
                apply_f32<OP_##name>(a.at[2], b.at[2]), apply_f32<OP_##name>(a.at[3], b.at[3])};
#include "kernels/operations.def"
#undef OPERATION
    }
#pragma unroll
    for (int i = 0; i < PACK_LENGTH; i++)
        a.at[i] = __uint_as_float(
            apply_long(opcode, GPUOPS_F32, __float_as_uint(a.at[i]), __float_as_uint(b.at[i])));
    return a;
}

DEVICE void run_float_map(const stage head, const word *words, Locals locals) {
#pragma unroll 1
    for (uint32_t index = threadIdx.x * PACK_LENGTH; index < head.count;
         index += EXPRESS_THREADS * PACK_LENGTH) {
        Floats values = {}, second = {};
        if (head.second_input)
            second = Floats::load(words[head.second_input], locals, index);
        word op = words[0];
#pragma unroll 1
        for (uint32_t at = 0;;) {
            const word next = words[min(at + 1, head.formula_length - 1)];
            const int opcode = op.code & 0xff;
            if (opcode > OP_WHERE)
                values = operate_on_floats(opcode, values.operand(op, 0), values.operand(op, 1));
            else if (opcode == OP_CONSTANT)
                values = Floats::all(op.value);
            else
                values = at && at == head.second_input ? second : Floats::load(op, locals, index);
            if (++at == head.formula_length)
                break;
            if ((op.code >> CODE_TARGET & 15) != NO_TARGET)
                Floats::in_register(op.code, CODE_TARGET) = values.bits();
            op = next;
        }
        const uint4 bits = values.bits();
        const Pack pack = {{bits.x, bits.y, bits.z, bits.w}};
        const uint64_t output = locals.resolve(head.output) + index * sizeof(float);
        if (index + PACK_LENGTH <= head.count) {
            store_bytes<sizeof bits, true>(pack, 0, output);
            continue;
        }
#pragma unroll
        for (int i = 0; i < PACK_LENGTH - 1; i++)
            if (index + i < head.count)
                global<float>(output)[i] = values.at[i];
    }
}
