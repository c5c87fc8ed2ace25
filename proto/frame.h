/* Frames on a stream socket: a header, a protobuf message, and at most one descriptor. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

/* Little-endian. Requests are numbered from 1 and wrap around; a reply has its request's number. */
struct frame_header {
    uint32_t size;
    uint32_t id;
    uint32_t flags;
};

enum frame_flag {
    FRAME_DESCRIPTOR = 1, /* one comes with the frame's first byte */
    FRAME_DOORBELL = 2,   /* no message and no number: look at the lane */
    FRAME_FAREWELL = 4,   /* no number: a Reply that says why the daemon is closing the socket */
};

struct frame {
    struct frame_header header;
    const uint8_t *message; /* valid until the reader is next used */
    int descriptor;         /* the caller's to close once the frame is taken; or -1 */
};

struct frame_reader {
    uint8_t *bytes;
    size_t start, end, capacity;
    int descriptors[4];
    size_t descriptor_count;
    void (*close)(int *descriptor); /* for those that nobody takes; null for close_fd */
};

enum frame_result {
    FRAME_READY,
    FRAME_NONE, /* for now */
    FRAME_CLOSED,
    FRAME_BROKEN, /* see the error; the stream is of no further use */
};

/* One read that does not block. FRAME_READY means that bytes arrived. */
enum frame_result frame_reader_fill(struct frame_reader *reader, int socket, struct error *error);
/* Shows the first frame, if it is whole, and leaves it there. */
enum frame_result frame_reader_peek(struct frame_reader *reader, struct frame *frame,
                                    struct error *error);
void frame_reader_take(struct frame_reader *reader, const struct frame *frame);
/* Gives back a large buffer that holds nothing. */
void frame_reader_trim(struct frame_reader *reader);
void frame_reader_free(struct frame_reader *reader);

/* Like send, without blocking or SIGPIPE, and with `descriptor` attached unless it is -1. */
ssize_t frame_send(int socket, const void *bytes, size_t size, int descriptor);
