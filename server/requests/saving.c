/* The memory and descriptors of a handover's message, while it is being built. */
#include "server/requests/saving.h"

#include "proto/util.h"

void *saving_alloc(struct saving *saving, size_t count, size_t size) {
    void *memory = arena_alloc(&saving->arena, count * size);
    if (!memory)
        (void)fail_no_memory(&saving->error);
    return memory;
}

bool saving_add_descriptor(struct saving *saving, int fd) {
    if (fd < 0)
        return true;
    if (saving->descriptor_count == saving->descriptor_capacity) {
        size_t capacity = MAX(2 * saving->descriptor_capacity, 64);
        int *grown = reallocarray(saving->descriptors, capacity, sizeof *grown);
        if (!grown)
            return fail_no_memory(&saving->error);
        saving->descriptors = grown;
        saving->descriptor_capacity = capacity;
    }
    saving->descriptors[saving->descriptor_count++] = fd;
    return true;
}

bool saving_pack(struct saving *saving, const ProtobufCMessage *message,
                 ProtobufCBinaryData *bytes) {
    bytes->data = saving_alloc(saving, protobuf_c_message_get_packed_size(message), 1);
    if (bytes->data)
        bytes->len = protobuf_c_message_pack(message, bytes->data);
    return bytes->data;
}
