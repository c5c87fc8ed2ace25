/* The memory and descriptors of a handover's message, while it is being built. */
#pragma once

#include "proto/arena.h"
#include "proto/error.h"

/* The message and its descriptors are borrowed from the clients, so nothing may be served until
 * they have been sent. */
struct saving {
    struct arena arena;
    int *descriptors; /* in any order, and some more than once */
    size_t descriptor_count, descriptor_capacity;
    struct error error;
};

/* These set saving->error when they fail. */
void *saving_alloc(struct saving *saving, size_t count, size_t size);
/* Has the descriptor sent along, unless it is -1. */
bool saving_add_descriptor(struct saving *saving, int fd);
bool saving_pack(struct saving *saving, const ProtobufCMessage *message,
                 ProtobufCBinaryData *bytes);
