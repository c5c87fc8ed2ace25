/* Chooses and posts a sandbox's next command. The last one must have been answered. */
#pragma once

#include "server/sandbox/state.h"

/* Marks the sandbox as busy, and has the event loop look for its answer. */
void command_await_answer(struct sandbox *sandbox);
/* Charges for the context, as it will be once it has run a kernel with such a stack. */
bool command_charge_context(struct sandbox *sandbox, uint32_t stack_bytes, struct error *error);

/* The next step of a launch: unmap, unload, load, write saved variables, map, and at last run.
 * False, with launch->error set, if the launch cannot go on. */
bool command_post_for_launch(struct sandbox *sandbox, struct sandbox_launch *launch);
/* An unmap or an unload. False if none is due. */
bool command_post_removal(struct sandbox *sandbox);
/* Reads part of a variable that is being saved, and retires the kernels that have none left. False
 * once all are retired. */
bool command_post_read(struct sandbox *sandbox);
/* Takes the answer to a read or a write. */
void command_finish_copy(struct sandbox *sandbox, bool succeeded);
