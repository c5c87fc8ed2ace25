/* The stages that maps and reductions become. */
#pragma once

#include "kernels/cuda/express/locals.cuh"
#include "kernels/cuda/formula/reduce.cuh"

static __device__ __noinline__ int64_t offset_along(const axes *shape, const axes *strides,
                                                    uint32_t index) {
    int64_t offset = 0;
#pragma unroll 1
    for (int axis = 0; index && axis < STAGE_MAX_RANK; axis++) {
        uint32_t length = shape->at[axis], rest = index / length;
        offset += (int64_t)(index - rest * length) * strides->at[axis];
        index = rest;
    }
    return offset;
}

struct PacketSource {
    static constexpr int THREADS = EXPRESS_THREADS;
    static constexpr bool FRESH = true;

    Locals locals;
    uint32_t width;
    const axes *shape; /* null unless the stage has axes */

    DEVICE uint64_t constant(const word &op) const {
        return op.value;
    }

    DEVICE void set_strided(Spot &spot, const axes *strides, uint32_t index) const {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            spot.offset[element] = offset_along(shape, strides, index + element);
    }

    DEVICE Spot spot(const word &input, uint32_t index, int count) const {
        Spot spot = {locals.resolve(input.value), {}, count, false};
        if (shape) {
            set_strided(spot, shape + 2 + (input.code >> CODE_A & 15), index);
            return spot;
        }
        uint32_t row = index < width ? 0 : index / width, column = index - row * width;
        int offset = (int)row * input.stride[1] + (int)column * input.stride[0];
        spot.set_line(offset, input.stride[0]);
        int leap = input.stride[1] - (int)width * input.stride[0];
        if (column + count <= width || leap == 0)
            return spot;
        spot.adjacent = false;
#pragma unroll
        for (int element = 1; element < PACK_LENGTH; element++) {
            offset += input.stride[0];
            if (++column == width)
                column = 0, offset += leap;
            spot.offset[element] = offset;
        }
        return spot;
    }
};

DEVICE void run_map(const stage head, const word *words, Locals locals) {
    const axes *shape = head.has_axes ? (const axes *)(words + head.formula_length) : nullptr;
    const Interpreter<PacketSource> interpreter = {
        {locals, head.length, shape}, {head.formula_length, head.second_input, head.dtype}, words};
    const uint32_t length = head.pack_length, end = head.count;
#pragma unroll 1
    for (uint32_t index = threadIdx.x * length; index < end; index += EXPRESS_THREADS * length) {
        int count = min(end - index, length);
        scalar values[PACK_LENGTH];
        interpreter.evaluate(interpreter.load<false>(index, count), index, count, values);
        Spot output = {locals.resolve(head.output), {}, count, false};
        if (shape)
            interpreter.source.set_strided(output, shape + 1, index);
        else
            output.set_line(index, 1);
        interpreter.store(output, values);
    }
}

/* What one thread of reduce_block makes of its share of a part. Joining the identity changes no
 * bit, so a pack that lies across is a pack with one element. */
template <int DTYPE>
DEVICE Partial fold_share(const fold_stage &stage, Folder folder, uint64_t row, uint32_t begin,
                          uint32_t end) {
    const uint32_t length = stage.across ? 1 : PACK_LENGTH;
    Partial partials[PACK_LENGTH];
#pragma unroll
    for (Partial &partial : partials)
        partial = folder.identity();
#pragma unroll 1
    for (uint32_t at = begin + (threadIdx.x & (stage.lanes - 1)) * length; at < end;
         at += stage.lanes * length) {
        const int count = min(end - at, length);
        Pack packs[PACK_LENGTH];
#pragma unroll
        for (int i = 0; i < PACK_LENGTH; i++)
            packs[i] = load_elements<DTYPE>(row, at + i, i < count);
#pragma unroll
        for (int i = 0; i < PACK_LENGTH; i++)
            if (i < count)
                partials[i] = folder.join(partials[i], {packs[i].get<DTYPE>(0), at + i});
    }
    return folder.join(folder.join(partials[0], partials[1]),
                       folder.join(partials[2], partials[3]));
}

template <int DTYPE> DEVICE void fold_rows(const fold_stage &stage, int fold, Locals locals) {
    const Folder folder = {fold, DTYPE};
    const uint32_t length = stage.head.length, shift = __ffs(stage.lanes) - 1;
    const uint64_t output = locals.resolve(stage.head.output);
#pragma unroll 1
    for (uint32_t first = 0; first < stage.head.count; first += EXPRESS_THREADS >> shift) {
        const uint32_t row = first + (threadIdx.x >> shift);
        const uint32_t end = row < stage.head.count ? length : 0;
        const uint64_t input = locals.resolve(stage.input) + row * length * size_of(DTYPE);
        Partial total = folder.identity();
#pragma unroll 1
        for (uint32_t begin = 0; begin < length; begin += stage.span) {
            Partial mine =
                fold_share<DTYPE>(stage, folder, input, begin, min(begin + stage.span, end));
            total = folder.join(total, folder.join_threads<EXPRESS_THREADS>(mine, 1, stage.lanes));
        }
        if (end && (threadIdx.x & (stage.lanes - 1)) == 0)
            folder.write({folder.has_positions() ? 0 : output, output, (int)stage.head.dtype}, row,
                         total);
    }
}

static __device__ __noinline__ void run_fold(const fold_stage *given, Locals locals) {
    const fold_stage stage = *given;
    /* Spares the commonest case its switches. */
    if (stage.fold == FOLD_SUM && stage.input_dtype == GPUOPS_F32)
        return fold_rows<GPUOPS_F32>(stage, FOLD_SUM, locals);
    with_constant<GPUOPS_F32, GPUOPS_I64, GPUOPS_F64, GPUOPS_U64>(
        stage.input_dtype, [&](auto dtype) { fold_rows<dtype.value>(stage, stage.fold, locals); });
}
