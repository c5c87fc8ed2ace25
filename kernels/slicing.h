/* How a backend turns the part of a step that it is asked to launch into units of work. */
#pragma once

#include "kernels/backend.h"
#include "proto/util.h"

struct range {
    uint64_t first, count;
};

/* A stretch of a step's estimated time, spread evenly over `units` (blocks, tiles, pieces). */
struct stretch {
    uint64_t start_ns, ns; /* `ns` is not 0 */
    uint64_t units;
    uint64_t least_units; /* fewer in one launch would leave much of the device idle */
};

static inline uint64_t units_before(struct stretch stretch, uint64_t time_ns) {
    if (time_ns <= stretch.start_ns)
        return 0;
    unsigned __int128 passed = time_ns - stretch.start_ns;
    return passed >= stretch.ns
               ? stretch.units
               : (uint64_t)((passed * stretch.units + stretch.ns - 1) / stretch.ns);
}

/* The units that start within the part. If the part ends inside the stretch, it is extended so
 * that neither it nor the remainder has fewer than `least_units`. */
static inline struct range take_units(struct interval *part, struct stretch stretch) {
    uint64_t first = units_before(stretch, part->begin_ns);
    if (part->end_ns > stretch.start_ns && part->end_ns < stretch.start_ns + stretch.ns) {
        uint64_t end = MAX(units_before(stretch, part->end_ns), first + stretch.least_units);
        uint64_t ns = end + stretch.least_units > stretch.units
                          ? stretch.ns
                          : (uint64_t)((unsigned __int128)end * stretch.ns / stretch.units);
        part->end_ns = MAX(part->end_ns, stretch.start_ns + ns);
    }
    struct range range = {first, units_before(stretch, part->end_ns) - first};
    return range;
}
