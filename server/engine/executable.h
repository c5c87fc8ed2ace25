/* An executable: a plan's steps, prepared for the backend and ready to run on any buffers. */
#pragma once

#include "kernels/backend.h"

struct executable {
    struct backend *backend;
    const struct step *steps;
    uint32_t count;
    bool express; /* a few steps, all small */
    bool reports; /* may find an index out of range, or give up a search */
    bool fusable;
    bool kept_to_estimate; /* in its latest run on the bulk queue */
    uint64_t scratch_bytes, estimate_ns;
    uint64_t runs, jit_asked_ns;
    struct prepared *prepared[]; /* null for a search */
};

/* Borrows the steps. */
bool executable_new(struct backend *backend, const struct step *steps, size_t count,
                    struct executable **executable, struct error *error);
void executable_free(struct executable *executable);
