/* Scenarios in which a process or a daemon comes or goes. */
#include "tests/system/library/scenario.h"

#include <fcntl.h>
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

static void a_child_keeps_shared_arrays_and_connects_anew(void) {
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
        CHECK(descriptor_count() == unconnected + 1 && shared_mapping_count() == 1);
        EXPECT(GPUOPS_GONE, gpuops_job_wait(job, -1));
        EXPECT(GPUOPS_GONE, run_in_place(program, device));
        CHECK(holds_counting(shared, 0));
        OK(run_in_place(program, shared));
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
    CHECK(holds_counting(device, 1) && holds_counting(shared, 2) && holds_counting(host, 0));
}

static void the_next_call_after_a_restart_connects_anew(void) {
    const char *const ways[] = {"crash", "restart", "crash", "restart"};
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
    gpuops_program *slow;
    OK(gpuops_prepare(gpu, "sum(sin(arange(n)[:, None] + arange(n)), axis=1)", &slow));
    for (int by_lane = 0; by_lane < 2; by_lane++) {
        gpuops_value n = gpuops_int("n", 1 << 20), result = {0};
        gpuops_job *job;
        get_busy();
        if (!by_lane)
            gpuops_disconnect(gpu);
        OK(gpuops_submit(slow, &n, 1, &result, 1, NULL, &job));
        EXPECT(GPUOPS_TIMEOUT, gpuops_job_wait(job, 300));
        ask_test("crash");
        EXPECT(GPUOPS_OUTCOME_UNKNOWN, gpuops_job_wait(job, -1));
        gpuops_job_free(job);
    }
}

/* A paused daemon stands for one that is dying, but whose socket is still open. */
static void a_job_that_a_crashed_daemon_never_saw_runs_once(void) {
    gpuops_array *shared = new_counting(GPUOPS_SHARED);
    gpuops_program *program = prepare_increment();
    gpuops_value value = gpuops_use("x", shared);
    int32_t runs = 0;
    for (int by_lane = 0; by_lane < 2; by_lane++) {
        gpuops_job *jobs[30];
        int count = by_lane ? (int)COUNT_OF(jobs) : 1;
        if (by_lane)
            get_busy();
        ask_test("pause");
        for (int i = 0; i < count; i++)
            OK(gpuops_submit(program, &value, 1, &value, 1, NULL, &jobs[i]));
        ask_test("crash");
        for (int i = 0; i < count; i++)
            OK(gpuops_job_wait(jobs[i], -1));
        CHECK(holds_counting(shared, runs += count));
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

static void closed_standard_streams_stay_closed(void) {
    int saved[3];
    for (int i = 0; i < 3; i++)
        CHECK((saved[i] = fcntl(i, F_DUPFD_CLOEXEC, 3)) >= 0 && !close(i));
    reconnect((gpuops_connect_options){0});
    gpuops_array *shared = new_counting(GPUOPS_SHARED);
    get_busy();
    bool closed = gpuops_fd(gpu) > 2;
    for (int i = 0; i < 3; i++)
        closed &= write(i, "a line for nobody\n", 18) < 0 && fcntl(i, F_GETFD) < 0;
    for (int i = 0; i < 3; i++)
        CHECK(dup2(saved[i], i) == i && !close(saved[i]));
    CHECK(closed);
    OK(run_in_place(prepare_increment(), shared));
    CHECK(holds_counting(shared, 1));
}

static void an_array_stays_with_its_connection(void) {
    gpuops_value own = vector("x", counting(SMALL), &length);
    gpuops_array *arrays[4] = {NULL, new_counting(GPUOPS_HOST), new_counting(GPUOPS_SHARED),
                               new_counting(GPUOPS_DEVICE)};
    OK(gpuops_store(gpu, &own, 1, NULL, NULL));
    OK(gpuops_array_open(gpu, "x", &arrays[0]));
    gpuops_connection *other;
    OK(gpuops_connect(NULL, &other));
    for (size_t i = 0; i < COUNT_OF(arrays); i++) {
        gpuops_value foreign = gpuops_use("x", arrays[i]), results[2] = {0};
        EXPECT(GPUOPS_INVALID, gpuops_eval(other, "x + 1", &foreign, 1, results, 1, NULL));
        EXPECT(GPUOPS_INVALID, gpuops_eval(other, "x + 1", &own, 1, &foreign, 1, NULL));
        EXPECT(GPUOPS_INVALID, gpuops_store(other, &foreign, 1, NULL, NULL));
        EXPECT(GPUOPS_INVALID, gpuops_search(other, &foreign, &own, 1, results, NULL));
        CHECK(strstr(gpuops_error_message(other), "another connection"));
    }
    gpuops_close(other);
}

const struct scenario lifetime_scenarios[] = {
    SCENARIO(a_child_keeps_shared_arrays_and_connects_anew),
    SCENARIO(the_next_call_after_a_restart_connects_anew),
    SCENARIO(a_job_in_flight_at_a_crash_is_not_run_again),
    SCENARIO(a_job_that_a_crashed_daemon_never_saw_runs_once),
    SCENARIO(jobs_in_flight_at_an_orderly_stop_run_once),
    SCENARIO(without_a_daemon_nothing_runs),
    SCENARIO(disconnecting_keeps_host_memory),
    SCENARIO(closed_standard_streams_stay_closed),
    SCENARIO(an_array_stays_with_its_connection),
    {0},
};
