/* Scenarios in which a job is freed, or its connection closed, before it has run. */
#include "tests/system/library/scenario.h"

#include <stdio.h>

/* Submits `name = x + 1` and frees the job. */
static void put_and_forget(gpuops_program *increment, const char *name, const int32_t *x,
                           int64_t length) {
    gpuops_value argument = vector("x", x, &length), result = gpuops_named(NULL, name);
    gpuops_job *job;
    OK(gpuops_submit(increment, &argument, 1, &result, 1, NULL, &job));
    gpuops_job_free(job);
}

static bool name_counts_from(const char *name, int32_t *buffer, int64_t length, int32_t first) {
    gpuops_array *named;
    OK(gpuops_array_open(gpu, name, &named));
    OK(gpuops_array_read(named, 0, buffer, (size_t)length * sizeof *buffer));
    OK(gpuops_remove(gpu, name));
    gpuops_array_free(named);
    return counts_from(buffer, length, first);
}

static void fill(int32_t *x, int64_t length, int32_t first) {
    for (int32_t i = 0; i < length; i++)
        x[i] = first + i;
}

static void a_freed_job_runs_whatever_the_daemon_does(void) {
    const char *const before[] = {"pause", "pause", "stop"};
    const char *const after[] = {"hand-over", "crash", "crash"};
    int32_t *x = counting(LARGE);
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + 1", &program));
    for (size_t way = 0; way < COUNT_OF(after); way++) {
        /* Only with the daemon away does a large job's submission not wait for its upload. */
        int64_t length = way == 2 ? LARGE : SMALL;
        char names[6][16];
        get_busy();
        ask_test(before[way]);
        for (int i = 0; i < 6; i++) {
            snprintf(names[i], sizeof names[i], "n%d", i);
            fill(x, length, i);
            put_and_forget(program, names[i], x, length);
        }
        fill(x, length, -1);
        ask_test(after[way]);
        for (int i = 0; i < 6; i++)
            CHECK(name_counts_from(names[i], x, length, i + 1));
    }
}

static void closing_waits_for_jobs_that_others_can_see(void) {
    int32_t *x = counting(SMALL);
    gpuops_program *program, *slow;
    gpuops_value n = gpuops_int("n", 1 << 20), ignored = {0}, endless = gpuops_int("n", 1 << 18);
    gpuops_job *job;
    for (int away = 0; away < 2; away++) {
        OK(gpuops_prepare(gpu, "x + 1", &program));
        OK(gpuops_prepare(gpu, "sum(sort(sin(arange(n))))", &slow));
        if (away)
            ask_test("stop");
        OK(gpuops_submit(slow, &n, 1, &ignored, 1, NULL, &job));
        put_and_forget(program, "late", x, SMALL);
        if (away)
            ask_test("crash");
        reconnect((gpuops_connect_options){0});
        CHECK(name_counts_from("late", counting(SMALL), SMALL, 1));
    }
    /* It takes long, and nobody could see its result. */
    OK(gpuops_prepare(gpu, "sum(sin(arange(n)[:, None] + arange(n)))", &slow));
    OK(gpuops_submit(slow, &endless, 1, &ignored, 1, NULL, &job));
}

static void a_freed_job_writes_arrays_but_not_the_callers_memory(void) {
    int32_t *x = counting(LARGE), *y = counting(LARGE), *seen = counting(LARGE);
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + 1, x + 2, x + 3", &program));
    for (int round = 0; round < 6; round++) {
        int64_t length = round < 3 ? SMALL : LARGE;
        gpuops_array *array;
        OK(gpuops_array_new(gpu, GPUOPS_HOST + round % 3, GPUOPS_I32, 1, &length, &array));
        gpuops_value argument = vector("x", x, &length);
        gpuops_value results[] = {vector(NULL, y, &length), gpuops_use(NULL, array), {0}};
        gpuops_job *job;
        OK(gpuops_submit(program, &argument, 1, results, 3, NULL, &job));
        gpuops_job_free(job);
        fill(y, length, 0);
        OK(gpuops_array_read(array, 0, seen, (size_t)length * sizeof *seen));
        get_busy();
        CHECK(counts_from(seen, length, 2) && counts_from(y, length, 0));
        CHECK(results[2].kind == GPUOPS_NEW_HOST);
    }
}

/* The second job reads memory that the first has yet to write when one of them is freed. */
static void a_freed_job_never_leaves_another_stale_memory(void) {
    int64_t length = SMALL;
    gpuops_program *program;
    OK(gpuops_prepare(gpu, "x + 1", &program));
    for (int freed_first = 0; freed_first < 2; freed_first++) {
        gpuops_value x = vector("x", counting(SMALL), &length), name = gpuops_named(NULL, "sum");
        gpuops_job *jobs[2];
        ask_test("stop");
        OK(gpuops_submit(program, &x, 1, &x, 1, NULL, &jobs[0]));
        OK(gpuops_submit(program, &x, 1, &name, 1, NULL, &jobs[1]));
        ask_test("crash");
        gpuops_job_free(jobs[freed_first]);
        gpuops_job_free(jobs[!freed_first]);
        CHECK(name_counts_from("sum", counting(SMALL), SMALL, 2));
    }
}

const struct scenario freeing_scenarios[] = {
    SCENARIO(a_freed_job_runs_whatever_the_daemon_does),
    SCENARIO(closing_waits_for_jobs_that_others_can_see),
    SCENARIO(a_freed_job_writes_arrays_but_not_the_callers_memory),
    SCENARIO(a_freed_job_never_leaves_another_stale_memory),
    {0},
};
