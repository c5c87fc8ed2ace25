/* The daemon's record of the kernels that one sandbox has loaded. */
#pragma once

#include "server/sandbox/variables.h"

/* A client's kernel, which any number of sandbox processes may load in turn. */
struct sandbox_kernel {
    struct module module;
    struct loaded_kernel *loaded; /* null while no sandbox has it */
    /* In whose image it runs: itself, or an earlier kernel of the same source. */
    struct sandbox_kernel *owner;
    struct variables variables; /* of an owner */
};

/* One launch of a sequence. */
struct kernel_call {
    struct sandbox_kernel *kernel;
    struct arguments arguments;
};

struct loaded_kernels {
    struct account *account;
    struct link in_use, to_unload;
    struct event *unload_due; /* activated when `to_unload` grows */
};

struct loaded_kernel {
    struct link link;
    struct loaded_kernels *all;
    struct sandbox_kernel *kernel; /* null once it is to be unloaded */
    uint64_t id, charged_bytes;
};

/* With no launch of it left, and after every kernel that it owns. Also frees its module. */
void sandbox_kernel_free(struct sandbox_kernel *kernel);

/* Fails with GONE if a call needs a lost value, which neither it nor an earlier call sets. */
bool calls_check_variables(const struct kernel_call *calls, uint32_t count, struct error *error);

void loaded_init(struct loaded_kernels *all, struct account *account, struct event *unload_due);
/* Sets kernel->loaded, and charges for the image if it is the kernel's own. */
bool loaded_add(struct loaded_kernels *all, struct sandbox_kernel *kernel, uint64_t id,
                struct error *error);
/* Null unless it is in use. */
struct loaded_kernel *loaded_find(struct loaded_kernels *all, uint64_t id);
/* Moves one that is in use to `to_unload`. `loss` is the reason for what has not been saved. */
void loaded_retire(struct loaded_kernel *loaded, enum loss loss);
/* Once the process no longer has it. */
void loaded_remove(struct loaded_kernel *loaded);
void loaded_remove_all(struct loaded_kernels *all);
