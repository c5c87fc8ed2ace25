/* Fuzzes the daemon's side of a lane. The input is actions: a kind, a length, and that many bytes.
 */
#include "proto/lane.h"

#include "proto/compact.h"
#include "proto/frame.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/live_daemon.h"

#include <string.h>

enum action {
    POST,
    SEND,
    SCRIBBLE,
    RING,
    SLEEP,
    SETTLE,
    ACTION_COUNT,
};

enum {
    MAX_PACKED_BYTES = 16 * UINT8_MAX
};

static void ring(void) {
    live_send(&(struct frame_header){.flags = FRAME_DOORBELL}, sizeof(struct frame_header));
}

/* Whatever is read as the compact form is the same message after it has been written again. */
static void check_compact(const uint8_t *message, size_t size) {
    uint8_t again[LANE_MESSAGE_BYTES], before[MAX_PACKED_BYTES], after[MAX_PACKED_BYTES];
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, NULL, 0, SIZE_MAX);
    const Gpuops__Request *request = compact_unpack_request(&arena, message, size);
    size = request ? compact_pack_request(request, again) : 0;
    if (!size)
        return;
    const Gpuops__Request *copy = compact_unpack_request(&arena, again, size);
    REQUIRE(copy);
    size = gpuops__request__pack(request, before);
    REQUIRE(gpuops__request__pack(copy, after) == size && !memcmp(before, after, size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint32_t id = live_connect() + 1;
    struct lane *lane = live_open_lane();
    for (const uint8_t *end = data + size; end - data >= 2;) {
        uint8_t kind = *data++;
        size_t length = *data++;
        length = MIN(length, (size_t)(end - data));
        struct lane_slot *slot = &lane->requests[id % LANE_SLOTS];
        switch (kind % ACTION_COUNT) {
        case POST:
            if (is_compact(data, length))
                check_compact(data, length);
            memcpy(slot->message, data, length);
            slot->size = (uint32_t)length;
            slot->id = id++;
            break;
        case SEND:
            live_send_request(id++, data, length, -1);
            break;
        case SCRIBBLE:
            memcpy((char *)lane + kind * CACHE_LINE % (sizeof *lane - UINT8_MAX), data, length);
            break;
        case RING:
            ring();
            break;
        case SLEEP:
            lane->client_asleep = kind / ACTION_COUNT % 4;
            break;
        default:
            live_settle();
        }
        data += length;
    }
    ring();
    live_settle();
    live_disconnect();
    return 0;
}
