/* The stable sort of rows, which topk also builds on. */
#pragma once

#include "kernels/cuda/families/phases.cuh"

/* Turns the bits of an element into an unsigned key that ascends in the order asked for. Dtypes of
 * one size differ only in these masks, so they share their kernels. */
template <typename Word> struct Ordering {
    static constexpr Word ONES = (Word)~Word(0), SIGN = ONES ^ ONES >> 1;
    Word minus = 0;      /* the bit that negates the others */
    Word largest = ONES; /* greater magnitudes tie at the top: every NaN, or every true */
    Word flip;

    Ordering(gpuops_dtype dtype, bool descending) {
        flip =
            (dtype_is_signed(dtype) || dtype_is_float(dtype) ? SIGN : 0) ^ (descending ? ONES : 0);
        if (dtype == GPUOPS_BOOL)
            largest = 0;
        if (dtype_is_float(dtype)) {
            minus = SIGN;
            largest = (Word)dtype_infinity_bits(dtype);
        }
    }

    __device__ Word key(Word bits) const {
        Word magnitude = bits & ~minus;
        Word value = bits & minus ? Word(0 - magnitude) : magnitude;
        return (magnitude > largest ? Word(ONES >> 1) : value) ^ flip;
    }

    /* The element as an output holds it, where a true is 1. */
    __device__ Word stored(Word bits) const {
        return sizeof(Word) == 1 && !largest ? bits != 0 : bits;
    }
};

/* Keeps the first `k` of each row. Either output may be null. */
struct Sorting {
    gpuops_dtype dtype;
    bool descending;
    const void *input;
    void *values;
    int64_t *indices;
    uint64_t rows, length, k;
    unsigned key_bytes;         /* if only so many low bytes of the keys differ, else 0 */
    uint64_t read_ns, write_ns; /* of operands, which may be across the bus */
};

void sort_rows(Phases &phases, const Sorting &sorting);
Sorting sorting_of(const Phases &phases, const order_step &step);
