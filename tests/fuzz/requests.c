/* Fuzzes frames and requests on a socket, with the CPU backend running what gets through. The input
 * is that of live_send_requests. */
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/live_daemon.h"

enum {
    LONGEST_MESSAGE = UINT8_MAX - 1,
    WIRE_TYPE_MASK = 7,
    WIRE_VARINT = 0,
    WIRE_BYTES = 2,
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    live_send_requests(live_connect(), data, size);
    live_disconnect();
    return 0;
}

/* Most changes of a message's length break the lengths around them. These mutations mend those. */

static size_t read_varint(const uint8_t *data, size_t at, size_t size, size_t *value) {
    *value = 0;
    for (unsigned shift = 0; at < size; shift += 7) {
        *value |= (size_t)(data[at] & 0x7f) << shift % 64;
        if (data[at++] < 0x80)
            break;
    }
    return at;
}

/* Where a field's length is, and the bytes that it counts. */
struct field {
    size_t length_at, start, size;
};

/* One at random, or one that starts at 0 if there is none. */
static struct field pick_field(const uint8_t *data, size_t size, unsigned *seed) {
    struct field picked = {0};
    for (size_t at = 0, seen = 0, tag, value; at < size;) {
        size_t length_at = read_varint(data, at, size, &tag);
        at = read_varint(data, length_at, size, &value);
        if ((tag & WIRE_TYPE_MASK) == WIRE_VARINT)
            continue;
        if ((tag & WIRE_TYPE_MASK) != WIRE_BYTES || value > size - at)
            break;
        if ((size_t)rand_r(seed) % ++seen == 0)
            picked = (struct field){length_at, at, value};
        at += value;
    }
    return picked;
}

/* Leaves at most `room` bytes, and gives their number. */
// NOLINTNEXTLINE(misc-no-recursion): each level has fewer bytes
static size_t mutate_message(uint8_t *data, size_t size, size_t room, unsigned *seed) {
    struct field field = pick_field(data, size, seed);
    size_t end = field.start + field.size, others = field.length_at + 2 + size - end;
    if (!field.start || others + field.size >= room || rand_r(seed) % 8 == 0)
        return LLVMFuzzerMutate(data, size, room);
    uint8_t inner[LONGEST_MESSAGE];
    memcpy(inner, data + field.start, field.size);
    size_t length = mutate_message(inner, field.size, room - others, seed);
    uint8_t prefix[] = {(uint8_t)(length | (length > 0x7f) << 7), 1};
    size_t start = field.length_at + 1 + (length > 0x7f);
    memmove(data + start + length, data + end, size - end);
    memcpy(data + field.length_at, prefix, start - field.length_at);
    memcpy(data + start, inner, length);
    return start + length + size - end;
}

/* The place of a whole message's length, or `size`. */
static size_t pick_message(const uint8_t *data, size_t size, unsigned *seed) {
    size_t picked = size;
    for (size_t at = 0, seen = 0; at < size && data[at] <= LONGEST_MESSAGE && data[at] < size - at;
         at += 1U + data[at])
        if ((size_t)rand_r(seed) % ++seen == 0)
            picked = at;
    return picked;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    size_t from = pick_message(data, size, &seed), to = pick_message(data, size, &seed);
    int choice = rand_r(&seed) % 8;
    if (from == size || room - size <= LONGEST_MESSAGE || choice == 0)
        return LLVMFuzzerMutate(data, size, room);
    uint8_t message[LONGEST_MESSAGE];
    size_t length = data[from], end = to;
    memcpy(message, data + from + 1, length);
    /* The message is repeated elsewhere, or takes another's place, or is changed where it is. */
    if (choice > 2) {
        length = mutate_message(message, length, sizeof message, &seed);
        to = from;
    }
    if (choice > 1)
        end = to + 1 + data[to];
    memmove(data + to + 1 + length, data + end, size - end);
    data[to] = (uint8_t)length;
    memcpy(data + to + 1, message, length);
    return to + 1 + length + size - end;
}
