/* Scenarios about jobs: their routes, their order, and waiting for them. */
#include "tests/system/library/scenario.h"

#include <poll.h>

static void check_sizes(const int32_t *x, int32_t *y) {
    const int64_t lengths[] = {0, 1, SMALL, 50000, 1 << 18, (1 << 18) + 1, LARGE, SMALL};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        memset(y, 0, (LARGE + 1) * sizeof *y);
        OK(increment(x, y, lengths[i]));
        CHECK(counts_from(y, lengths[i], 1) && y[lengths[i]] == 0);

        /* A result whose size the library cannot guess from the arguments. */
        gpuops_value n = gpuops_int("n", lengths[i]), result = {0};
        gpuops_view view;
        OK(gpuops_eval(gpu, "astype(arange(n), i32)", &n, 1, &result, 1, NULL));
        OK(gpuops_array_view(result.as.array, &view));
        CHECK(view.dtype == GPUOPS_I32 && view.rank == 1 && view.shape[0] == lengths[i]);
        CHECK(counts_from(view.data, lengths[i], 0));
        gpuops_array_free(result.as.array);
    }
}

static void every_size(void) {
    int32_t *x = counting(LARGE), *y = counting(LARGE + 1);
    check_sizes(x, y);
    check_sizes(x, y);
}

static void shared_memory_comes_only_when_busy(void) {
    int32_t *x = counting(SMALL);
    OK(increment(x, x, SMALL));
    CHECK(shared_mapping_count() == 0);
    get_busy();
    CHECK(shared_mapping_count() == 2);

    /* Requests that differ in one scalar must not be taken for each other. */
    int64_t length = SMALL;
    int32_t *y = counting(SMALL);
    for (int i = 0; i < 1000; i++) {
        gpuops_value args[] = {gpuops_int("n", i / 3), vector("x", x, &length)};
        gpuops_value result = vector(NULL, y, &length);
        OK(gpuops_eval(gpu, "x + n", args, 2, &result, 1, NULL));
        CHECK(counts_from(y, SMALL, 1 + i / 3));
    }
}

static void run_chain(int32_t *x, int64_t length, size_t count) {
    gpuops_program *program;
    gpuops_job *jobs[200];
    gpuops_value argument = vector("x", x, &length), result = argument;
    int32_t first = x[0];
    OK(gpuops_prepare(gpu, "x + 1", &program));
    for (size_t i = 0; i < count; i++)
        OK(gpuops_submit(program, &argument, 1, &result, 1, NULL, &jobs[i]));
    gpuops_program_free(program);
    for (size_t i = count; i--;) {
        OK(gpuops_job_wait(jobs[i], -1));
        gpuops_job_free(jobs[i]);
    }
    CHECK(counts_from(x, length, first + (int32_t)count));
}

static int32_t *shared_counting(int64_t length, gpuops_array **array) {
    gpuops_view view;
    OK(gpuops_array_new(gpu, GPUOPS_SHARED, GPUOPS_I32, 1, &length, array));
    OK(gpuops_array_write(*array, 0, counting(length), (size_t)length * sizeof(int32_t)));
    OK(gpuops_array_view(*array, &view));
    return view.data;
}

static void each_job_reads_what_the_last_wrote(void) {
    gpuops_array *array;
    int32_t *shared = shared_counting(SMALL, &array);
    run_chain(counting(SMALL), SMALL, 100);
    run_chain(counting(LARGE), LARGE, 3);
    run_chain(shared, SMALL, 200);
    run_chain(shared + 1, SMALL - 1, 10); /* not aligned, so copied */
}

static void event_loop(void) {
    enum {
        JOBS = 150
    };
    static int32_t y[JOBS][SMALL];
    int32_t *x = counting(LARGE), *large = counting(LARGE);
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + n", &program));
    struct pollfd entry = {gpuops_fd(gpu), POLLIN, 0};
    /* Alone, and then in a crowd; by the socket at first, and then by the lane. */
    for (int round = 0; round < 22; round++) {
        int count = round < 20 ? 1 : JOBS;
        gpuops_job *jobs[JOBS];
        gpuops_value results[JOBS];
        for (int i = 0; i < count; i++) {
            int64_t length = i == 100 ? LARGE : SMALL;
            gpuops_value args[] = {vector("x", x, &length), gpuops_int("n", round + i)};
            results[i] = vector(NULL, i == 100 ? large : y[i], &length);
            OK(gpuops_submit(program, args, 2, &results[i], 1, NULL, &jobs[i]));
        }
        for (int done = 0; done < count;) {
            CHECK(poll(&entry, 1, 30000) == 1);
            OK(gpuops_process(gpu));
            for (; done < count && gpuops_job_wait(jobs[done], 0) != GPUOPS_TIMEOUT; done++) {
                OK(gpuops_job_wait(jobs[done], 0));
                CHECK(done == 100 ? counts_from(large, LARGE, round + done)
                                  : counts_from(y[done], SMALL, round + done));
                gpuops_job_free(jobs[done]);
            }
        }
    }
    for (int i = 0; poll(&entry, 1, 50); i++) {
        CHECK(i < 10);
        OK(gpuops_process(gpu));
    }
    ask_test("restart");
    CHECK(poll(&entry, 1, 30000) == 1);
    OK(increment(x, y[0], SMALL));
    CHECK(gpuops_fd(gpu) == entry.fd);
}

static void timeouts_leave_the_job_and_the_memory_alone(void) {
    reconnect((gpuops_connect_options){.timeout_ms = 1000});
    get_busy();
    int64_t length = SMALL;
    int32_t *x = counting(SMALL), *y = counting(SMALL), *untouched = counting(SMALL);
    gpuops_value argument = vector("x", x, &length), result = vector(NULL, y, &length);
    gpuops_program *program;
    gpuops_job *job;
    OK(gpuops_prepare(gpu, "x + 1", &program));
    ask_test("pause");
    OK(gpuops_submit(program, &argument, 1, &result, 1, NULL, &job));
    EXPECT(GPUOPS_TIMEOUT, gpuops_job_wait(job, 0));
    EXPECT(GPUOPS_TIMEOUT, gpuops_job_wait(job, 20));
    EXPECT(GPUOPS_TIMEOUT, increment(x, untouched, SMALL));
    ask_test("resume");
    OK(gpuops_job_wait(job, -1));
    get_busy();
    CHECK(counts_from(y, SMALL, 1) && counts_from(untouched, SMALL, 0));
}

static bool unless_set(void *flag) {
    return !*(bool *)flag;
}

static void interruption_and_cancellation(void) {
    static bool give_up;
    reconnect((gpuops_connect_options){.keep_waiting = unless_set, .context = &give_up});
    get_busy();
    int32_t *x = counting(SMALL);
    gpuops_value n = gpuops_int("n", 1 << 22), results[10] = {0};
    gpuops_program *program;
    gpuops_job *jobs[10];
    OK(gpuops_prepare(gpu, "sum(sort(sin(arange(n))))", &program));
    ask_test("pause");
    give_up = true;
    EXPECT(GPUOPS_INTERRUPTED, increment(x, x, SMALL));
    give_up = false;
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        OK(gpuops_submit(program, &n, 1, &results[i], 1, NULL, &jobs[i]));
    for (size_t i = COUNT_OF(jobs); i--;)
        OK(gpuops_job_cancel(jobs[i]));
    ask_test("resume");
    EXPECT(GPUOPS_CANCELLED, gpuops_job_wait(jobs[9], -1));
    CHECK(results[9].kind == GPUOPS_NEW_HOST);
    OK(increment(x, x, SMALL));
    CHECK(counts_from(x, SMALL, 1));
}

static void byte_ranges(void) {
    int64_t length = LARGE;
    int32_t *x = counting(LARGE), *y = counting(LARGE);
    for (gpuops_place place = GPUOPS_HOST; place <= GPUOPS_DEVICE; place++) {
        gpuops_array *array;
        OK(gpuops_array_new(gpu, place, GPUOPS_I32, 1, &length, &array));
        OK(gpuops_array_write(array, 5, (char *)x + 5, 4 * LARGE - 5));
        OK(gpuops_array_read(array, 0, y, 4 * LARGE));
        CHECK(y[0] == 0 && y[1] == 0 && counts_from(y + 2, LARGE - 2, 2));
        EXPECT(GPUOPS_INVALID, gpuops_array_read(array, 1, y, 4 * LARGE));
        EXPECT(GPUOPS_INVALID, gpuops_array_write(array, UINT64_MAX, x, 2));
        gpuops_array_free(array);
    }
    gpuops_array *named;
    gpuops_view view;
    gpuops_value value = vector("numbers", x, &length);
    OK(gpuops_store(gpu, &value, 1, NULL, NULL));
    OK(gpuops_array_open(gpu, "numbers", &named));
    OK(gpuops_array_read(named, 40, y, 4 * (LARGE - 10)));
    CHECK(counts_from(y, LARGE - 10, 10));
    EXPECT(GPUOPS_INVALID, gpuops_array_write(named, 0, x, 4));
    OK(gpuops_store(gpu, &value, 1, NULL, NULL));
    EXPECT(GPUOPS_CHANGED, gpuops_array_read(named, 0, y, 4));
    OK(gpuops_array_view(named, &view));
    OK(gpuops_array_read(named, 0, y, 4));
}

static void snapshots(void) {
    int64_t length = LARGE, first_row;
    int32_t *x = counting(LARGE), *y = counting(LARGE), zero = 0;
    const char *const names[] = {"first", "second", "absent"};
    gpuops_value values[] = {vector(names[0], x, &length), vector(names[1], x, &length)};
    OK(gpuops_store(gpu, values, 2, NULL, NULL));
    gpuops_array *held[3] = {0}, *deferred = NULL;
    EXPECT(GPUOPS_NOT_FOUND, gpuops_snapshot(gpu, names, 3, held));
    CHECK(!held[0]);
    OK(gpuops_snapshot(gpu, names, 2, held));
    gpuops_job *job;
    gpuops_defer(gpu, &job);
    OK(gpuops_snapshot(gpu, names, 1, &deferred));
    OK(gpuops_job_wait(job, -1));
    gpuops_job_free(job);
    CHECK(gpuops_array_generation(held[0]) == gpuops_array_generation(deferred));

    gpuops_value row = gpuops_int(NULL, 5), used = gpuops_use("x", held[0]), result = {0};
    values[0] = gpuops_memory(names[0], &zero, GPUOPS_I32, 0, NULL);
    gpuops_store_options options = {.size = sizeof options, .mode = GPUOPS_SET, .rows = &row};
    OK(gpuops_store(gpu, values, 1, &options, &first_row));
    OK(gpuops_remove(gpu, names[1]));
    for (int i = 0; i < 2; i++) {
        memset(y, 0, 4 * LARGE);
        OK(gpuops_array_read(held[i], 0, y, 4 * LARGE));
        CHECK(counts_from(y, LARGE, 0));
    }
    EXPECT(GPUOPS_INVALID, gpuops_array_write(held[0], 0, x, 4));
    EXPECT(GPUOPS_INVALID, gpuops_eval(gpu, "x", &used, 1, &result, 1, NULL));
    OK(gpuops_remove(gpu, names[0]));
    gpuops_array_free(held[0]);
    gpuops_array_free(held[1]);
    gpuops_array_free(deferred);
}

static void mistakes(void) {
    int64_t length = 4, negative = -1, shorter = 3;
    int32_t *x = counting(4);
    const gpuops_value good = vector("x", x, &length);
    const gpuops_value bad[] = {
        vector("x", NULL, &length), vector("x", x, &negative),
        vector("x", x, NULL),       gpuops_memory("x", x, 99, 1, &length),
        gpuops_use("x", NULL),      gpuops_named("x", NULL),
        {.name = "x", .kind = 42},  vector("y", x, &shorter),
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        gpuops_value fresh = {0}, result = bad[i];
        EXPECT(GPUOPS_INVALID, gpuops_eval(gpu, "x + 1", &bad[i], 1, &fresh, 1, NULL));
        EXPECT(GPUOPS_INVALID, gpuops_eval(gpu, "x + 1", &good, 1, &result, 1, NULL));
    }
    gpuops_value results[2] = {0};
    EXPECT(GPUOPS_INVALID, gpuops_eval(gpu, "x + 1", &good, 1, results, 2, NULL));
    CHECK(strstr(gpuops_error_message(gpu), "1 result, not 2"));
    EXPECT(GPUOPS_INVALID,
           gpuops_eval(gpu, "x + 1", &good, 1, results, 1, &(gpuops_job_options){0}));

    gpuops_value same[] = {good, good};
    EXPECT(GPUOPS_INVALID, gpuops_eval(gpu, "x + 1, x + 2", &good, 1, same, 2, NULL));
    CHECK(strstr(gpuops_error_message(gpu), "overlap"));

    struct {
        gpuops_job_options known;
        uint64_t later;
    } newer = {.known.size = sizeof newer};
    OK(gpuops_eval(gpu, "x + 1", &good, 1, &results[0], 1, &newer.known));
    newer.later = 1;
    EXPECT(GPUOPS_UNSUPPORTED, gpuops_eval(gpu, "x + 1", &good, 1, &results[1], 1, &newer.known));
}

static void each_allocation_fails_in_turn(void) {
    enum {
        LENGTH = 600000
    };
    int64_t lengths[] = {SMALL, LENGTH};
    int32_t *x = counting(LENGTH);
    gpuops_value args[] = {vector("a", x, &lengths[0]), vector("b", x, &lengths[1])};
    for (long turn = 1;; turn++) {
        gpuops_close(gpu);
        allocations_until_failure = turn;
        gpuops_program *program;
        gpuops_job *job;
        gpuops_value results[2] = {0};
        bool worked =
            !gpuops_connect(NULL, &gpu) && !gpuops_prepare(gpu, "a + 1, b + 2", &program) &&
            !gpuops_submit(program, args, 2, results, 2, NULL, &job) && !gpuops_job_wait(job, -1);
        bool one_failed = !allocations_until_failure;
        allocations_until_failure = 0;
        CHECK(worked || (one_failed && strstr(gpuops_error_message(gpu), "memory")));
        for (int i = 0; worked && i < 2; i++) {
            gpuops_view view;
            OK(gpuops_array_view(results[i].as.array, &view));
            CHECK(counts_from(view.data, lengths[i], i + 1));
        }
        if (!one_failed) {
            CHECK(turn > 10);
            return;
        }
    }
}

static void a_bundle_takes_a_name_as_it_now_is(void) {
    int64_t length = SMALL, count = 0;
    gpuops_value rows = vector("rows", counting(SMALL), &length);
    gpuops_value bundle = gpuops_named("b", "bundle");
    gpuops_value result = gpuops_memory(NULL, &count, GPUOPS_I64, 0, NULL);
    gpuops_array *named;
    OK(gpuops_store(gpu, &rows, 1, NULL, NULL));
    OK(gpuops_array_open(gpu, "rows", &named));
    gpuops_value member = gpuops_use("w", named);
    gpuops_definition definition = {.size = sizeof definition, .arrays = &member, .array_count = 1};
    const gpuops_store_mode modes[] = {GPUOPS_APPEND, GPUOPS_PUT};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        gpuops_store_options options = {.size = sizeof options, .mode = modes[i]};
        OK(gpuops_store(gpu, &rows, 1, &options, NULL));
        OK(gpuops_define(gpu, "bundle", &definition, NULL));
        OK(gpuops_eval(gpu, "sum(b[\"w\"] >= 0)", &bundle, 1, &result, 1, NULL));
        CHECK(count == (modes[i] == GPUOPS_APPEND ? 2 * SMALL : SMALL));
    }

    gpuops_connection *other;
    OK(gpuops_connect(NULL, &other));
    EXPECT(GPUOPS_INVALID, gpuops_define(other, "bundle", &definition, NULL));
    CHECK(strstr(gpuops_error_message(other), "another connection"));
    gpuops_close(other);
    member.as.array = NULL;
    EXPECT(GPUOPS_INVALID, gpuops_define(gpu, "bundle", &definition, NULL));
}

const struct scenario job_scenarios[] = {
    SCENARIO(every_size),
    SCENARIO(shared_memory_comes_only_when_busy),
    SCENARIO(each_job_reads_what_the_last_wrote),
    SCENARIO(event_loop),
    SCENARIO(timeouts_leave_the_job_and_the_memory_alone),
    SCENARIO(interruption_and_cancellation),
    SCENARIO(byte_ranges),
    SCENARIO(snapshots),
    SCENARIO(mistakes),
    SCENARIO(each_allocation_fails_in_turn),
    SCENARIO(a_bundle_takes_a_name_as_it_now_is),
    {0},
};
