/* The state that this folder's files share. sandboxes.c decides which uids have a process,
 * sandbox.c runs one and takes its answers, and commands.c gives it commands. */
#pragma once

#include "server/sandbox/child.h"
#include "server/sandbox/launch.h"
#include "server/sandbox/loans.h"

struct sandboxes {
    struct allocator *allocator;
    struct event_base *events;
    struct link all;    /* those that wait for a process are in the order of their turns */
    struct link polled; /* whose answer is being spun for */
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
    struct link in_all, in_polled;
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

static inline void sandboxes_review_soon(struct sandboxes *sandboxes) {
    event_active(sandboxes->review, 0, 0);
}
