/* What a process gives up before it touches a user's code. Nothing here can be undone. */
#pragma once

#include "proto/error.h"

enum path_access {
    PATH_READ,
    PATH_RUN,    /* and read */
    PATH_DEVICE, /* read, write and ioctl what is there */
    PATH_OWN,    /* also make and remove files and folders */
};

/* One that does not exist is skipped. */
struct path_rule {
    const char *path;
    enum path_access access;
};

/* Leaves this thread, and the threads and processes that it makes later, only these paths and the
 * system's libraries, no view of other processes, and no privilege. */
bool confine_files(const struct path_rule *rules, size_t count, struct error *error);

/* Before CUDA starts. MPS's clients share a context, so one's fault would fail all the others. */
bool confine_from_mps(struct error *error);

enum role {
    ROLE_COMPILER, /* runs programs, in its own process group */
    ROLE_SANDBOX,  /* makes threads, and talks to the driver */
};

/* Leaves all threads only the system calls of the role. Neither can open a socket, or signal,
 * trace or change another process. */
bool confine_calls(enum role role, struct error *error);
