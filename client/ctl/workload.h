/* What a client process of `bench` does over and over. A wrong result ends the process. */
#pragma once

#include "client/ctl/arguments.h"

struct workload {
    const char *name;
    /* Once, before there are clients: reads the options and the operands after the name. */
    void (*configure)(struct words operands);
    void (*prepare)(unsigned client);
    void (*request)(uint64_t number);
    /* After the last request, where checking each would cost too much. May be null. */
    void (*finish)(void);
};

extern const struct workload add_workload, scale_workload, connect_workload, elementwise_workload,
    search_workload, records_workload, eval_workload;
