/* Finding, loading and storing packs of elements. NVRTC compiles this file too. */
#pragma once

#include "kernels/cuda/formula/work.h"

#define DEVICE __device__ __forceinline__

template <class T> DEVICE constexpr T least(T a, T b) {
    return a < b ? a : b;
}

DEVICE constexpr int size_of(int dtype) {
    return DTYPE_HAS_SIZE(dtype, 4)   ? 4
           : DTYPE_HAS_SIZE(dtype, 1) ? 1
           : DTYPE_HAS_SIZE(dtype, 8) ? 8
                                      : 2;
}

DEVICE constexpr int widened(int dtype) {
    return DTYPE_WIDENED(dtype);
}

DEVICE uint64_t quotient(uint64_t dividend, const divisor &by) {
    return __umul64hi(2 * dividend, by.magic) >> by.shift;
}

/* How many of a pack's `length` elements lie before `end`. */
DEVICE int count_before(uint64_t index, uint64_t end, int length) {
    return index < end ? (int)least<uint64_t>(end - index, length) : 0;
}

/* Elements as memory holds them. They are decoded late, so that several loads are in flight. */
struct Pack {
    uint32_t words[8];

    template <int DTYPE> DEVICE scalar get(int element) const {
        constexpr int SIZE = size_of(DTYPE);
        uint64_t bits = words[element * SIZE / 4] >> element * SIZE % 4 * 8;
        if constexpr (SIZE == 8)
            bits |= (uint64_t)words[2 * element + 1] << 32;
        if constexpr (DTYPE == GPUOPS_F16)
            return scalar_f32(f16_to_float(bits));
        else if constexpr (DTYPE == GPUOPS_BF16)
            return scalar_f32(bf16_to_float(bits));
        else
            return scalar_round(DTYPE, scalar_u64(DTYPE == GPUOPS_BOOL ? bits & 0xff : bits));
    }

    /* The element must still be zero. */
    template <int DTYPE> DEVICE void put(int element, scalar value) {
        constexpr int SIZE = size_of(DTYPE);
        uint32_t bits = DTYPE == GPUOPS_F16    ? f16_from_float(value.f)
                        : DTYPE == GPUOPS_BF16 ? bf16_from_float(value.f)
                                               : (uint32_t)value.u;
        if constexpr (SIZE < 4)
            bits &= (1U << 8 * SIZE) - 1;
        words[element * SIZE / 4] |= bits << element * SIZE % 4 * 8;
        if constexpr (SIZE == 8)
            words[2 * element + 1] = value.u >> 32;
    }
};

/* With __cvta_global_to_generic, the compiler of CUDA 13.0 never finishes a reduce kernel. */
template <class T> DEVICE T *global(uint64_t address) {
    return (T *)address;
}

/* A FRESH access is for a kernel that outlives changes to its inputs. It reads past the caches, and
 * its address may also be of shared memory, which those of __ldcv and __stwb may not. */
template <class T, bool FRESH> DEVICE T read(uint64_t address) {
    T got;
    if constexpr (!FRESH)
        got = *global<T>(address);
    else if constexpr (sizeof(T) == 16)
        asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got.x), "=r"(got.y), "=r"(got.z), "=r"(got.w)
                     : "l"(address)
                     : "memory");
    else if constexpr (sizeof(T) == 8)
        asm volatile("ld.volatile.v2.u32 {%0, %1}, [%2];"
                     : "=r"(got.x), "=r"(got.y)
                     : "l"(address)
                     : "memory");
    else
        got = *global<volatile T>(address);
    return got;
}

/* Fills BYTES of the pack from its byte `at` on. They must still be zero. */
template <int BYTES, bool FRESH = false>
DEVICE void load_bytes(Pack &pack, int at, uint64_t address) {
    uint32_t *words = pack.words + at / 4;
    if constexpr (BYTES == 32) {
        load_bytes<16, FRESH>(pack, 0, address);
        load_bytes<16, FRESH>(pack, 16, address + 16);
    } else if constexpr (BYTES == 16) {
        uint4 loaded = read<uint4, FRESH>(address);
        words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
    } else if constexpr (BYTES == 8) {
        uint2 loaded = read<uint2, FRESH>(address);
        words[0] = loaded.x, words[1] = loaded.y;
    } else if constexpr (BYTES == 4) {
        words[0] = read<uint32_t, FRESH>(address);
    } else if constexpr (BYTES == 2) {
        words[0] |= (uint32_t)read<uint16_t, FRESH>(address) << at % 4 * 8;
    } else {
        words[0] |= (uint32_t)read<uint8_t, FRESH>(address) << at % 4 * 8;
    }
}

/* Intrinsics, because the compiler splits a vector store that it could merge with scalar ones. */
template <int BYTES, bool FRESH = false>
DEVICE void store_bytes(const Pack &pack, int at, uint64_t address) {
    const uint32_t *words = pack.words + at / 4;
    if constexpr (BYTES == 32) {
        store_bytes<16, FRESH>(pack, 0, address);
        store_bytes<16, FRESH>(pack, 16, address + 16);
    } else if constexpr (BYTES == 16 && FRESH) {
        asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                     "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
    } else if constexpr (BYTES == 8 && FRESH) {
        asm volatile("st.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1])
                     : "memory");
    } else if constexpr (BYTES == 16) {
        __stwb(global<uint4>(address), make_uint4(words[0], words[1], words[2], words[3]));
    } else if constexpr (BYTES == 8) {
        __stwb(global<uint2>(address), make_uint2(words[0], words[1]));
    } else if constexpr (BYTES == 4) {
        *global<uint32_t>(address) = words[0];
    } else if constexpr (BYTES == 2) {
        *global<uint16_t>(address) = words[0] >> at % 4 * 8;
    } else {
        *global<uint8_t>(address) = words[0] >> at % 4 * 8;
    }
}

/* Where the first `count` elements of a pack are. */
struct Spot {
    uint64_t address;
    int64_t offset[PACK_LENGTH];
    int count;
    bool adjacent;

    DEVICE void set_line(int64_t first, int64_t stride) {
        adjacent = stride == 1;
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            offset[element] = first + element * stride;
    }

    template <int SIZE> DEVICE bool is_vector_of(int length) const {
        return adjacent && count == length &&
               (address + offset[0] * SIZE) % least<int>(length * SIZE, VECTOR_BYTES) == 0;
    }
};

template <int SIZE, bool FRESH = false> DEVICE Pack load_pack(const Spot &spot) {
    Pack pack = {};
    if (spot.is_vector_of<SIZE>(PACK_LENGTH)) {
        load_bytes<PACK_LENGTH * SIZE, FRESH>(pack, 0, spot.address + spot.offset[0] * SIZE);
    } else if (SIZE == 8 && spot.is_vector_of<SIZE>(2)) {
        load_bytes<2 * SIZE, FRESH>(pack, 0, spot.address + spot.offset[0] * SIZE);
    } else {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            if (element < spot.count)
                load_bytes<SIZE, FRESH>(pack, element * SIZE,
                                        spot.address + spot.offset[element] * SIZE);
    }
    return pack;
}

template <int DTYPE, bool FRESH = false>
DEVICE void store_pack(const Spot &spot, const scalar (&values)[PACK_LENGTH]) {
    constexpr int SIZE = size_of(DTYPE);
    Pack pack = {};
#pragma unroll
    for (int element = 0; element < PACK_LENGTH; element++)
        pack.put<DTYPE>(element, values[element]);
    if (spot.is_vector_of<SIZE>(PACK_LENGTH)) {
        store_bytes<PACK_LENGTH * SIZE, FRESH>(pack, 0, spot.address + spot.offset[0] * SIZE);
    } else if (SIZE == 8 && spot.is_vector_of<SIZE>(2)) {
        store_bytes<2 * SIZE, FRESH>(pack, 0, spot.address + spot.offset[0] * SIZE);
    } else {
#pragma unroll
        for (int element = 0; element < PACK_LENGTH; element++)
            if (element < spot.count)
                store_bytes<SIZE, FRESH>(pack, element * SIZE,
                                         spot.address + spot.offset[element] * SIZE);
    }
}

/* The offset of a row, which is a run along the fastest axis. */
DEVICE int64_t row_offset(const layout &layout, const walk &walk, uint64_t row) {
    int64_t offset = 0;
    uint32_t axis = 1;
#pragma unroll 1
    for (; axis + 1 < layout.rank; axis++) {
        uint64_t rest = quotient(row, layout.axes[axis]);
        offset += (int64_t)(row - rest * layout.axes[axis].value) * walk.stride[axis];
        row = rest;
    }
    return offset + (int64_t)row * walk.stride[axis];
}

DEVICE Spot locate(const layout &layout, const walk &walk, uint64_t index, int count) {
    Spot spot = {walk.address, {}, count, false};
    if (walk.dense) {
        spot.set_line(index, 1);
        return spot;
    }
    uint64_t width = layout.axes[0].value, row = quotient(index, layout.axes[0]);
    uint64_t column = index - row * width;
    int64_t offset = row_offset(layout, walk, row) + (int64_t)column * walk.stride[0];
    spot.set_line(offset, walk.stride[0]);
    if (column + count <= width)
        return spot;
    spot.adjacent = false;
#pragma unroll
    for (int element = 1; element < PACK_LENGTH; element++) {
        offset += walk.stride[0];
        if (++column == width) {
            column = 0;
            offset = row_offset(layout, walk, ++row);
        }
        spot.offset[element] = offset;
    }
    return spot;
}
