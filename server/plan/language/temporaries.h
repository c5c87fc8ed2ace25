/* Lays temporaries out in one buffer, so that those whose lives do not meet share memory. */
#pragma once

#include <stdint.h>

struct temporary {
    uint64_t offset, bytes;
    uint32_t last_step;
    struct temporary *next;
};

struct temporaries {
    struct temporary *live; /* by offset */
    uint64_t bytes;
};

/* Gives an offset to one that `step` is the first to use. Call it in the order of the steps. */
void temporaries_place(struct temporaries *all, struct temporary *temporary, uint32_t step);
