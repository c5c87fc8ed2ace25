/* Passes descriptors, files and messages between the daemon and its helper programs. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

/* On a SOCK_SEQPACKET socket. Neither blocks. descriptor_receive gives -1 if none came. */
bool descriptor_send(int socket, int descriptor);
int descriptor_receive(int socket);

bool write_all(int fd, const void *bytes, size_t size);
/* A whole file of at most `limit` bytes, with a NUL after it, for the caller to free; or null. */
char *read_all(int fd, size_t limit, size_t *size);
bool message_write(int fd, const ProtobufCMessage *message);
