/* Sandboxes: one for each uid, started on demand, that runs one launch at a time. */
#pragma once

#include "server/sandbox/sandbox.h"

/* While *wants_turns is set, sandboxes_turn must be called without sleeping. Null if memory ran
 * out. It sets the allocator's `recall`. */
struct sandboxes *sandboxes_new(struct allocator *allocator, struct event_base *events,
                                bool *wants_turns);
/* With no launch left. Kills the processes, and waits for them. */
void sandboxes_free(struct sandboxes *sandboxes);
/* True if something happened. */
bool sandboxes_turn(struct sandboxes *sandboxes);
size_t sandboxes_count(const struct sandboxes *sandboxes);

void sandboxes_launch(struct sandboxes *sandboxes, struct account *account,
                      struct sandbox_launch *launch);
/* Has every sandbox save its variables and exit. No launch may be waiting. */
void sandboxes_end_all(struct sandboxes *sandboxes);
