/* Sandboxes: one for each uid, started on demand, that runs one launch at a time. */
#pragma once

#include "server/sandbox/loaded.h"

struct sandboxes;

/* All that it points to is borrowed until `done`, by when no kernel of its own is running. */
struct sandbox_launch {
    struct sandbox_kernel *kernel;
    const struct arguments *arguments;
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

/* While *wants_turns is set, sandboxes_turn must be called without sleeping. Null if memory ran
 * out. It becomes the allocator's borrower. */
struct sandboxes *sandboxes_new(struct allocator *allocator, struct event_base *events,
                                bool *wants_turns);
/* With no launch left. Kills the processes, and waits for them. */
void sandboxes_free(struct sandboxes *sandboxes);
/* True if something happened. */
bool sandboxes_turn(struct sandboxes *sandboxes);
size_t sandboxes_count(const struct sandboxes *sandboxes);

void sandboxes_launch(struct sandboxes *sandboxes, struct account *account,
                      struct sandbox_launch *launch);
/* Ends it soon, with this error. A kernel that keeps running costs its sandbox. */
void sandbox_launch_stop(struct sandbox_launch *launch, const struct error *why);
/* Has every sandbox save its variables and exit. No launch may be waiting. */
void sandboxes_end_all(struct sandboxes *sandboxes);
