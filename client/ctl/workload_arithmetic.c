/* The workloads of simple arithmetic on an f32 array, in the caller's memory or on the device. */
#include "client/ctl/progress.h"
#include "client/ctl/session.h"
#include "client/ctl/workload.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <string.h>

enum {
    PATTERN_PERIOD = 8191,
    CHECKED_WINDOWS = 64,
    WINDOW_ELEMENTS = 1024,
};

static int64_t length;
static bool varies_number, varies_length;
static uint64_t seed;
static gpuops_job_options options;
static gpuops_program *program;
static gpuops_value args[2], result;
static float *input, *output, *expected;

static void configure(struct words operands, uint64_t default_bytes) {
    if (operands.count)
        die(EXIT_USAGE, "only bench scale, search and eval take an operand such as \"%s\"",
            operands.items[0]);
    length =
        option_count(OPTION_SIZE, sizeof(float), MAX_ARRAY_BYTES, default_bytes) / sizeof(float);
    options = job_options();
}

static void configure_add(struct words operands) {
    configure(operands, 4 << 10);
}

static void prepare_memory(unsigned client) {
    input = allocate(length, sizeof(float));
    output = allocate(length, sizeof(float));
    expected = allocate(length, sizeof(float));
    for (int64_t i = 0; i < length; i++) {
        input[i] = (float)(i % PATTERN_PERIOD + (int64_t)client * PATTERN_PERIOD);
        expected[i] = input[i] + 1;
    }
    args[0] = gpuops_memory("x", input, GPUOPS_F32, 1, &length);
    result = gpuops_memory(NULL, output, GPUOPS_F32, 1, &length);
}

/* One element differs each time, so that a stale result cannot pass. */
static void change_input(uint64_t number) {
    uint64_t index = number % (uint64_t)length;
    input[index] = -(float)(number % (1 << 23)) - 2;
    expected[index] = input[index] + 1;
}

static void check_output(gpuops_status status) {
    check(status);
    if (memcmp((char *)output, (char *)expected, length * sizeof(float)) != 0)
        die(EXIT_FAILURE, "x + 1 gave a wrong result");
}

static void prepare_add(unsigned client) {
    prepare_memory(client);
    check(gpuops_prepare(connection(), "x + 1", &program));
}

static void request_add(uint64_t number) {
    change_input(number);
    check_output(gpuops_run(program, args, 1, &result, 1, &options));
}

static void request_connect(uint64_t number) {
    change_input(number);
    check_output(gpuops_eval(connection(), "x + 1", args, 1, &result, 1, &options));
    disconnect();
}

static void configure_scale(struct words operands) {
    for (size_t i = 0; i < operands.count; i++) {
        bool is_number = !strcmp(operands.items[i], "number");
        if (!is_number && strcmp(operands.items[i], "length") != 0)
            die(EXIT_USAGE, "bench scale varies number or length, not \"%s\"", operands.items[i]);
        *(is_number ? &varies_number : &varies_length) = true;
    }
    configure_add((struct words){0});
}

static void prepare_scale(unsigned client) {
    prepare_memory(client);
    seed = client;
    check(gpuops_prepare(connection(), "x * s + 1", &program));
}

static void request_scale(uint64_t number) {
    uint64_t random = hash_word(hash_word(seed, number), number);
    int64_t count = varies_length ? 1 + (int64_t)(random % (uint64_t)length) : length;
    float scale = varies_number ? (float)(random >> 40) : 3;
    input[number % (uint64_t)count] = -(float)(number % (1 << 23)) - 2;
    args[0] = gpuops_memory("x", input, GPUOPS_F32, 1, &count);
    args[1] = gpuops_float("s", scale);
    result = gpuops_memory(NULL, output, GPUOPS_F32, 1, &count);
    check(gpuops_run(program, args, 2, &result, 1, &options));
    int wrong = 0;
    for (int64_t i = 0; i < count; i++)
        wrong |= output[i] != input[i] * scale + 1;
    if (wrong)
        die(EXIT_FAILURE, "x * s + 1 gave a wrong result");
}

static void configure_elementwise(struct words operands) {
    configure(operands, 64 << 20);
}

static gpuops_value device_array(const char *name) {
    gpuops_array *array = NULL;
    check(gpuops_array_new(connection(), GPUOPS_DEVICE, GPUOPS_F32, 1, &length, &array));
    return gpuops_use(name, array);
}

static void prepare_elementwise(unsigned client) {
    (void)client;
    args[0] = device_array("x");
    result = device_array(NULL);
    int64_t periods = PIECE_BYTES / sizeof(float) / PATTERN_PERIOD;
    int64_t at_once = MIN(length, periods * PATTERN_PERIOD);
    input = allocate(at_once, sizeof(float));
    for (int64_t i = 0; i < at_once; i++)
        input[i] = (float)(i % PATTERN_PERIOD);
    for (int64_t done = 0; done < length; done += at_once)
        check(gpuops_array_write(args[0].as.array, done * sizeof(float), input,
                                 MIN(at_once, length - done) * sizeof(float)));
    check(gpuops_prepare(connection(), "x + t", &program));
}

static void request_elementwise(uint64_t number) {
    args[1] = gpuops_float("t", (double)(number % PATTERN_PERIOD) + 0.5);
    check(gpuops_run(program, args, 2, &result, 1, &options));
}

/* Windows from the start of the last result to its end. */
static void finish_elementwise(void) {
    float window[WINDOW_ELEMENTS];
    int64_t count = MIN(length, WINDOW_ELEMENTS);
    for (int64_t step = 0; step < CHECKED_WINDOWS; step++) {
        int64_t first = (length - count) * step / (CHECKED_WINDOWS - 1);
        check(gpuops_array_read(result.as.array, first * sizeof(float), window,
                                count * sizeof(float)));
        for (int64_t i = 0; i < count; i++)
            if (window[i] != (double)((first + i) % PATTERN_PERIOD) + args[1].as.real)
                die(EXIT_FAILURE, "x + t gave a wrong result at element %" PRId64, first + i);
    }
}

const struct workload add_workload = {"add", configure_add, prepare_add, request_add, NULL};
const struct workload scale_workload = {"scale", configure_scale, prepare_scale, request_scale,
                                        NULL};
const struct workload connect_workload = {"connect", configure_add, prepare_memory, request_connect,
                                          NULL};
const struct workload elementwise_workload = {"elementwise", configure_elementwise,
                                              prepare_elementwise, request_elementwise,
                                              finish_elementwise};
