/* Frames on a stream socket. */
#include "proto/frame.h"

#include "proto/limits.h"
#include "proto/util.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "headers and arrays go as they lie");

enum {
    SMALL_BUFFER = 8 << 10,
    /* The most that Linux passes at once. It closes any that do not fit, on the reader's thread. */
    MAX_PASSED_DESCRIPTORS = 253,
};

union control {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
};

/* Doubles as bytes really arrive, so that a header alone cannot claim a large buffer. */
static bool make_room(struct frame_reader *reader) {
    if (reader->start) {
        memmove(reader->bytes, reader->bytes + reader->start, reader->end - reader->start);
        reader->end -= reader->start;
        reader->start = 0;
    }
    if (reader->end < reader->capacity)
        return true;
    size_t capacity = MAX(2 * reader->capacity, (size_t)SMALL_BUFFER);
    uint8_t *bytes = realloc(reader->bytes, capacity);
    if (!bytes)
        return false;
    reader->bytes = bytes;
    reader->capacity = capacity;
    return true;
}

static void discard(const struct frame_reader *reader, int *descriptor) {
    (reader->close ? reader->close : close_fd)(descriptor);
}

static bool queue_descriptors(struct frame_reader *reader, struct msghdr *message,
                              struct error *error) {
    bool too_many = false;
    for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
        if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= c->cmsg_len; i++) {
            int descriptor;
            memcpy(&descriptor, CMSG_DATA(c) + i * sizeof(int), sizeof(int));
            too_many = i > 0 || reader->descriptor_count == COUNT_OF(reader->descriptors);
            if (too_many)
                discard(reader, &descriptor);
            else
                reader->descriptors[reader->descriptor_count++] = descriptor;
        }
    }
    if (too_many)
        return fail(error, GPUOPS_PROTOCOL, "more descriptors came than the frames announce");
    if (message->msg_flags & MSG_CTRUNC)
        return fail(error, GPUOPS_LIMIT, "a descriptor was lost: the receiver has too many open");
    return true;
}

enum frame_result frame_reader_fill(struct frame_reader *reader, int socket, struct error *error) {
    if (!make_room(reader)) {
        (void)fail_no_memory(error);
        return FRAME_BROKEN;
    }
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_PASSED_DESCRIPTORS * sizeof(int))];
    struct iovec room = {reader->bytes + reader->end, reader->capacity - reader->end};
    struct msghdr message = {.msg_iov = &room,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        return FRAME_NONE;
    if (received <= 0)
        return FRAME_CLOSED;
    reader->end += (size_t)received;
    return queue_descriptors(reader, &message, error) ? FRAME_READY : FRAME_BROKEN;
}

static bool check_header(const struct frame_header *header, struct error *error) {
    if (header->size > MAX_FRAME_BYTES)
        return fail(error, GPUOPS_LIMIT, "a frame of %s is over the limit of %s",
                    size_text(header->size).text, size_text(MAX_FRAME_BYTES).text);
    if (header->flags & ~(uint32_t)(FRAME_DESCRIPTOR | FRAME_DOORBELL | FRAME_FAREWELL))
        return fail(error, GPUOPS_PROTOCOL, "a frame has unknown flags %#x", header->flags);
    return true;
}

enum frame_result frame_reader_peek(struct frame_reader *reader, struct frame *frame,
                                    struct error *error) {
    size_t available = reader->end - reader->start;
    if (available < sizeof frame->header)
        return FRAME_NONE;
    memcpy(&frame->header, reader->bytes + reader->start, sizeof frame->header);
    if (!check_header(&frame->header, error))
        return FRAME_BROKEN;
    if (available - sizeof frame->header < frame->header.size)
        return FRAME_NONE;
    frame->message = reader->bytes + reader->start + sizeof frame->header;
    frame->descriptor = -1;
    if (frame->header.flags & FRAME_DESCRIPTOR) {
        if (!reader->descriptor_count) {
            error_format(error, GPUOPS_PROTOCOL, "a frame announces a descriptor, but none came");
            return FRAME_BROKEN;
        }
        frame->descriptor = reader->descriptors[0];
    }
    return FRAME_READY;
}

void frame_reader_take(struct frame_reader *reader, const struct frame *frame) {
    reader->start += sizeof frame->header + frame->header.size;
    if (frame->header.flags & FRAME_DESCRIPTOR)
        memmove(reader->descriptors, reader->descriptors + 1,
                --reader->descriptor_count * sizeof(int));
}

void frame_reader_trim(struct frame_reader *reader) {
    if (reader->start != reader->end || reader->capacity <= SMALL_BUFFER)
        return;
    free(reader->bytes);
    reader->bytes = NULL;
    reader->start = reader->end = reader->capacity = 0;
}

void frame_reader_free(struct frame_reader *reader) {
    for (size_t i = 0; i < reader->descriptor_count; i++)
        discard(reader, &reader->descriptors[i]);
    free(reader->bytes);
    *reader = (struct frame_reader){0};
}

ssize_t frame_send(int socket, const void *bytes, size_t size, int descriptor) {
    union control control = {0};
    struct iovec data = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (descriptor >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.aligned = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &descriptor, sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}
