/* The compact form, at the edges of what it holds. */
#include "proto/compact.h"

#include "proto/lane.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* Whether it has a compact form, which is then checked. */
static bool request_travels(Gpuops__Request request) {
    uint8_t message[LANE_MESSAGE_BYTES], before[4096], after[4096];
    size_t size = compact_pack_request(&request, message);
    if (!size)
        return false;

    assert_true(is_compact(message, size));
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, NULL, 0, SIZE_MAX);
    for (size_t part = 1; part < size; part++)
        assert_null(compact_unpack_request(&arena, message, part));
    const Gpuops__Request *copy = compact_unpack_request(&arena, message, size);
    assert_non_null(copy);
    size = gpuops__request__pack(&request, before);
    assert_int_equal(gpuops__request__pack(copy, after), size);
    assert_memory_equal(before, after, size);
    return true;
}

/* As the argument and the result of a Run. */
static bool travels(Gpuops__Value value) {
    Gpuops__Run run = GPUOPS__RUN__INIT;
    run.what_case = GPUOPS__RUN__WHAT_PROGRAM;
    run.program = UINT64_MAX;
    run.n_args = run.n_results = 1;
    run.args = run.results = (Gpuops__Value *[]){&value};
    Gpuops__Request request = GPUOPS__REQUEST__INIT;
    request.kind_case = GPUOPS__REQUEST__KIND_RUN;
    request.run = &run;
    return request_travels(request);
}

static void launches_travel_alone_and_in_sequences(void **state) {
    (void)state;
    uint32_t lengths[] = {UINT32_MAX, 1, 2, 3};
    Gpuops__Value value = GPUOPS__VALUE__INIT;
    value.place_case = GPUOPS__VALUE__PLACE_ARRAY;
    value.array = 7;
    Gpuops__Launch launch = GPUOPS__LAUNCH__INIT;
    launch.program = UINT64_MAX;
    launch.shared_bytes = 300;
    launch.n_args = 2;
    launch.args = (Gpuops__Value *[]){&value, &value};
    launch.n_grid = 3;
    launch.grid = lengths;
    launch.n_block = 2;
    launch.block = lengths + 1;
    Gpuops__Sequence sequence = GPUOPS__SEQUENCE__INIT;
    sequence.n_launches = 2;
    sequence.launches = (Gpuops__Launch *[]){&launch, &launch};
    Gpuops__Request alone = GPUOPS__REQUEST__INIT;
    alone.priority = GPUOPS__REQUEST__PRIORITY__BATCH;
    alone.deadline_ms = 1000;
    Gpuops__Request several = alone;
    alone.kind_case = GPUOPS__REQUEST__KIND_LAUNCH;
    alone.launch = &launch;
    several.kind_case = GPUOPS__REQUEST__KIND_SEQUENCE;
    several.sequence = &sequence;
    assert_true(request_travels(alone) && request_travels(several));
    launch.n_grid = COUNT_OF(lengths);
    assert_false(request_travels(alone) || request_travels(several));
}

static void offsets_and_lengths_have_32_bits(void **state) {
    (void)state;
    int64_t shape[] = {0, UINT32_MAX};
    Gpuops__Value value = GPUOPS__VALUE__INIT;
    value.place_case = GPUOPS__VALUE__PLACE_REGION;
    value.region = value.room = UINT64_MAX;
    value.offset = UINT32_MAX;
    value.n_shape = COUNT_OF(shape);
    value.shape = shape;
    assert_true(travels(value));
    shape[0] = -1;
    assert_false(travels(value));
    shape[0] = shape[1] + 1;
    assert_false(travels(value));
    shape[0] = 1;
    value.offset++;
    assert_false(travels(value));
}

static void texts_travel_while_they_fit(void **state) {
    (void)state;
    char text[LANE_MESSAGE_BYTES] = "";
    Gpuops__Value value = GPUOPS__VALUE__INIT;
    value.place_case = GPUOPS__VALUE__PLACE_NAMED;
    value.name = value.named = text;
    for (size_t length = 0; length + 1 < sizeof text; text[length++] = 'a')
        assert_true(travels(value) || length > 100);
    assert_false(travels(value));
}

static void the_quick_initialisers_match_protobufs(void **state) {
    (void)state;
    static const Gpuops__Value empty_value = GPUOPS__VALUE__INIT;
    static const Gpuops__Reply empty_reply = GPUOPS__REPLY__INIT;
    Gpuops__Value value;
    Gpuops__Reply reply;
    value_init(&value);
    reply_init(&reply);
    assert_memory_equal(&value, &empty_value, sizeof value);
    assert_memory_equal(&reply, &empty_reply, sizeof reply);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(offsets_and_lengths_have_32_bits),
        cmocka_unit_test(texts_travel_while_they_fit),
        cmocka_unit_test(launches_travel_alone_and_in_sequences),
        cmocka_unit_test(the_quick_initialisers_match_protobufs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
