/* The parameters of map and reduce kernels, the same for the interpreter and the fused tier.
 * NVRTC compiles this file too. */
#pragma once

#include "kernels/scalar.h"

enum {
    BLOCK_THREADS = 128,
    /* A thread handles consecutive elements, so that it loads them with one instruction. */
    PACK_LENGTH = 4,
    VECTOR_BYTES = 16,
    /* For each thread: packs in a map, and vectors in a plain fused map. */
    MAP_PACKS = 4,
    MAP_VECTORS = 2,
    MAX_UNROLL = 8, /* packs that a fused kernel loads at once */
    LAYOUT_MAX_RANK = 16,
};

/* Division by multiplication, for dividends below 2^63. */
struct divisor {
    uint64_t value, magic;
    uint32_t shift;
};

/* Where an operand keeps the element at each index of a layout. */
struct walk {
    uint64_t address;
    uint32_t dense; /* the index is the offset */
    int64_t stride[LAYOUT_MAX_RANK];
};

/* A formula's operands over a shape. Here the fastest axis comes first. */
struct layout {
    uint32_t rank;
    uint64_t constants[FORMULA_MAX_CONSTANTS];
    struct divisor axes[LAYOUT_MAX_RANK];
    struct walk inputs[FORMULA_MAX_INPUTS];
};

struct map_work {
    uint64_t first, end;
    uint32_t pack_length;
    struct walk output;
    struct layout layout;
};

/* enum reducer, which NVRTC does not see. */
enum fold {
    FOLD_SUM,
    FOLD_PROD,
    FOLD_MIN,
    FOLD_MAX,
    FOLD_ARGMIN,
    FOLD_ARGMAX,
};

/* Arrays that take the results of a reduction, or of its parts. Either address may be 0. */
struct results {
    uint64_t values, positions;
    int dtype;
};

/* Unless they are anywhere, each of a thread's packs is a fixed distance from the last, and its
 * elements are side by side. */
enum packing {
    PACKS_ANYWHERE,
    PACKS_ADJACENT,
    PACKS_ALIGNED, /* and whole, but at the end of a row */
};

/* Each of `kept` results folds `reduced` elements, in parts of `span`. A block takes one part of a
 * tile of results. Neighbouring threads, 1 << row_shift of them, read neighbouring packs, which
 * lie along the reduced axes or, if `across`, along the kept ones. Those axes are the layout's
 * fastest, and blocks count along them first. A launch stays within one chunk of the results. */
struct reduce_work {
    uint64_t kept, reduced, span;
    uint64_t chunk_start, chunk_length, first_block /* of the chunk's */;
    struct divisor blocks_in_row;
    uint32_t across, row_shift, packing;
    struct results results; /* (parts, chunk_length) */
    struct layout layout;
};
