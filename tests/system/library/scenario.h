/* Scenarios that use libgpuops as a program would. test_library.py runs each beside a daemon. */
#pragma once

#include "proto/util.h"

#include <gpuops.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))
#define EXPECT(status, call) CHECK((call) == (status))
#define OK(call) EXPECT(GPUOPS_OK, call)

enum {
    SMALL = 1024,
    LARGE = (9 << 20) / 4 + 3, /* more than two rounds of the staging ring, and not whole chunks */
};

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(function) \
    { #function, function }
extern const struct scenario job_scenarios[], lifetime_scenarios[], freeing_scenarios[],
    deferring_scenarios[], history_scenarios[];

/* Connected before each scenario, and closed after it. */
extern gpuops_connection *gpu;
/* When above 0, it counts allocations down, and the one that reaches 0 fails. */
extern long allocations_until_failure;

_Noreturn void failed(const char *file, int line, const char *condition);
/* Has the test do something to the daemon: pause, resume, crash, restart, stop or hand-over. */
void ask_test(const char *action);
void reconnect(gpuops_connect_options options);
size_t descriptor_count(void);
size_t shared_mapping_count(void);

/* 0, 1, 2, ... Freed with the scenario. */
int32_t *counting(int64_t length);
gpuops_value vector(const char *name, const int32_t *data, const int64_t *length);
bool counts_from(const int32_t *data, int64_t length, int32_t first);
gpuops_status increment(const int32_t *x, int32_t *y, int64_t length);
/* Enough small jobs for a lane and a staging ring. */
void get_busy(void);
