/* An executable: a plan's steps, prepared for the backend and ready to run on any buffers. */
#pragma once

#include "kernels/backend.h"

enum {
    QUICK_JOB_NS = 60000 /* the longest estimate of a job on the quick queue */
};

struct executable {
    struct backend *backend;
    const struct step *steps;
    struct express_plan *express; /* all the steps as one; or null, and then */
    const char *express_obstacle; /* why not, such as "it has a search" */
    uint32_t count, jit_next_step;
    uint32_t first_search; /* or `count` */
    bool reports;          /* may find an index out of range, or give up a search */
    bool fusable;
    bool kept_to_estimate; /* in its latest run on the bulk queue */
    uint64_t scratch_bytes, estimate_ns;
    uint64_t runs, jit_asked_ns;
    struct prepared *prepared[]; /* null for a search */
};

/* Borrows the steps. */
bool executable_new(struct backend *backend, const struct step *steps, size_t count,
                    struct executable **executable, struct error *error);
/* Sets `express` or `express_obstacle`. */
void executable_try_express(struct executable *executable, struct temporary_buffer temporaries);
void executable_free(struct executable *executable);

/* The group that starts at step `*at`, or else that step. Moves `*at` past it. */
static inline const struct prepared *executable_take(const struct executable *executable,
                                                     uint32_t *at) {
    const struct prepared *step = executable->prepared[*at];
    bool is_group = step && step->group;
    *at += is_group ? step->step->group_rest : 1;
    return is_group ? step->group : step;
}

/* Whether a group starts at that step and may be launched now. */
static inline bool executable_has_group(const struct executable *executable, uint32_t at) {
    struct backend *backend = executable->backend;
    const struct prepared *group = executable->prepared[at]->group;
    return group && (!group->fusable || backend->ops->is_fused(backend, group));
}
