/* A sandbox's process and channel, from the daemon's side. Nothing here waits but child_reap. */
#pragma once

#include "server/sandbox/channel.h"

#include <event2/event.h>
#include <sys/types.h>

struct child {
    pid_t pid; /* 0 while there is none */
    bool killed;
    struct channel *channel;
    int memfd, socket, pidfd;
    struct event *doorbell, *exited;
    uint32_t posted;
    uint32_t doorbells_due;
};

/* Posts COMMAND_OPEN. `doorbell` should call child_take_doorbell and look for an answer, and
 * `exited` should call child_reap. */
bool child_start(struct child *child, const struct backend *backend, struct event_base *events,
                 event_callback_fn doorbell, event_callback_fn exited, void *context,
                 struct error *error);
/* The payload has been written. `descriptor` may be -1, and stays open. */
void child_post(struct child *child, const struct command *command, int descriptor);
static inline bool child_has_answered(const struct child *child) {
    return child->channel->answered == child->posted;
}
/* Asks for a doorbell. Look for the answer once more afterwards. */
void child_expect_doorbell(struct child *child);
/* Takes a doorbell. A child that rings unasked, or has closed its socket, is killed. */
void child_take_doorbell(struct child *child);
/* Whether the command succeeded. */
bool child_succeeded(const struct child *child, struct error *error);
/* What was printed during the command, as plain text for the caller to free; or null. */
char *child_output(const struct child *child);

void child_kill(struct child *child);
/* Waits for a child that has exited or been killed, and says how it ended. *output gets what it
 * printed after its last answer. */
void child_reap(struct child *child, struct error *how, char **output);
