/* Runs a formula over a block of consecutive elements of a strided shape. */
#pragma once

#include "kernels/cpu/block.h"
#include "kernels/step.h"

/* Each instruction writes a spare block, so there is one more of them than of registers. The
 * padding keeps them from sharing cache sets. */
struct evaluator {
    _Alignas(64) char blocks[FORMULA_MAX_REGISTERS + 1][BLOCK_LENGTH * 8 + 64];
};

/* The values of `count` elements from position `first` in C order. `inputs` has the address of each
 * input's first element. The result is a block in `evaluator`, or a part of an input. */
const void *evaluate(const struct elements *elements, void *const *inputs,
                     const uint64_t *constants, int64_t first, int64_t count,
                     struct evaluator *evaluator);

/* Writes what `evaluate` gave. */
void store_strided(const struct elements *elements, const struct strided *output, void *array,
                   int64_t first, int64_t count, const void *block);

/* The product of the lengths of axes `first` up to `end`. */
int64_t axes_count(const struct elements *elements, uint32_t first, uint32_t end);

/* A guess at what one element takes. */
double element_ns(const struct elements *elements);
