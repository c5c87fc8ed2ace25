/* The interpreter: a Program (see map.cuh) for any formula, with its registers in shared memory.
 * A Source says where inputs are: spot(word, index, count), and whether to read them FRESH. It also
 * gives a word's constant(word). */
#pragma once

#include "kernels/cuda/formula/packs.cuh"
#include "kernels/cuda/formula/words.h"

#include <type_traits>

template <int VALUE> using Constant = std::integral_constant<int, VALUE>;

/* Calls `body` with the one of FIRST and REST that equals `value`, or else with the last. */
template <int FIRST, int... REST, class Body> DEVICE void with_constant(int value, Body body) {
    if constexpr (sizeof...(REST) == 0)
        body(Constant<FIRST>());
    else if (value == FIRST)
        body(Constant<FIRST>());
    else
        with_constant<REST...>(value, body);
}

template <class Body> DEVICE void with_dtype(int dtype, Body body) {
    with_constant<GPUOPS_F32, GPUOPS_I32, GPUOPS_F64, GPUOPS_I64, GPUOPS_BOOL, GPUOPS_F16,
                  GPUOPS_BF16, GPUOPS_U8, GPUOPS_U32, GPUOPS_U64, GPUOPS_I8, GPUOPS_I16,
                  GPUOPS_U16>(dtype, body);
}

DEVICE constexpr bool is_long(typing typing) {
    return typing == TYPING_FLOAT || typing == TYPING_COUNTED || typing == TYPING_QUOTIENT ||
           typing == TYPING_HASH;
}

/* Long operations exist once, and not for each element of a pack. */
static __device__ __noinline__ uint64_t apply_long(int opcode, int dtype, uint64_t a, uint64_t b) {
    switch (opcode) {
#define OPERATION(name, text, arity, typing, ...)                                    \
    case OP_##name:                                                                  \
        if constexpr (is_long(TYPING_##typing))                                      \
            return apply<OP_##name>(widened(dtype), scalar_u64(a), scalar_u64(b)).u; \
        break;
#include "kernels/operations.def"
#undef OPERATION
    }
    return 0;
}

static __device__ __noinline__ uint64_t cast_long(int dtype, int from, uint64_t value) {
    return scalar_cast(dtype, from, scalar_u64(value)).u;
}

template <class Source> struct Interpreter {
    static constexpr int UNROLL = 1;
    static constexpr bool HAS_PLAIN_LOADS = false;

    using Values = scalar[PACK_LENGTH];
    /* The second input, so that its load overlaps the first one's. */
    using Loaded = Pack;

    Source source;
    summary program;
    const word *words;

    static DEVICE int field(uint32_t code, int start) {
        return code >> start & 15;
    }

    /* A register's low halves, which are all of an f32. The high halves follow a block further. */
    static DEVICE uint4 *halves(int number) {
        extern __shared__ uint4 registers[];
        return registers + 2 * number * Source::THREADS + threadIdx.x;
    }

    static DEVICE void get(int number, int dtype, Values &values) {
        uint4 low = *halves(number), high = {};
        if (class_of(dtype) != CLASS_F32)
            high = halves(number)[Source::THREADS];
        values[0].u = low.x | (uint64_t)high.x << 32;
        values[1].u = low.y | (uint64_t)high.y << 32;
        values[2].u = low.z | (uint64_t)high.z << 32;
        values[3].u = low.w | (uint64_t)high.w << 32;
    }

    static DEVICE void set(int number, int dtype, const Values &values) {
        *halves(number) = make_uint4(values[0].u, values[1].u, values[2].u, values[3].u);
        if (class_of(dtype) != CLASS_F32)
            halves(number)[Source::THREADS] = make_uint4(values[0].u >> 32, values[1].u >> 32,
                                                         values[2].u >> 32, values[3].u >> 32);
    }

    template <class Body> static DEVICE void fill(Values &values, Body body) {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            values[element] = body(element);
    }

    DEVICE Pack load_input(const word &op, uint64_t index, int count) const {
        Spot spot = source.spot(op, index, count);
        Pack pack;
        with_constant<4, 8, 2, 1>(size_of(field(op.code, CODE_DTYPE)), [&](auto size) {
            pack = load_pack<size.value, Source::FRESH>(spot);
        });
        return pack;
    }

    template <bool PLAIN> DEVICE Loaded load(uint64_t index, int count) const {
        return program.second_input ? load_input(words[program.second_input], index, count)
                                    : Pack{};
    }

    /* Operand 0 or 1. It must hold the previous word's result already. */
    DEVICE void get_operand(const word &op, int side, int dtype, Values &values) const {
        if (op.flags & A_IS_CONSTANT << side)
            fill(values, [&](int) { return scalar_u64(source.constant(op)); });
        else if (!(op.flags & A_IS_PREVIOUS << side))
            get(field(op.code, side ? CODE_B : CODE_A), dtype, values);
    }

    /* False for a long operation. */
    template <int DTYPE>
    static DEVICE bool operate_short(uint32_t code, const Values &a, const Values &b,
                                     Values &values) {
        switch (code & 0xff) {
#define OPERATION(name, text, arity, typing, ...)                                     \
    case OP_##name:                                                                   \
        if constexpr (!is_long(TYPING_##typing))                                      \
            fill(values, [&](int i) { return apply<OP_##name>(DTYPE, a[i], b[i]); }); \
        return !is_long(TYPING_##typing);
#include "kernels/operations.def"
#undef OPERATION
        default:
            __builtin_unreachable();
        }
    }

    DEVICE void operate(const word &op, int dtype, Values &values) const {
        const uint32_t code = op.code;
        Values b;
        fill(b, [&](int i) { return values[i]; });
        get_operand(op, 0, dtype, values);
        get_operand(op, 1, dtype, b);
        bool done;
        with_constant<GPUOPS_F32, GPUOPS_I64, GPUOPS_F64, GPUOPS_U64>(
            widened(dtype),
            [&](auto wide) { done = operate_short<wide.value>(code, values, b, values); });
        if (!done)
            fill(values, [&](int i) {
                return scalar_u64(apply_long(code & 0xff, dtype, values[i].u, b[i].u));
            });
        with_dtype(field(code, CODE_C), [&](auto rounded) {
            fill(values, [&](int i) { return scalar_round(rounded.value, values[i]); });
        });
    }

    DEVICE void evaluate(const Loaded &second, uint64_t index, int count, Values &values) const {
        fill(values, [](int) { return scalar_u64(0); });
#pragma unroll 1
        for (uint32_t at = 0;;) {
            const word op = words[at];
            const int opcode = op.code & 0xff;
            int dtype = field(op.code, CODE_DTYPE);
            if (opcode > OP_WHERE) {
                operate(op, dtype, values);
                dtype = field(op.code, CODE_C);
            } else if (opcode == OP_INPUT) {
                Pack pack =
                    at && at == program.second_input ? second : load_input(op, index, count);
                with_dtype(dtype, [&](auto stored) {
                    fill(values, [&](int i) { return pack.get<stored.value>(i); });
                });
            } else if (opcode == OP_CONSTANT) {
                fill(values, [&](int) { return scalar_u64(source.constant(op)); });
            } else if (opcode == OP_CAST) {
                int from = field(op.code, CODE_B);
                if (!(op.flags & A_IS_PREVIOUS))
                    get(field(op.code, CODE_A), from, values);
                fill(values,
                     [&](int i) { return scalar_u64(cast_long(dtype, from, values[i].u)); });
            } else if (opcode == OP_WHERE) {
                Values condition, otherwise;
                get(field(op.code, CODE_A), GPUOPS_BOOL, condition);
                get(field(op.code, CODE_B), dtype, values);
                get(field(op.code, CODE_C), dtype, otherwise);
                fill(values, [&](int i) {
                    return scalar_u64(condition[i].u ? values[i].u : otherwise[i].u);
                });
            } else {
                fill(values, [&](int i) { return scalar_u64(index + i); });
            }
            if (++at == program.length)
                return;
            if (field(op.code, CODE_TARGET) != NO_TARGET)
                set(field(op.code, CODE_TARGET), dtype, values);
        }
    }

    DEVICE void store(const Spot &spot, const Values &values) const {
        with_dtype(program.dtype,
                   [&](auto dtype) { store_pack<dtype.value, Source::FRESH>(spot, values); });
    }
};
