/* The parameter of a group's kernel. NVRTC compiles this file too. */
#pragma once

#include "kernels/cuda/formula/work.h"

/* The limits of kernels/group.h, which NVRTC does not see. */
enum {
    WORK_STEPS = 12,
    WORK_VIEWS = 20,
    WORK_CONSTANTS = 48,
    WORK_RANK = 3,
};

/* How a thread reaches its elements of a row. */
enum access {
    ACCESS_ONE, /* the row has one value */
    ACCESS_VECTORS,
    ACCESS_ADJACENT,
    ACCESS_STRIDED,
};

struct row_walk {
    uint64_t address;
    int64_t length, column_stride, stride[WORK_RANK];
    struct divisor axes[WORK_RANK - 1];
};

struct group_work {
    uint64_t rows, first_block;
    uint32_t lengths[WORK_STEPS];
    uint64_t constants[WORK_CONSTANTS];
    struct row_walk views[WORK_VIEWS];
};
