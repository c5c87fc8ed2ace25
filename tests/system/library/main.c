/* Runs one scenario, and fails if it leaves a descriptor or a shared mapping behind. */
#include "tests/system/library/scenario.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>

gpuops_connection *gpu;
long allocations_until_failure;

static int32_t *buffers[16];
static size_t buffer_count;

/* A sanitizer brings its own allocator. */
#ifndef SANITIZED
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);

static bool must_fail(void) {
    if (allocations_until_failure <= 0 || --allocations_until_failure)
        return false;
    errno = ENOMEM;
    return true;
}

GPUOPS_API void *malloc(size_t size) {
    return must_fail() ? NULL : __libc_malloc(size);
}

GPUOPS_API void *calloc(size_t nmemb, size_t size) {
    return must_fail() ? NULL : __libc_calloc(nmemb, size);
}

GPUOPS_API void *realloc(void *ptr, size_t size) {
    return must_fail() ? NULL : __libc_realloc(ptr, size);
}
#endif

void failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, condition,
            gpuops_error_message(gpu));
    _exit(1);
}

void ask_test(const char *action) {
    puts(action);
    CHECK(!fflush(stdout) && getchar() == '\n');
}

void reconnect(gpuops_connect_options options) {
    gpuops_close(gpu);
    options.size = sizeof options;
    OK(gpuops_connect(&options, &gpu));
}

size_t descriptor_count(void) {
    glob_t found;
    CHECK(!glob("/proc/self/fd/*", 0, NULL, &found));
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

size_t shared_mapping_count(void) {
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    size_t count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:gpuops") != NULL;
    fclose(maps);
    return count;
}

int32_t *counting(int64_t length) {
    int32_t *data = malloc((size_t)length * sizeof *data + 1);
    CHECK(data && buffer_count < COUNT_OF(buffers));
    for (int32_t i = 0; i < length; i++)
        data[i] = i;
    return buffers[buffer_count++] = data;
}

gpuops_value vector(const char *name, const int32_t *data, const int64_t *length) {
    return gpuops_memory(name, data, GPUOPS_I32, 1, length);
}

bool counts_from(const int32_t *data, int64_t length, int32_t first) {
    for (int32_t i = 0; i < length; i++)
        if (data[i] != first + i)
            return false;
    return true;
}

gpuops_status increment(const int32_t *x, int32_t *y, int64_t length) {
    gpuops_value argument = vector("x", x, &length), result = vector(NULL, y, &length);
    return gpuops_eval(gpu, "x + 1", &argument, 1, &result, 1, NULL);
}

void get_busy(void) {
    int32_t x[4] = {0, 1, 2, 3};
    for (int i = 0; i < 20; i++)
        OK(increment(x, x, 4));
    CHECK(counts_from(x, 4, 20));
}

static void run(const struct scenario *scenario) {
    size_t descriptors = descriptor_count();
    OK(gpuops_connect(NULL, &gpu));
    scenario->run();
    gpuops_close(gpu);
    gpu = NULL;
    CHECK(descriptor_count() == descriptors);
    CHECK(shared_mapping_count() == 0);
    while (buffer_count)
        free(buffers[--buffer_count]);
}

/* With no argument, it lists the scenarios. */
int main(int argc, char **argv) {
    const struct scenario *const tables[] = {job_scenarios, lifetime_scenarios, freeing_scenarios,
                                             deferring_scenarios, history_scenarios};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const struct scenario *scenario = tables[i]; scenario->name; scenario++) {
            if (argc < 2) {
                puts(scenario->name);
            } else if (!strcmp(argv[1], scenario->name)) {
                run(scenario);
                return 0;
            }
        }
    return argc < 2 ? 0 : 2;
}
