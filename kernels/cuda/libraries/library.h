/* A module that runs one kind of step with a library of the CUDA Toolkit. The backend loads it at
 * the first such step, and calls it on threads where its context is current and that may block. */
#pragma once

#include "kernels/slicing.h"

#include <cuda.h>

/* What cuFFT and cuSOLVER want of their work areas. */
enum {
    LIBRARY_ALIGNMENT = 256
};

struct library_call {
    const struct step *step;
    void *at[STEP_MAX_OPERANDS]; /* in the order of steps.def; null for an absent one */
    struct range units;          /* the matrices of a linalg step; an FFT is one unit */
    uint64_t scratch, scratch_bytes;
    struct step_report *report;
    CUstream stream;
};

/* Each module exports one, as gpuops_library. */
struct library_ops {
    /* Any thread. */
    bool (*measure)(const struct step *step, uint64_t *scratch_bytes, struct error *error);
    /* One thread, always the same. It reports a failure in the call's report. */
    void (*run)(const struct library_call *call);
};
