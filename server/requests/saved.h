/* A client as a message, which a handover takes from one daemon to the next. */
#pragma once

#include "server/requests/client.h"
#include "server/requests/saving.h"

#include <saved.pb-c.h>

/* With no job running and no sandbox left. Sets saving->error when it fails. */
bool client_save(struct client *client, struct saving *saving, Gpuops__SavedClient **result);

struct received_descriptor {
    int number;             /* in the daemon that sent it */
    int fd;                 /* -1 if it did not arrive, or has been taken */
    struct pool_slab *slab; /* once it has been imported as one */
};

struct restoring {
    struct received_descriptor *descriptors; /* by number */
    size_t descriptor_count;
    bool is_same_device;
    struct error error;
};

/* These set restoring->error when they fail. The number -1 gives the descriptor -1. */
bool restoring_take_descriptor(struct restoring *restoring, int number, int *fd);
/* Into a new client, while the device is drained. Its requests are queued, and its queue is held.
 */
bool client_restore(struct client *client, const Gpuops__SavedClient *saved,
                    struct restoring *restoring);
