/* The backend of a parked daemon. It has no device, and loads no library. */
#pragma once

#include "kernels/backend.h"

/* What a parked daemon remembers of the backend that it has given up. */
struct backend_summary {
    char name[8];
    struct device_info device;
    uint64_t free_bytes;
};

struct backend_summary backend_summarize(struct backend *backend);
/* Arrays can be restored on it, held and freed, since a span keeps each imported slab's descriptor.
 * It refuses to make a slab or to prepare a step. */
bool parked_backend_open(const struct backend_summary *summary, struct backend **backend,
                         struct error *error);
