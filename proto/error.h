/* A status with its cause, filled in where a failure is found and passed up unchanged. */
#pragma once

#include <gpuops.h>

struct error {
    gpuops_status status;
    char message[508];
};

void error_format(struct error *error, gpuops_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4), cold));

/* Always false, for `return fail(...)`. A macro, so that the static analyser sees that too. */
#define fail(error, status, ...) (error_format(error, status, __VA_ARGS__), false)
#define fail_no_memory(error) fail(error, GPUOPS_NO_MEMORY, "out of host memory")

/* Like "1.5 GiB". Returned by value, for use inside a call: size_text(n).text */
struct size_text {
    char text[24];
};
struct size_text size_text(uint64_t bytes);
