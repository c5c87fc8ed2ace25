/* A launch, or a sequence of them, as a sandbox is given it. */
#pragma once

#include "server/sandbox/loaded.h"

/* All that it points to is borrowed until `done`, by when no kernel of its own is running. */
struct sandbox_launch {
    const struct kernel_call *calls; /* which run in order, for one command */
    uint32_t call_count;
    /* Whether the caller could reach that span now, by that name. */
    bool (*may_read)(struct sandbox_launch *launch, const char *name, const struct span *span);
    /* Must not call back in here. It may be called from inside the functions below. */
    void (*done)(struct sandbox_launch *launch);

    struct error error; /* its status is GPUOPS_OK on success */
    char *output;       /* what the kernel printed, for the caller to free; or null */
    uint64_t ran_ns;

    struct sandbox *sandbox;
    struct link link;
};
