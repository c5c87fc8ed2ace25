/* A status with its cause. */
#include "proto/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_format(struct error *error, gpuops_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, args);
    va_end(args);
}

struct size_text size_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    struct size_text result;
    snprintf(result.text, sizeof result.text, "%.4g %s", amount, units[unit]);
    return result;
}
