/* What gather and scatter share: rows of any size, moved in the widest words that fit them. */
#pragma once

#include "kernels/cuda/families/phases.cuh"

constexpr int MOVE_THREADS = 256, MOVE_WORDS_EACH = 4, MOVE_TILE = MOVE_THREADS * MOVE_WORDS_EACH;

/* Calls `use` with a zero of the widest type that divides the rows of both operands. */
template <typename Use>
void with_row_word(const operand &a, const operand &b, uint64_t row_bytes, Use use) {
    uint64_t bits = a.offset | b.offset | row_bytes | sizeof(uint4);
    uint64_t size = bits & -bits;
    if (size == sizeof(uint4))
        use(uint4{});
    else
        with_word(size, use);
}

/* A row at a random place costs at least one burst of the memory. */
inline uint64_t random_rows_ns(const Phases &phases, operand table, uint64_t rows,
                               uint64_t row_bytes) {
    constexpr uint64_t BURST_BYTES = 64;
    table.dtype = GPUOPS_U8;
    return phases.elements_ns(table, rows * MAX(row_bytes, BURST_BYTES));
}
