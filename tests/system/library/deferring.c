/* Scenarios that must not block. The daemon stays paused or absent until they ask for it. */
#include "tests/system/library/scenario.h"

#include <poll.h>

#define DEFER(call) (gpuops_defer(gpu, &jobs[job_count]), OK(call), CHECK(jobs[job_count++]))

static gpuops_job *jobs[16];
static size_t job_count;

/* Uses nothing that can block but poll. */
static gpuops_status await(gpuops_job *job) {
    struct pollfd entry = {gpuops_fd(gpu), POLLIN, 0};
    gpuops_status status;
    while ((status = gpuops_job_wait(job, 0)) == GPUOPS_TIMEOUT) {
        CHECK(poll(&entry, 1, 30000) == 1);
        OK(gpuops_process(gpu));
    }
    return status;
}

static void await_all(void) {
    for (size_t i = 0; i < job_count; i++)
        OK(await(jobs[i]));
}

static void free_all(void) {
    while (job_count)
        gpuops_job_free(jobs[--job_count]);
}

static void every_call_can_be_deferred(void) {
    int64_t length = LARGE, small = SMALL, first_row = -1;
    int32_t *x = counting(LARGE), *y = counting(LARGE), *z = counting(LARGE);
    gpuops_value stored = vector("numbers", x, &length), more = vector("numbers", x, &small);
    gpuops_array *device, *shared, *named;
    gpuops_program *program;
    const char *json;
    ask_test("pause");
    reconnect((gpuops_connect_options){.lazy = true});
    DEFER(gpuops_store(gpu, &stored, 1, NULL, NULL));
    DEFER(gpuops_store(gpu, &more, 1,
                       &(gpuops_store_options){sizeof(gpuops_store_options), .mode = GPUOPS_APPEND},
                       &first_row));
    DEFER(gpuops_share(gpu, "numbers", "all"));
    DEFER(gpuops_query(gpu, "arrays", &json));
    DEFER(gpuops_array_open(gpu, "numbers", &named));
    DEFER(gpuops_array_new(gpu, GPUOPS_DEVICE, GPUOPS_I32, 1, &length, &device));
    DEFER(gpuops_array_new(gpu, GPUOPS_SHARED, GPUOPS_I32, 1, &length, &shared));
    DEFER(gpuops_prepare(gpu, "x + 1", &program));
    OK(gpuops_process(gpu));
    ask_test("resume");
    await_all();
    CHECK(first_row == LARGE && strstr(json, "numbers") && gpuops_array_generation(named));
    free_all();

    /* Each takes effect after the one before. */
    gpuops_value on_device = gpuops_use("x", device), in_shared = gpuops_use("x", shared);
    gpuops_view view;
    ask_test("pause");
    DEFER(gpuops_array_write(device, 0, x, 4 * LARGE));
    DEFER(gpuops_run(program, &on_device, 1, &on_device, 1, NULL));
    DEFER(gpuops_array_read(device, 0, y, 4 * LARGE));
    DEFER(gpuops_eval(gpu, "x + 10", &on_device, 1, &on_device, 1, NULL));
    DEFER(gpuops_run(program, &on_device, 1, &in_shared, 1, NULL));
    DEFER(gpuops_array_read(shared, 0, z, 4 * LARGE));
    DEFER(gpuops_array_view(named, &view));
    DEFER(gpuops_remove(gpu, "numbers"));
    OK(gpuops_process(gpu));
    ask_test("resume");
    await_all();
    CHECK(counts_from(y, LARGE, 1) && counts_from(z, LARGE, 12) && view.shape[0] == LARGE + SMALL);
    free_all();
    EXPECT(GPUOPS_NOT_FOUND, gpuops_remove(gpu, "numbers"));
}

static void a_deferred_call_fails_as_a_blocking_one_does(void) {
    float points[] = {0, 5, 9}, query = 6, score;
    int64_t row = -1, one = 1;
    gpuops_value rows = gpuops_memory(NULL, points, GPUOPS_F32, 2, (int64_t[]){3, 1});
    gpuops_value queries = gpuops_memory(NULL, &query, GPUOPS_F32, 1, &one);
    gpuops_value found[] = {gpuops_memory(NULL, &score, GPUOPS_F32, 1, &one),
                            gpuops_memory(NULL, &row, GPUOPS_I64, 1, &one)};
    gpuops_value variables[] = {gpuops_int("n", 2), gpuops_int("tenant", 7)}, fresh[2] = {0};
    gpuops_search_options options = {.size = sizeof options,
                                     .where = "arange(3) < n",
                                     .where_args = variables,
                                     .where_arg_count = 1};
    gpuops_array *absent = NULL;
    ask_test("pause");
    DEFER(gpuops_search(gpu, &rows, &queries, 1, found, &options));
    options.where_arg_count = 2;
    DEFER(gpuops_search(gpu, &rows, &queries, 1, fresh, &options));
    DEFER(gpuops_eval(gpu, "n +", variables, 1, fresh, 1, NULL));
    DEFER(gpuops_eval(gpu, "n + 1", variables, 1, fresh, 2, NULL));
    DEFER(gpuops_array_open(gpu, "absent", &absent));
    ask_test("resume");
    OK(await(jobs[0]));
    CHECK(row == 1);
    const char *const causes[] = {"does not read 'tenant'", "column 4", "1 result, not 2",
                                  "absent"};
    for (size_t i = 0; i < COUNT_OF(causes); i++)
        CHECK(await(jobs[i + 1]) && strstr(gpuops_error_message(gpu), causes[i]));
    CHECK(!absent);
    free_all();
}

static void a_job_waits_while_the_daemon_is_away(void) {
    int64_t length = LARGE;
    int32_t *x = counting(LARGE);
    gpuops_value value = vector("x", x, &length);
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + 1", &program));
    get_busy();
    ask_test("stop");
    for (; job_count < 4; job_count++)
        OK(gpuops_submit(program, &value, 1, &value, 1, NULL, &jobs[job_count]));
    OK(gpuops_process(gpu));
    EXPECT(GPUOPS_TIMEOUT, gpuops_job_wait(jobs[0], 0));
    OK(gpuops_job_cancel(jobs[3]));
    EXPECT(GPUOPS_CANCELLED, gpuops_job_wait(jobs[3], 0));
    /* The loop wakes for the next attempt to connect, with no socket to tell it. */
    OK(gpuops_process(gpu));
    CHECK(poll(&(struct pollfd){gpuops_fd(gpu), POLLIN, 0}, 1, 30000) == 1);
    ask_test("crash");
    OK(await(jobs[2]));
    CHECK(counts_from(x, LARGE, 3));
    free_all();

    ask_test("stop");
    DEFER(gpuops_run(program, &value, 1, &value, 1, NULL));
    EXPECT(GPUOPS_NO_DAEMON, await(jobs[0]));
    free_all();
    ask_test("crash");
}

static void a_freed_call_still_creates_its_name(void) {
    int64_t length = SMALL;
    gpuops_column key = {.name = "id", .dtype = GPUOPS_I32};
    gpuops_value keys = vector("id", counting(SMALL), &length);
    gpuops_collection_info info;
    gpuops_array *shared = NULL;
    ask_test("pause");
    reconnect((gpuops_connect_options){.lazy = true});
    DEFER(gpuops_collection_open(gpu, "records", &key, 1, NULL, NULL));
    DEFER(gpuops_collection_upsert(gpu, "records", &keys, 1, NULL));
    DEFER(gpuops_shared_open(gpu, "frames", GPUOPS_I32, 1, &length, &shared));
    free_all();
    ask_test("resume");
    reconnect((gpuops_connect_options){0});
    OK(gpuops_collection_open(gpu, "records", NULL, 0, NULL, &info));
    CHECK(info.length == SMALL && !shared);
    OK(gpuops_shared_open(gpu, "frames", 0, 0, NULL, &shared));
}

const struct scenario deferring_scenarios[] = {
    SCENARIO(every_call_can_be_deferred),
    SCENARIO(a_deferred_call_fails_as_a_blocking_one_does),
    SCENARIO(a_job_waits_while_the_daemon_is_away),
    SCENARIO(a_freed_call_still_creates_its_name),
    {0},
};
