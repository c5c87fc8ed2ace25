/* Passes descriptors, files and messages between the daemon and its helper programs. */
#include "server/process/io.h"

#include "proto/frame.h"
#include "proto/util.h"

#include <sys/stat.h>

bool descriptor_send(int socket, int descriptor) {
    struct frame_header header = {.flags = FRAME_DESCRIPTOR};
    return frame_send(socket, &header, sizeof header, descriptor) == sizeof header;
}

int descriptor_receive(int socket) {
    CLEANUP(frame_reader_free) struct frame_reader reader = {0};
    struct frame frame;
    struct error error;
    if (frame_reader_fill(&reader, socket, &error) != FRAME_READY ||
        frame_reader_peek(&reader, &frame, &error) != FRAME_READY)
        return -1;
    frame_reader_take(&reader, &frame);
    return frame.descriptor;
}

bool write_all(int fd, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(fd, (const char *)bytes + done, size - done);
        if (written <= 0)
            return false;
        done += (size_t)written;
    }
    return true;
}

char *read_all(int fd, size_t limit, size_t *size) {
    struct stat status;
    if (fstat(fd, &status) || !S_ISREG(status.st_mode) || (uint64_t)status.st_size > limit)
        return NULL;
    *size = (size_t)status.st_size;
    char *bytes = malloc(*size + 1);
    if (!bytes || pread(fd, bytes, *size, 0) != status.st_size) {
        free(bytes);
        return NULL;
    }
    bytes[*size] = '\0';
    return bytes;
}

bool message_write(int fd, const ProtobufCMessage *message) {
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    bool written = bytes && write_all(fd, bytes, protobuf_c_message_pack(message, bytes));
    free(bytes);
    return written;
}
