/* What a daemon passes on when it parks or wakes, besides what any handover does. With it, the next
 * process goes on as the same daemon, whatever the config file holds by then. */
#pragma once

#include "server/base/counters.h"
#include "server/base/settings.h"
#include "server/service/parked_backend.h"

struct parking_record {
    /* Of the program's file. No other build can read the rest, so these stay first. */
    uint64_t program[4];
    bool is_parked;            /* or else it is to wake */
    struct error wake_failure; /* has a status if it is parked again for that reason */
    struct backend_summary backend;
    char backend_reason[600];
    uint64_t started_ns;
    struct counters counters;
    struct settings settings;
};

/* Fills in `program`, and gives a memfd. */
bool parking_record_write(struct parking_record *record, int *fd, struct error *error);
/* For the caller to free. Null if there is none, or if another build wrote it: the start is then
 * that of any handover. */
struct parking_record *parking_record_read(int fd);
