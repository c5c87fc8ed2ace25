/* One uid's sandbox. sandboxes.c decides when it has a process, sandbox.c runs that process and
 * takes its answers, and commands.c gives it commands. */
#pragma once

#include "server/sandbox/child.h"
#include "server/sandbox/loans.h"
#include "server/sandbox/sandboxes.h"

struct sandboxes {
    struct allocator *allocator;
    struct event_base *events;
    struct link all;     /* those that wait for a process are in the order of their turns */
    struct link watched; /* whose answer is being spun for */
    bool *wants_turns;
    struct event *review; /* starts and ends processes */
    size_t process_count;
    uint64_t last_module_id;
};

enum sandbox_phase {
    SANDBOX_SERVING,
    SANDBOX_ENDING, /* after the running launch, or its first if it has served none */
    SANDBOX_SAVING, /* its kernels' variables, and then it is killed */
};

/* Lives for as long as it has a process or a launch. */
struct sandbox {
    struct sandboxes *sandboxes;
    struct account *account;
    struct link in_all, in_watched;
    struct link launches; /* the first is the one being served */
    struct child child;
    struct loans loans;
    struct loaded_kernels loaded;
    uint64_t context_bytes; /* that the account is charged for */
    uint64_t ready_ns, used_ns, saving_since_ns;
    bool has_served; /* a launch, since its process started */
    enum sandbox_phase phase;

    bool is_busy; /* with `command` */
    struct command command;
    uint64_t posted_ns;
    /* The launch that the command is for. One whose kernel may be running stays until it is not. */
    struct sandbox_launch *served;
    struct event *grace;
};

/* Null if memory ran out. */
struct sandbox *sandbox_new(struct sandboxes *sandboxes, struct account *account);
/* With no launch left. Kills its process, and waits for that. */
void sandbox_free(struct sandbox *sandbox);
/* If that fails, so do its launches. */
void sandbox_start(struct sandbox *sandbox);
/* While it is not busy. The process is killed once its kernels' changed variables have been read.
 * With `all_or_none` it goes on serving if some cannot be saved. */
void sandbox_begin_saving(struct sandbox *sandbox, bool all_or_none);
/* Gives the next command, if there is one and the last has been answered. */
void sandbox_advance(struct sandbox *sandbox);
/* Takes an answer, if there is one. Stops spinning for it if it is long in coming. */
bool sandbox_look(struct sandbox *sandbox);

static inline void sandboxes_review_soon(struct sandboxes *sandboxes) {
    event_active(sandboxes->review, 0, 0);
}
