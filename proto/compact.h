/* The compact form of a Run and its reply, a Launch and a Sequence, which only a lane carries.
 *
 * It holds the same structs as protobuf does, but its fields are in a fixed order and have no tags.
 * So it is ten times quicker to write and to read, and a usual request fits one cache line. It
 * starts with a mark, as no protobuf message can: that would be a field with the number 0. Changing
 * what it has changes LANE_LAYOUT. */
#pragma once

#include "gpuops.pb-c.h"
#include "proto/arena.h"
#include "proto/util.h"

#include <stdbool.h>

enum compact_mark {
    COMPACT_RUN, /* or its reply */
    COMPACT_SEQUENCE,
    COMPACT_LAUNCH,
};

static inline bool is_compact(const uint8_t *message, size_t size) {
    return size && message[0] <= COMPACT_LAUNCH;
}

/* gpuops__value__init and gpuops__reply__init, in a fraction of their time. */
static inline void value_init(Gpuops__Value *value) {
    ZERO(value);
    value->base.descriptor = &gpuops__value__descriptor;
    value->name = (char *)protobuf_c_empty_string;
}

static inline void reply_init(Gpuops__Reply *reply) {
    ZERO(reply);
    reply->base.descriptor = &gpuops__reply__descriptor;
    reply->message = reply->text = (char *)protobuf_c_empty_string;
}

/* These write at most LANE_MESSAGE_BYTES, and give the size. They give 0 for a message that is
 * longer or holds what the form has no place for, such as an array's data: use protobuf then. */
size_t compact_pack_request(const Gpuops__Request *request, uint8_t *message);
/* For a Run that succeeded, whose reply has nothing but values. It never reads `message`. */
size_t compact_pack_reply(const Gpuops__Reply *reply, uint8_t *message);

/* Null if the message is malformed or the arena runs out. Nothing points into the message. */
Gpuops__Request *compact_unpack_request(struct arena *arena, const uint8_t *message, size_t size);
Gpuops__Reply *compact_unpack_reply(struct arena *arena, const uint8_t *message, size_t size);
