/* The fused tier: a formula known at compile time, as straight code. Only NVRTC compiles this file,
 * followed by a struct F (see fused.c) and one of the macros at the end, or by a group's kernel. */
#pragma once

#include "kernels/cuda/formula/group_strided.cuh"
#include "kernels/cuda/formula/map.cuh"
#include "kernels/cuda/formula/reduce.cuh"

template <class F> struct Fused {
    static constexpr int UNROLL = F::unroll;
    static constexpr bool HAS_PLAIN_LOADS = true;
    static constexpr int LENGTH = sizeof F::code / sizeof F::code[0];

    const layout &operands;

    struct Loaded {
        Pack packs[FORMULA_MAX_INPUTS];
    };

    /* Loads COUNT elements of every input. Unless PLAIN, they are a pack of which `count` exist. */
    template <bool PLAIN, int COUNT, int AT = 0>
    DEVICE void load_inputs(Loaded &loaded, uint64_t index, int count) const {
        if constexpr (AT < LENGTH) {
            constexpr instruction op = F::code[AT];
            if constexpr (op.opcode == OP_INPUT) {
                constexpr int SIZE = size_of(op.dtype), INPUT = op.a;
                const walk &input = operands.inputs[INPUT];
                loaded.packs[INPUT] = {};
                if constexpr (PLAIN)
                    load_bytes<COUNT * SIZE>(loaded.packs[INPUT], 0, input.address + index * SIZE);
                else
                    loaded.packs[INPUT] = load_pack<SIZE>(locate(operands, input, index, count));
            }
            load_inputs<PLAIN, COUNT, AT + 1>(loaded, index, count);
        }
    }

    template <bool PLAIN, int COUNT = PACK_LENGTH>
    DEVICE Loaded load(uint64_t index, int count) const {
        Loaded loaded;
        load_inputs<PLAIN, COUNT>(loaded, index, count);
        return loaded;
    }

    /* Each input's next pack in a reduction, and the bytes from one pack to the next. */
    struct Cursor {
        uint64_t address[FORMULA_MAX_INPUTS];
        int64_t step[FORMULA_MAX_INPUTS];
    };

    /* From `index`, by `positions` at a time along the layout's `axis`. */
    template <int AT = 0>
    DEVICE Cursor cursor_at(uint64_t index, uint32_t axis, uint32_t positions) const {
        Cursor cursor = {};
        if constexpr (AT < LENGTH) {
            cursor = cursor_at<AT + 1>(index, axis, positions);
            constexpr instruction op = F::code[AT];
            if constexpr (op.opcode == OP_INPUT) {
                constexpr int SIZE = size_of(op.dtype), INPUT = op.a;
                const walk &input = operands.inputs[INPUT];
                cursor.address[INPUT] =
                    input.address + locate(operands, input, index, 0).offset[0] * SIZE;
                cursor.step[INPUT] = input.stride[axis] * positions * SIZE;
            }
        }
        return cursor;
    }

    template <int PACKING, int AT = 0> DEVICE Loaded load_next(Cursor &cursor, int count) const {
        Loaded loaded = {};
        if constexpr (AT < LENGTH) {
            loaded = load_next<PACKING, AT + 1>(cursor, count);
            constexpr instruction op = F::code[AT];
            if constexpr (op.opcode == OP_INPUT) {
                constexpr int SIZE = size_of(op.dtype), INPUT = op.a;
                if constexpr (PACKING == PACKS_ALIGNED)
                    load_bytes<PACK_LENGTH * SIZE>(loaded.packs[INPUT], 0, cursor.address[INPUT]);
                else
                    FOR_UNROLLED (i, PACK_LENGTH)
                        if (i < count)
                            load_bytes<SIZE>(loaded.packs[INPUT], i * SIZE,
                                             cursor.address[INPUT] + i * SIZE);
                cursor.address[INPUT] += cursor.step[INPUT];
            }
        }
        return loaded;
    }

    struct Element {
        const Loaded &loaded;
        int element;

        template <int DTYPE, int INPUT> DEVICE scalar input() const {
            return loaded.packs[INPUT].template get<DTYPE>(element);
        }
    };

    DEVICE scalar value(const Loaded &loaded, uint64_t index, int element) const {
        return formula_value<F>(Element{loaded, element}, operands.constants, index + element);
    }

    DEVICE void evaluate(const Loaded &loaded, uint64_t index, int,
                         scalar (&values)[PACK_LENGTH]) const {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            values[element] = value(loaded, index, element);
    }

    DEVICE void store(const Spot &spot, const scalar (&values)[PACK_LENGTH]) const {
        store_pack<F::dtype>(spot, values);
    }

    /* A map with a plain layout, in which the widest operand moves in whole vectors. */
    DEVICE void map_plain_block(const map_work &work) const {
        constexpr int COUNT = F::vector_length, STEP = BLOCK_THREADS * COUNT;
        constexpr int TILE = MAP_VECTORS * STEP;
        const uint64_t tile = work.first + (uint64_t)blockIdx.x * TILE;
        if (tile + TILE > work.end) {
#pragma unroll 1
            for (uint64_t index = tile + threadIdx.x; index < work.end; index += BLOCK_THREADS)
                store_plain<1>(work, load<true, 1>(index, 1), index);
            return;
        }
        const uint64_t first = tile + threadIdx.x * COUNT;
        Loaded loaded[MAP_VECTORS];
#pragma unroll
        for (int i = 0; i < MAP_VECTORS; i++)
            loaded[i] = load<true, COUNT>(first + i * STEP, COUNT);
#pragma unroll
        for (int i = 0; i < MAP_VECTORS; i++)
            store_plain<COUNT>(work, loaded[i], first + i * STEP);
    }

    template <int COUNT>
    DEVICE void store_plain(const map_work &work, const Loaded &loaded, uint64_t index) const {
        constexpr int SIZE = size_of(F::dtype);
        Pack pack = {};
#pragma unroll
        for (int element = 0; element < COUNT; element++)
            pack.put<F::dtype>(element, value(loaded, index, element));
        store_bytes<COUNT * SIZE>(pack, 0, work.output.address + index * SIZE);
    }
};

#define KERNEL_OF(threads, name, type) \
    extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ type work)
#define KERNEL(name, type) KERNEL_OF(BLOCK_THREADS, name, type)

#define MAP_KERNELS                                  \
    KERNEL(general, map_work) {                      \
        map_block(Fused<F>{work.layout}, work);      \
    }                                                \
    KERNEL(plain, map_work) {                        \
        Fused<F>{work.layout}.map_plain_block(work); \
    }

#define REDUCE_KERNEL(fold)                                                                \
    KERNEL(general, reduce_work) {                                                         \
        reduce_block(Fused<F>{work.layout}, KnownFolder<fold, widened(F::dtype)>{}, work); \
    }
