/* Writing and reading the compact form. Numbers are varints, and a text has its length first.
 *
 *   request: 0, priority, deadline_ms, program, values (the arguments), values (the results)
 *   or:      1, priority, deadline_ms, a count of launches, and each of those
 *   launch:  program, shared_bytes, the grid and the block (each a count and lengths), values
 *   reply:   0, values
 *   values:  a count, and for each its place, its name, and what the place holds
 *
 * A weak scalar holds its 8 bytes. Any other place holds its handle, name or bytes, an offset and a
 * room if it is a region, and then a dtype, a rank and the lengths. */
#include "proto/compact.h"

#include "proto/lane.h"
#include "proto/limits.h"

#include <string.h>

/* Inlined, so that a cursor stays in registers. */
#define INLINE static inline __attribute__((always_inline))

enum {
    MAX_VARINT_BYTES = 10,
    /* Besides its texts and lengths. */
    MAX_VALUE_BYTES = 6 * MAX_VARINT_BYTES,
    /* Besides its values: a handle, and nine numbers of 32 bits. */
    MAX_LAUNCH_BYTES = MAX_VARINT_BYTES + 9 * 5,
    SEQUENCE_MARK = 1,
};

_Static_assert(offsetof(Gpuops__Run, what_case) - offsetof(Gpuops__Run, n_args) ==
                   2 * (sizeof(size_t) + sizeof(void *)) + sizeof(char *),
               "a new field of Run needs a place here");

INLINE bool is_scalar(Gpuops__Value__PlaceCase place) {
    return place == GPUOPS__VALUE__PLACE_INTEGER || place == GPUOPS__VALUE__PLACE_NATURAL ||
           place == GPUOPS__VALUE__PLACE_REAL;
}

/* Writing. Each function gives the position after what it wrote, or null. */

INLINE uint8_t *put(uint8_t *at, uint64_t number) {
    for (; number >= 0x80; number >>= 7)
        *at++ = (uint8_t)(number | 0x80);
    *at = (uint8_t)number;
    return at + 1;
}

INLINE uint8_t *put_text(uint8_t *at, const char *text, size_t length) {
    at = put(at, length);
    return length ? mempcpy(at, text, length) : at;
}

INLINE uint8_t *put_value(uint8_t *at, const uint8_t *end, const Gpuops__Value *value) {
    size_t name_length = value->name[0] ? strlen(value->name) : 0;
    size_t named_length =
        value->place_case == GPUOPS__VALUE__PLACE_NAMED ? strlen(value->named) : 0;
    if (value->revision || value->generation || value->access ||
        MAX_VALUE_BYTES + name_length + named_length + value->n_shape * MAX_VARINT_BYTES >
            (size_t)(end - at))
        return NULL;
    *at++ = (uint8_t)value->place_case;
    at = put_text(at, value->name, name_length);
    if (is_scalar(value->place_case))
        return mempcpy(at, &value->natural, sizeof value->natural);
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_REGION:
        at = put(put(put(at, value->region), value->offset), value->room);
        break;
    case GPUOPS__VALUE__PLACE_ARRAY:
        at = put(at, value->array);
        break;
    case GPUOPS__VALUE__PLACE_NAMED:
        at = put_text(at, value->named, named_length);
        break;
    case GPUOPS__VALUE__PLACE_TRUTH:
    case GPUOPS__VALUE__PLACE_NEW_ARRAY:
        at = put(at, value->truth != 0);
        break;
    case GPUOPS__VALUE__PLACE_PARAMETER:
        if (value->n_shape || value->parameter.len + MAX_VALUE_BYTES > (size_t)(end - at))
            return NULL;
        at = put_text(at, (const char *)value->parameter.data, value->parameter.len);
        break;
    case GPUOPS__VALUE__PLACE__NOT_SET:
        break;
    default:
        return NULL;
    }
    at = put(put(at, (uint32_t)value->dtype), value->n_shape);
    for (size_t axis = 0; axis < value->n_shape; axis++)
        at = put(at, (uint64_t)value->shape[axis]);
    return at;
}

static uint8_t *put_values(uint8_t *at, const uint8_t *end, size_t count,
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

static size_t pack_sequence(const Gpuops__Request *request, uint8_t *message) {
    const Gpuops__Sequence *sequence = request->sequence;
    const uint8_t *end = message + LANE_MESSAGE_BYTES;
    uint8_t *at = put(put(message, SEQUENCE_MARK), (uint32_t)request->priority);
    at = put(put(at, request->deadline_ms), sequence->n_launches);
    for (size_t i = 0; at && i < sequence->n_launches; i++) {
        const Gpuops__Launch *launch = sequence->launches[i];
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
    if (request->kind_case == GPUOPS__REQUEST__KIND_SEQUENCE)
        return pack_sequence(request, message);
    if (request->kind_case != GPUOPS__REQUEST__KIND_RUN ||
        request->run->what_case != GPUOPS__RUN__WHAT_PROGRAM || request->run->collection[0])
        return 0;
    const Gpuops__Run *run = request->run;
    const uint8_t *end = message + LANE_MESSAGE_BYTES;
    uint8_t *at = put(put(message, 0), (uint32_t)request->priority);
    at = put(put(at, request->deadline_ms), run->program);
    at = put_values(at, end, run->n_args, run->args);
    at = put_values(at, end, run->n_results, run->results);
    return at ? (size_t)(at - message) : 0;
}

size_t compact_pack_reply(const Gpuops__Reply *reply, uint8_t *message) {
    const uint8_t *at =
        put_values(put(message, 0), message + LANE_MESSAGE_BYTES, reply->n_values, reply->values);
    return at ? (size_t)(at - message) : 0;
}

/* Reading. After a mistake the reader stays at the end, and gives zeroes. */

struct reader {
    const uint8_t *at, *end;
    bool failed;
};

INLINE void give_up(struct reader *reader) {
    reader->at = reader->end;
    reader->failed = true;
}

INLINE uint64_t get(struct reader *reader) {
    if (__builtin_expect(reader->at != reader->end && *reader->at < 0x80, true))
        return *reader->at++;
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64 && reader->at != reader->end; shift += 7) {
        number |= (uint64_t)(*reader->at & 0x7f) << shift;
        if (*reader->at++ < 0x80)
            return number;
    }
    give_up(reader);
    return 0;
}

/* Reads a count of things that each take a byte or more, and makes room for them. */
INLINE void *get_list(struct reader *reader, struct arena *arena, size_t item_size, size_t extra,
                      size_t *count) {
    uint64_t claimed = get(reader);
    *count = 0;
    if (!claimed)
        return NULL;
    void *items = claimed <= (uint64_t)(reader->end - reader->at)
                      ? arena_alloc(arena, claimed * item_size + extra)
                      : NULL;
    if (items)
        *count = claimed;
    else
        give_up(reader);
    return items;
}

INLINE char *get_text(struct reader *reader, struct arena *arena) {
    size_t length;
    char *text = get_list(reader, arena, 1, 1, &length);
    /* Not protobuf_c_empty_string, which a handover would pack as no place at all. */
    if (!text)
        return "";
    *(char *)mempcpy(text, reader->at, length) = '\0';
    reader->at += length;
    return text;
}

INLINE void get_value(struct reader *reader, struct arena *arena, Gpuops__Value *value) {
    value_init(value);
    value->place_case = (Gpuops__Value__PlaceCase)get(reader);
    value->name = get_text(reader, arena);
    if (is_scalar(value->place_case) &&
        (size_t)(reader->end - reader->at) >= sizeof value->natural) {
        memcpy(&value->natural, reader->at, sizeof value->natural);
        reader->at += sizeof value->natural;
        return;
    }
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_REGION:
        value->region = get(reader);
        value->offset = get(reader);
        value->room = get(reader);
        break;
    case GPUOPS__VALUE__PLACE_ARRAY:
        value->array = get(reader);
        break;
    case GPUOPS__VALUE__PLACE_NAMED:
        value->named = get_text(reader, arena);
        break;
    case GPUOPS__VALUE__PLACE_TRUTH:
    case GPUOPS__VALUE__PLACE_NEW_ARRAY:
        value->truth = get(reader) != 0;
        break;
    case GPUOPS__VALUE__PLACE_PARAMETER:
        value->parameter.data = get_list(reader, arena, 1, 0, &value->parameter.len);
        if (value->parameter.data)
            memcpy(value->parameter.data, reader->at, value->parameter.len);
        reader->at += value->parameter.len;
        break;
    case GPUOPS__VALUE__PLACE__NOT_SET:
        break;
    default:
        give_up(reader);
    }
    value->dtype = (Gpuops__Dtype)get(reader);
    value->shape = get_list(reader, arena, sizeof *value->shape, 0, &value->n_shape);
    for (size_t axis = 0; axis < value->n_shape; axis++)
        value->shape[axis] = (int64_t)get(reader);
}

INLINE Gpuops__Value **get_values(struct reader *reader, struct arena *arena, size_t *count) {
    Gpuops__Value **pointers =
        get_list(reader, arena, sizeof *pointers + sizeof **pointers, 0, count);
    for (size_t i = 0; i < *count; i++)
        get_value(reader, arena, pointers[i] = (Gpuops__Value *)(pointers + *count) + i);
    return pointers;
}

INLINE uint32_t *get_extent(struct reader *reader, struct arena *arena, size_t *count) {
    uint32_t *lengths = get_list(reader, arena, sizeof *lengths, 0, count);
    for (size_t axis = 0; axis < *count; axis++)
        lengths[axis] = (uint32_t)get(reader);
    return lengths;
}

static Gpuops__Request *unpack_sequence(struct arena *arena, const uint8_t *message, size_t size) {
    struct reader reader = {message + 1, message + size, false};
    struct {
        Gpuops__Request request;
        Gpuops__Sequence sequence;
    } *made = arena_alloc(arena, sizeof *made);
    if (!made)
        return NULL;
    Gpuops__Request *request = &made->request;
    Gpuops__Sequence *sequence = &made->sequence;
    *request = (Gpuops__Request)GPUOPS__REQUEST__INIT;
    *sequence = (Gpuops__Sequence)GPUOPS__SEQUENCE__INIT;
    request->kind_case = GPUOPS__REQUEST__KIND_SEQUENCE;
    request->sequence = sequence;
    request->priority = (Gpuops__Request__Priority)get(&reader);
    request->deadline_ms = (uint32_t)get(&reader);
    Gpuops__Launch **pointers = sequence->launches =
        get_list(&reader, arena, sizeof(void *) + sizeof **pointers, 0, &sequence->n_launches);
    for (size_t i = 0; pointers && i < sequence->n_launches; i++) {
        Gpuops__Launch *launch = pointers[i] =
            (Gpuops__Launch *)(pointers + sequence->n_launches) + i;
        *launch = (Gpuops__Launch)GPUOPS__LAUNCH__INIT;
        launch->program = get(&reader);
        launch->shared_bytes = (uint32_t)get(&reader);
        launch->grid = get_extent(&reader, arena, &launch->n_grid);
        launch->block = get_extent(&reader, arena, &launch->n_block);
        launch->args = get_values(&reader, arena, &launch->n_args);
    }
    return reader.failed || reader.at != reader.end ? NULL : request;
}

Gpuops__Request *compact_unpack_request(struct arena *arena, const uint8_t *message, size_t size) {
    if (size && message[0] == SEQUENCE_MARK)
        return unpack_sequence(arena, message, size);
    struct reader reader = {message + 1, message + size, false};
    struct {
        Gpuops__Request request;
        Gpuops__Run run;
    } *made = arena_alloc(arena, sizeof *made);
    if (!made)
        return NULL;
    Gpuops__Request *request = &made->request;
    Gpuops__Run *run = &made->run;
    *request = (Gpuops__Request)GPUOPS__REQUEST__INIT;
    *run = (Gpuops__Run)GPUOPS__RUN__INIT;
    request->kind_case = GPUOPS__REQUEST__KIND_RUN;
    request->run = run;
    request->priority = (Gpuops__Request__Priority)get(&reader);
    request->deadline_ms = (uint32_t)get(&reader);
    run->what_case = GPUOPS__RUN__WHAT_PROGRAM;
    run->program = get(&reader);
    run->args = get_values(&reader, arena, &run->n_args);
    run->results = get_values(&reader, arena, &run->n_results);
    return reader.failed || reader.at != reader.end ? NULL : request;
}

Gpuops__Reply *compact_unpack_reply(struct arena *arena, const uint8_t *message, size_t size) {
    static const Gpuops__Reply empty = GPUOPS__REPLY__INIT;
    struct reader reader = {message + 1, message + size, false};
    Gpuops__Reply *reply = arena_alloc(arena, sizeof *reply);
    if (!reply)
        return NULL;
    memcpy(reply, &empty, sizeof empty);
    reply->values = get_values(&reader, arena, &reply->n_values);
    return reader.failed || reader.at != reader.end ? NULL : reply;
}
