/* Scenarios in which a process or a daemon comes or goes. */
#include "tests/system/library/scenario.h"

#include <sys/wait.h>

static const int64_t length = SMALL;

static gpuops_array *new_counting(gpuops_place place) {
    gpuops_array *array;
    OK(gpuops_array_new(gpu, place, GPUOPS_I32, 1, &length, &array));
    OK(gpuops_array_write(array, 0, counting(SMALL), 4 * SMALL));
    return array;
}

static bool holds_counting(gpuops_array *array, int32_t first) {
    int32_t values[SMALL];
    return !gpuops_array_read(array, 0, values, sizeof values) && counts_from(values, SMALL, first);
}

static gpuops_program *prepare_increment(void) {
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + 1", &program));
    return program;
}

static gpuops_status run_in_place(gpuops_program *program, gpuops_array *array) {
    gpuops_value value = gpuops_use("x", array);
    return gpuops_run(program, &value, 1, &value, 1, NULL);
}

static void a_child_holds_nothing_and_connects_anew(void) {
    size_t unconnected = descriptor_count() - 1;
    get_busy();
    CHECK(gpuops_fd(gpu) >= 0);
    gpuops_array *device = new_counting(GPUOPS_DEVICE), *shared = new_counting(GPUOPS_SHARED);
    gpuops_array *host = new_counting(GPUOPS_HOST);
    gpuops_program *program = prepare_increment();
    gpuops_value value = gpuops_use("x", device);
    gpuops_job *job;
    OK(gpuops_submit(program, &value, 1, &value, 1, NULL, &job));

    pid_t child = fork();
    if (!child) {
        CHECK(descriptor_count() == unconnected && shared_mapping_count() == 0);
        EXPECT(GPUOPS_GONE, gpuops_job_wait(job, -1));
        EXPECT(GPUOPS_GONE, run_in_place(program, device));
        EXPECT(GPUOPS_GONE, run_in_place(program, shared));
        OK(run_in_place(program, host));
        CHECK(holds_counting(host, 1));
        get_busy();
        gpuops_close(gpu);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(gpuops_job_wait(job, -1));
    OK(run_in_place(program, shared));
    CHECK(holds_counting(device, 1) && holds_counting(shared, 1) && holds_counting(host, 0));
}

static void the_next_call_after_a_restart_connects_anew(void) {
    const char *const ways[] = {"crash", "restart", "crash", "hand-over"};
    gpuops_array *shared = new_counting(GPUOPS_SHARED);
    gpuops_program *program = prepare_increment();
    for (int i = 0; i < (int)COUNT_OF(ways); i++) {
        if (i >= 2)
            get_busy();
        gpuops_array *device = new_counting(GPUOPS_DEVICE);
        ask_test(ways[i]);
        OK(run_in_place(program, shared));
        CHECK(holds_counting(shared, i + 1));
        EXPECT(GPUOPS_GONE, run_in_place(program, device));
        gpuops_array_free(device);
    }
}

static void a_job_in_flight_at_a_crash_is_not_run_again(void) {
    gpuops_array *shared = new_counting(GPUOPS_SHARED);
    gpuops_program *program = prepare_increment();
    gpuops_value value = gpuops_use("x", shared);
    for (int by_lane = 0; by_lane < 2; by_lane++) {
        if (by_lane)
            get_busy();
        OK(run_in_place(program, shared));
        gpuops_job *job;
        ask_test("pause");
        OK(gpuops_submit(program, &value, 1, &value, 1, NULL, &job));
        ask_test("crash");
        EXPECT(GPUOPS_OUTCOME_UNKNOWN, gpuops_job_wait(job, -1));
        gpuops_job_free(job);
        CHECK(holds_counting(shared, by_lane + 1));
    }
}

static void jobs_in_flight_at_an_orderly_stop_run_once(void) {
    enum {
        JOBS = 40
    };
    gpuops_array *shared = new_counting(GPUOPS_SHARED);
    gpuops_program *program = prepare_increment();
    gpuops_value value = gpuops_use("x", shared);
    for (int round = 0; round < 2; round++) {
        gpuops_job *jobs[JOBS];
        get_busy();
        ask_test("pause");
        for (int i = 0; i < JOBS; i++)
            OK(gpuops_submit(program, &value, 1, &value, 1, NULL, &jobs[i]));
        ask_test(round ? "hand-over" : "restart");
        for (int i = 0; i < JOBS; i++)
            OK(gpuops_job_wait(jobs[i], -1));
        CHECK(holds_counting(shared, (round + 1) * JOBS));
    }
}

static void without_a_daemon_nothing_runs(void) {
    int32_t *x = counting(SMALL);
    get_busy();
    ask_test("stop");
    EXPECT(GPUOPS_NO_DAEMON, increment(x, x, SMALL));
    CHECK(strstr(gpuops_error_message(gpu), gpuops_socket_path(gpu)));
    gpuops_close(gpu);
    EXPECT(GPUOPS_NO_DAEMON, gpuops_connect(NULL, &gpu));
    ask_test("crash");
    OK(increment(x, x, SMALL));
    CHECK(counts_from(x, SMALL, 1));
}

static void disconnecting_keeps_host_memory(void) {
    size_t connected = descriptor_count();
    gpuops_array *device = new_counting(GPUOPS_DEVICE), *host = new_counting(GPUOPS_HOST);
    gpuops_program *program = prepare_increment();
    get_busy();
    gpuops_disconnect(gpu);
    CHECK(descriptor_count() == connected - 1 && shared_mapping_count() == 0);
    EXPECT(GPUOPS_GONE, run_in_place(program, device));
    OK(run_in_place(program, host));
    CHECK(holds_counting(host, 1));
}

const struct scenario lifetime_scenarios[] = {
    SCENARIO(a_child_holds_nothing_and_connects_anew),
    SCENARIO(the_next_call_after_a_restart_connects_anew),
    SCENARIO(a_job_in_flight_at_a_crash_is_not_run_again),
    SCENARIO(jobs_in_flight_at_an_orderly_stop_run_once),
    SCENARIO(without_a_daemon_nothing_runs),
    SCENARIO(disconnecting_keeps_host_memory),
    {0},
};
