/* The stages that work along rows: softmax, and sort or topk. */
#pragma once

#include "kernels/cuda/express/locals.cuh"
#include "kernels/cuda/formula/reduce.cuh"

/* Within each warp first, as softmax.cu does. Every thread of the row gets the result. */
template <int DTYPE> DEVICE Wide<DTYPE> join_row(int fold, Wide<DTYPE> value, int lanes) {
    const Folder folder = {fold, widened(DTYPE)};
    Partial result = folder.join_threads<EXPRESS_THREADS>({to_scalar(value), 0}, 1, min(lanes, 32));
    return from_scalar<DTYPE>(folder.join_threads<EXPRESS_THREADS>(result, 32, lanes).value);
}

/* Calls use(index, value) for groups of COUNT elements that are `gap` apart. */
template <int DTYPE, int COUNT, class Use>
DEVICE void visit_row(uint64_t row, uint32_t first, uint32_t gap, uint32_t step, uint32_t end,
                      Use use) {
#pragma unroll 1
    for (uint32_t at = first; at < end; at += step) {
        Pack packs[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            packs[i] = load_elements<DTYPE>(row, at + i * gap, at + i * gap < end);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (at + i * gap < end)
                use(at + i * gap, element_of<DTYPE>(packs[i]));
    }
}

template <int DTYPE> DEVICE void softmax_rows(const softmax_stage &stage, Locals locals) {
    using Real = Wide<DTYPE>;
    constexpr int N = VECTOR_BYTES / size_of(DTYPE);
    const uint32_t lanes = stage.lanes, lane = threadIdx.x & (lanes - 1), shift = __ffs(lanes) - 1;
#pragma unroll 1
    for (uint32_t first = 0; first < stage.head.count; first += EXPRESS_THREADS >> shift) {
        const uint32_t row = first + (threadIdx.x >> shift);
        const uint32_t end = row < stage.head.count ? stage.head.length : 0;
        const uint32_t offset = row * stage.head.length * size_of(DTYPE);
        const uint64_t input = locals.resolve(stage.input) + offset;
        const uint64_t output = locals.resolve(stage.head.output) + offset;

        Real peak = -INFINITY, sum = 0;
        visit_row<DTYPE, N>(input, lane, lanes, N * lanes, end,
                            [&](uint32_t, Real value) { peak = fmax(peak, value); });
        peak = join_row<DTYPE>(FOLD_MAX, peak, lanes);
        peak = peak == -INFINITY ? 0 : peak;
        /* Each thread adds the elements that its twin in softmax.cu does, for the same bits. */
        visit_row<DTYPE, N>(input, lane * N, 1, N * lanes, end,
                            [&](uint32_t, Real value) { sum += exp(value - peak); });
        const Real scale = 1 / join_row<DTYPE>(FOLD_SUM, sum, lanes);
        visit_row<DTYPE, N>(input, lane, lanes, N * lanes, end, [&](uint32_t at, Real value) {
            store_element<DTYPE>(output, at, exp(value - peak) * scale);
        });
    }
}

static __device__ __noinline__ void run_softmax(const softmax_stage *given, Locals locals) {
    const softmax_stage stage = *given;
    with_constant<GPUOPS_F32, GPUOPS_F16, GPUOPS_BF16, GPUOPS_F64>(
        stage.head.dtype, [&](auto dtype) { softmax_rows<dtype.value>(stage, locals); });
}

/* An unsigned key that ascends with the element, with NaN last and -0 equal to 0. */
DEVICE uint64_t load_key(int dtype, uint64_t address, uint32_t index) {
    constexpr uint64_t TOP = 1ULL << 63;
    scalar value;
    with_dtype(dtype, [&](auto stored) {
        value = load_elements<stored.value>(address, index).template get<stored.value>(0);
    });
    if (class_of(dtype) == CLASS_I64 || class_of(dtype) == CLASS_U64)
        return class_of(dtype) == CLASS_I64 ? value.u ^ TOP : value.u;
    value = scalar_f64(dtype == GPUOPS_F64 ? value.d : value.f);
    return value.d != value.d ? ~0ULL : value.u & TOP ? TOP - (value.u ^ TOP) : value.u | TOP;
}

/* A bitonic sort of each row, by key and then by place. */
DEVICE void sort_slots(uint64_t *keys, uint16_t *places, uint32_t slots, uint32_t length) {
    for (uint32_t size = 2; size <= length; size *= 2)
        for (uint32_t distance = size / 2; distance; distance /= 2) {
#pragma unroll 2
            for (uint32_t pair = threadIdx.x; pair < slots / 2; pair += EXPRESS_THREADS) {
                const uint32_t low = 2 * pair - (pair & (distance - 1)), high = low + distance;
                const uint64_t low_key = keys[low], high_key = keys[high];
                const uint16_t low_place = places[low], high_place = places[high];
                bool ascends =
                    (low_key < high_key) | ((low_key == high_key) & (low_place < high_place));
                if (ascends == ((low & size & (length - 1)) != 0)) {
                    keys[low] = high_key, keys[high] = low_key;
                    places[low] = high_place, places[high] = low_place;
                }
            }
            __syncthreads();
        }
}

static __device__ __noinline__ void run_order(const order_stage *given, Locals locals) {
    const order_stage stage = *given;
    const int dtype = stage.head.dtype;
    const uint32_t length = stage.head.length, padded = stage.padded_length;
    const uint32_t slots = stage.head.count * padded, shift = __ffs(padded) - 1;
    const uint64_t input = locals.resolve(stage.input);
    uint64_t *keys = (uint64_t *)shared_memory() +
                     (locals.resolve(stage.scratch) - (uint64_t)shared_memory()) / sizeof *keys;
    uint16_t *places = (uint16_t *)(keys + slots);
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; slot < slots; slot += EXPRESS_THREADS) {
        const uint32_t place = places[slot] = slot & (padded - 1);
        keys[slot] = place < length ? load_key(dtype, input, (slot >> shift) * length + place) ^
                                          (stage.descending ? ~0ULL : 0)
                                    : ~0ULL;
    }
    __syncthreads();
    sort_slots(keys, places, slots, padded);
#pragma unroll 1
    for (uint32_t at = threadIdx.x; at < stage.head.count * stage.k; at += EXPRESS_THREADS) {
        const uint32_t row = at / stage.k, place = places[row * padded + at % stage.k];
        if (stage.has_indices)
            global<int64_t>(locals.resolve(stage.indices))[at] = place;
        if (!stage.has_values)
            continue;
        with_constant<4, 8, 2, 1>(size_of(dtype), [&](auto size) {
            Pack pack = {};
            load_bytes<size.value, true>(pack, 0, input + (row * length + place) * size.value);
            if (dtype == GPUOPS_BOOL)
                pack.words[0] = pack.words[0] != 0;
            store_bytes<size.value, true>(pack, 0,
                                          locals.resolve(stage.head.output) + at * size.value);
        });
    }
}
