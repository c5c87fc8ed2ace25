/* Writing and reading the compact form. Numbers are varints, and a text has its length first.
 *
 *   request: 0, priority, deadline_ms, program, values (the arguments), values (the results)
 *   or:      1, priority, deadline_ms, a count of launches, and each of those
 *   or:      2, priority, deadline_ms, a launch
 *   launch:  program, shared_bytes, the grid and the block (each a count and lengths), values
 *   reply:   0, values
 *   values:  a count, and for each a `struct head`, its name, what its place holds, and its lengths
 *
 * A weak scalar holds its 8 bytes, and a region its handle, room and offset. Any other place holds
 * its handle, name or bytes. An offset or a length takes 4 bytes: these change from one request to
 * the next, so a branch on their size would often be mispredicted. */
#include "proto/compact.h"

#include "proto/lane.h"
#include "proto/limits.h"

#include <string.h>

enum {
    MAX_VARINT_BYTES = 10,
    /* Besides its texts and lengths. */
    MAX_VALUE_BYTES = 3 * MAX_VARINT_BYTES,
    /* Besides its values: a handle, and nine numbers of 32 bits. */
    MAX_LAUNCH_BYTES = MAX_VARINT_BYTES + 9 * 5,
};

_Static_assert(offsetof(Gpuops__Run, what_case) - offsetof(Gpuops__Run, n_args) ==
                   2 * (sizeof(size_t) + sizeof(void *)) + sizeof(char *),
               "a new field of Run needs a place here");

struct head {
    uint8_t place, dtype, rank, name_length;
};

/* Writing. Each function gives the position after what it wrote, or null. */

static INLINE uint8_t *put(uint8_t *at, uint64_t number) {
    for (; number >= 0x80; number >>= 7)
        *at++ = (uint8_t)(number | 0x80);
    *at = (uint8_t)number;
    return at + 1;
}

static INLINE uint8_t *put_word(uint8_t *at, uint64_t number) {
    return mempcpy(at, &(uint32_t){(uint32_t)number}, sizeof(uint32_t));
}

static uint8_t *put_text(uint8_t *at, const uint8_t *end, const void *text, size_t length) {
    if (MAX_VARINT_BYTES + length > (size_t)(end - at))
        return NULL;
    at = put(at, length);
    return length ? mempcpy(at, text, length) : at;
}

static INLINE uint8_t *put_value(uint8_t *at, const uint8_t *end, const Gpuops__Value *value) {
    size_t name_length = value->name[0] ? strlen(value->name) : 0, rank = value->n_shape;
    if ((value->revision | value->generation | value->access) ||
        ((uint32_t)value->dtype | rank | name_length) > UINT8_MAX ||
        MAX_VALUE_BYTES + name_length + rank * sizeof(uint32_t) > (size_t)(end - at))
        return NULL;
    at[offsetof(struct head, place)] = (uint8_t)value->place_case;
    at[offsetof(struct head, dtype)] = (uint8_t)value->dtype;
    at[offsetof(struct head, rank)] = (uint8_t)rank;
    at[offsetof(struct head, name_length)] = (uint8_t)name_length;
    at += sizeof(struct head);
    if (name_length)
        at = mempcpy(at, value->name, name_length);
    uint64_t all_words = 0;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_INTEGER:
    case GPUOPS__VALUE__PLACE_NATURAL:
    case GPUOPS__VALUE__PLACE_REAL:
        at = mempcpy(at, &value->natural, sizeof value->natural);
        break;
    case GPUOPS__VALUE__PLACE_REGION:
        all_words = value->offset;
        at = put_word(put(put(at, value->region), value->room), all_words);
        break;
    case GPUOPS__VALUE__PLACE_ARRAY:
        at = put(at, value->array);
        break;
    case GPUOPS__VALUE__PLACE_NAMED:
        at = put_text(at, end - rank * sizeof(uint32_t), value->named, strlen(value->named));
        break;
    case GPUOPS__VALUE__PLACE_TRUTH:
    case GPUOPS__VALUE__PLACE_NEW_ARRAY:
        at = put(at, value->truth != 0);
        break;
    case GPUOPS__VALUE__PLACE_PARAMETER:
        at = put_text(at, end - rank * sizeof(uint32_t), value->parameter.data,
                      value->parameter.len);
        break;
    case GPUOPS__VALUE__PLACE__NOT_SET:
        break;
    default:
        return NULL;
    }
    for (size_t axis = 0; at && axis < rank; axis++) {
        all_words |= (uint64_t)value->shape[axis];
        at = put_word(at, (uint64_t)value->shape[axis]);
    }
    return all_words <= UINT32_MAX ? at : NULL;
}

static INLINE uint8_t *put_values(uint8_t *at, const uint8_t *end, size_t count,
                                  Gpuops__Value *const *values) {
    if (!at || end - at < MAX_VARINT_BYTES)
        return NULL;
    at = put(at, count);
    for (size_t i = 0; at && i < count; i++)
        at = put_value(at, end, values[i]);
    return at;
}

static uint8_t *put_extent(uint8_t *at, size_t count, const uint32_t *lengths) {
    at = put(at, count);
    for (size_t axis = 0; axis < count; axis++)
        at = put(at, lengths[axis]);
    return at;
}

static INLINE uint8_t *put_start(uint8_t *at, enum compact_mark mark,
                                 const Gpuops__Request *request) {
    return put(put(put(at, mark), (uint32_t)request->priority), request->deadline_ms);
}

static size_t pack_launches(const Gpuops__Request *request, uint8_t *message) {
    bool is_sequence = request->kind_case == GPUOPS__REQUEST__KIND_SEQUENCE;
    Gpuops__Launch *const *launches = is_sequence ? request->sequence->launches : &request->launch;
    size_t count = is_sequence ? request->sequence->n_launches : 1;
    const uint8_t *end = message + LANE_MESSAGE_BYTES;
    uint8_t *at = is_sequence ? put(put_start(message, COMPACT_SEQUENCE, request), count)
                              : put_start(message, COMPACT_LAUNCH, request);
    for (size_t i = 0; at && i < count; i++) {
        const Gpuops__Launch *launch = launches[i];
        if (launch->n_grid > 3 || launch->n_block > 3 || end - at < MAX_LAUNCH_BYTES)
            return 0;
        at = put(put(at, launch->program), launch->shared_bytes);
        at = put_extent(at, launch->n_grid, launch->grid);
        at = put_extent(at, launch->n_block, launch->block);
        at = put_values(at, end, launch->n_args, launch->args);
    }
    return at ? (size_t)(at - message) : 0;
}

size_t compact_pack_request(const Gpuops__Request *request, uint8_t *message) {
    if (request->kind_case == GPUOPS__REQUEST__KIND_LAUNCH ||
        request->kind_case == GPUOPS__REQUEST__KIND_SEQUENCE)
        return pack_launches(request, message);
    if (request->kind_case != GPUOPS__REQUEST__KIND_RUN ||
        request->run->what_case != GPUOPS__RUN__WHAT_PROGRAM || request->run->collection[0])
        return 0;
    const Gpuops__Run *run = request->run;
    const uint8_t *end = message + LANE_MESSAGE_BYTES;
    uint8_t *at = put(put_start(message, COMPACT_RUN, request), run->program);
    at = put_values(at, end, run->n_args, run->args);
    at = put_values(at, end, run->n_results, run->results);
    return at ? (size_t)(at - message) : 0;
}

size_t compact_pack_reply(const Gpuops__Reply *reply, uint8_t *message) {
    const uint8_t *at = put_values(put(message, COMPACT_RUN), message + LANE_MESSAGE_BYTES,
                                   reply->n_values, reply->values);
    return at ? (size_t)(at - message) : 0;
}

/* Reading. Each function is false if the message is malformed or the arena runs out. */

struct reader {
    const uint8_t *at, *end;
    struct arena *arena;
};

static INLINE bool has(const struct reader *reader, uint64_t size) {
    return __builtin_expect(size <= (uint64_t)(reader->end - reader->at), true);
}

static INLINE bool get_bytes(struct reader *reader, void *bytes, size_t size) {
    if (!has(reader, size))
        return false;
    memcpy(bytes, reader->at, size);
    reader->at += size;
    return true;
}

static INLINE bool get(struct reader *reader, uint64_t *number) {
    if (__builtin_expect(reader->at != reader->end && *reader->at < 0x80, true)) {
        *number = *reader->at++;
        return true;
    }
    uint64_t sum = 0;
    for (unsigned shift = 0; shift < 64 && reader->at != reader->end; shift += 7) {
        sum |= (uint64_t)(*reader->at & 0x7f) << shift;
        if (*reader->at++ < 0x80) {
            *number = sum;
            return true;
        }
    }
    return false;
}

static INLINE bool get_narrow(struct reader *reader, uint32_t *number) {
    uint64_t wide;
    if (!get(reader, &wide))
        return false;
    *number = (uint32_t)wide;
    return true;
}

/* A count of things that each take a byte or more. */
static INLINE bool get_count(struct reader *reader, size_t *count) {
    uint64_t claimed;
    if (!get(reader, &claimed) || !has(reader, claimed))
        return false;
    *count = claimed;
    return true;
}

/* Null on failure. Even an empty one is a copy, since a handover would pack protobuf_c_empty_string
 * as no place at all. */
static INLINE char *get_text(struct reader *reader, size_t length) {
    char *text = arena_alloc(reader->arena, length + 1);
    if (!text || !get_bytes(reader, text, opaque_size(length)))
        return NULL;
    text[length] = '\0';
    return text;
}

static INLINE bool get_place(struct reader *reader, Gpuops__Value *value) {
    uint32_t word;
    size_t length;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_INTEGER:
    case GPUOPS__VALUE__PLACE_NATURAL:
    case GPUOPS__VALUE__PLACE_REAL:
        return get_bytes(reader, &value->natural, sizeof value->natural);
    case GPUOPS__VALUE__PLACE_REGION:
        if (!get(reader, &value->region) || !get(reader, &value->room) ||
            !get_bytes(reader, &word, sizeof word))
            return false;
        value->offset = word;
        return true;
    case GPUOPS__VALUE__PLACE_ARRAY:
        return get(reader, &value->array);
    case GPUOPS__VALUE__PLACE_NAMED:
        return get_count(reader, &length) && (value->named = get_text(reader, length));
    case GPUOPS__VALUE__PLACE_TRUTH:
    case GPUOPS__VALUE__PLACE_NEW_ARRAY:
        if (!get_narrow(reader, &word))
            return false;
        value->truth = word != 0;
        return true;
    case GPUOPS__VALUE__PLACE_PARAMETER:
        return get_count(reader, &value->parameter.len) &&
               (value->parameter.data = (uint8_t *)get_text(reader, value->parameter.len));
    default:
        return value->place_case == GPUOPS__VALUE__PLACE__NOT_SET;
    }
}

static INLINE bool get_value(struct reader *reader, Gpuops__Value *value) {
    struct head head;
    if (!get_bytes(reader, &head, sizeof head))
        return false;
    value_init(value);
    value->place_case = (Gpuops__Value__PlaceCase)head.place;
    value->dtype = (Gpuops__Dtype)head.dtype;
    if ((head.name_length && !(value->name = get_text(reader, head.name_length))) ||
        !get_place(reader, value))
        return false;
    if (!head.rank)
        return true;
    value->n_shape = head.rank;
    int64_t *shape = value->shape = arena_alloc(reader->arena, head.rank * sizeof *shape);
    if (!shape)
        return false;
    for (size_t axis = 0; axis < head.rank; axis++) {
        uint32_t length;
        if (!get_bytes(reader, &length, sizeof length))
            return false;
        shape[axis] = length;
    }
    return true;
}

static INLINE bool get_values(struct reader *reader, size_t *count, Gpuops__Value ***values) {
    if (!get_count(reader, count))
        return false;
    Gpuops__Value **pointer = *values =
        arena_alloc(reader->arena, *count * (sizeof *pointer + sizeof **pointer));
    if (!pointer)
        return false;
    Gpuops__Value **end = pointer + *count, *value = (Gpuops__Value *)end;
    for (; pointer != end; pointer++)
        if (!get_value(reader, *pointer = value++))
            return false;
    return true;
}

static INLINE bool get_extent(struct reader *reader, size_t *count, uint32_t **lengths) {
    if (!get_count(reader, count) ||
        !(*lengths = arena_alloc(reader->arena, *count * sizeof **lengths)))
        return false;
    for (size_t axis = 0; axis < *count; axis++)
        if (!get_narrow(reader, &(*lengths)[axis]))
            return false;
    return true;
}

static INLINE bool get_run(struct reader *reader, Gpuops__Request *request) {
    static const Gpuops__Run empty = GPUOPS__RUN__INIT;
    Gpuops__Run *run = request->run = arena_alloc(reader->arena, sizeof *run);
    if (!run)
        return false;
    memcpy(run, &empty, sizeof empty);
    request->kind_case = GPUOPS__REQUEST__KIND_RUN;
    run->what_case = GPUOPS__RUN__WHAT_PROGRAM;
    return get(reader, &run->program) && get_values(reader, &run->n_args, &run->args) &&
           get_values(reader, &run->n_results, &run->results);
}

static INLINE bool get_launch(struct reader *reader, Gpuops__Launch *launch) {
    *launch = (Gpuops__Launch)GPUOPS__LAUNCH__INIT;
    return get(reader, &launch->program) && get_narrow(reader, &launch->shared_bytes) &&
           get_extent(reader, &launch->n_grid, &launch->grid) &&
           get_extent(reader, &launch->n_block, &launch->block) &&
           get_values(reader, &launch->n_args, &launch->args);
}

static INLINE bool get_lone_launch(struct reader *reader, Gpuops__Request *request) {
    request->kind_case = GPUOPS__REQUEST__KIND_LAUNCH;
    request->launch = arena_alloc(reader->arena, sizeof *request->launch);
    return request->launch && get_launch(reader, request->launch);
}

static INLINE bool get_sequence(struct reader *reader, Gpuops__Request *request) {
    size_t count;
    if (!get_count(reader, &count))
        return false;
    Gpuops__Sequence *sequence = request->sequence = arena_alloc(
        reader->arena, sizeof *sequence + count * (sizeof(void *) + sizeof(Gpuops__Launch)));
    if (!sequence)
        return false;
    *sequence = (Gpuops__Sequence)GPUOPS__SEQUENCE__INIT;
    request->kind_case = GPUOPS__REQUEST__KIND_SEQUENCE;
    sequence->n_launches = count;
    Gpuops__Launch **pointers = sequence->launches = (Gpuops__Launch **)(sequence + 1);
    for (size_t i = 0; i < count; i++)
        if (!get_launch(reader, pointers[i] = (Gpuops__Launch *)(pointers + count) + i))
            return false;
    return true;
}

Gpuops__Request *compact_unpack_request(struct arena *arena, const uint8_t *message, size_t size) {
    struct reader reader = {message + 1, message + size, arena};
    Gpuops__Request *request = arena_alloc(arena, sizeof *request);
    uint32_t priority;
    if (!size || !request || !get_narrow(&reader, &priority))
        return NULL;
    *request = (Gpuops__Request)GPUOPS__REQUEST__INIT;
    request->priority = (Gpuops__Request__Priority)priority;
    bool is_whole = get_narrow(&reader, &request->deadline_ms) &&
                    (message[0] == COMPACT_RUN      ? get_run(&reader, request)
                     : message[0] == COMPACT_LAUNCH ? get_lone_launch(&reader, request)
                                                    : get_sequence(&reader, request));
    return is_whole && reader.at == reader.end ? request : NULL;
}

Gpuops__Reply *compact_unpack_reply(struct arena *arena, const uint8_t *message, size_t size) {
    struct reader reader = {message + 1, message + size, arena};
    Gpuops__Reply *reply = arena_alloc(arena, sizeof *reply);
    if (!size || !reply)
        return NULL;
    reply_init(reply);
    return get_values(&reader, &reply->n_values, &reply->values) && reader.at == reader.end ? reply
                                                                                            : NULL;
}
