/* Starting the helper programs, and passing them descriptors and messages. */
#pragma once

#include "proto/error.h"

#include <protobuf-c/protobuf-c.h>
#include <sys/types.h>

enum {
    /* Where a helper program finds its socket to the daemon. */
    DAEMON_SOCKET = 3,
};

/* Starts the private program argv[0] in a session of its own, with only the variables of the
 * environment that CUDA needs. It inherits `output` as standard output and error, the other end
 * of *socket as DAEMON_SOCKET, and no other descriptor. */
bool process_start(const char *const argv[], int output, pid_t *pid, int *socket,
                   struct error *error);

/* On a SOCK_SEQPACKET socket. Neither blocks. descriptor_receive gives -1 if none came. */
bool descriptor_send(int socket, int descriptor);
int descriptor_receive(int socket);

bool write_all(int fd, const void *bytes, size_t size);
/* A whole file of at most `limit` bytes, with a NUL after it, for the caller to free; or null. */
char *read_all(int fd, size_t limit, size_t *size);
bool message_write(int fd, const ProtobufCMessage *message);
