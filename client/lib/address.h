/* Where the daemon's socket is, and whether whoever listens there may be trusted. */
#pragma once

#include "proto/error.h"

struct address {
    char *path; /* absolute, so that it outlasts a chdir */
    char *text; /* the path for messages, as UTF-8 */
};

enum connect_result {
    CONNECT_DONE,
    CONNECT_BUSY,   /* the daemon's backlog is full */
    CONNECT_ABSENT, /* nobody listens */
    CONNECT_FAILED,
};

/* The given text, else the environment's, else null. Empty counts as not given. */
const char *setting(const char *given, const char *variable);

bool address_choose(struct address *address, const char *socket, const char *device,
                    struct error *error);
void address_free(struct address *address);
/* Never blocks. Unless it is done, it sets the error and leaves *descriptor at -1. */
enum connect_result address_connect(const struct address *address, int *descriptor,
                                    struct error *error);
