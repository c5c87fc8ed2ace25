/* One uid's sandbox: a process that runs one launch at a time. */
#pragma once

#include "server/sandbox/launch.h"

struct sandboxes;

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
bool sandbox_poll(struct sandbox *sandbox);

/* Ends a launch soon, with this error. If its kernel keeps running, the sandbox is killed. */
void sandbox_launch_stop(struct sandbox_launch *launch, const struct error *why);
