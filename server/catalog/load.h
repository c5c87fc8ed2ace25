/* A load: a put of a name from its data file. Workers read and check several windows at once. It is
 * for start-up, when no other job runs. */
#pragma once

#include "server/catalog/transaction.h"

enum {
    WINDOWS_AT_ONCE = 5
};

struct window {
    struct task task;
    struct load *load;
    struct buffer *staging;
    uint64_t position, size;
    struct window_range *ranges;
    size_t range_count, copied;
    struct error error;
};

/* Zero but for the name, and an `fd` of -1. */
struct load {
    struct job job;
    const struct stored_name *name;
    int fd;
    const struct state_folder *folder;
    struct window windows[WINDOWS_AT_ONCE];
    uint64_t started, ended; /* counts of windows */
    struct step *steps;
    uint64_t buffers[2];
};

/* For a job whose transaction has no target yet. */
job_stage load_start;
/* After the job, however it ended. */
void load_end(struct load *load);
