/* A client's kernels and their variables in a handover. */
#pragma once

#include "server/requests/kernel.h"
#include "server/requests/saving.h"

#include <saved.pb-c.h>

/* With no job running, and after the sandboxes have saved their variables. */
bool kernel_owners_save(struct client *client, struct saving *saving, Gpuops__SavedClient *saved);
bool kernel_save(struct kernel *kernel, struct saving *saving, Gpuops__SavedKernel **result);

/* With the device drained, and the owners first. kernel_restore gives the client a handle. */
bool kernel_owners_restore(struct client *client, const Gpuops__SavedClient *saved,
                           struct error *error);
bool kernel_restore(struct client *client, const Gpuops__SavedKernel *saved, struct error *error);
