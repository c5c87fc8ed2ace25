/* The workload of the user's own expression, whose floats differ a little in every request. */
#include "client/ctl/number.h"
#include "client/ctl/session.h"
#include "client/ctl/variables.h"
#include "client/ctl/workload.h"

/* One float of an argument as it was given, and where it is while it has another value. */
struct original {
    struct number value;
    char *element;
};

static const char *expression;
static struct words variables;
static gpuops_job_options options;
static gpuops_program *program;
static struct bound bound;
static gpuops_value *results;
static struct original *originals;
static size_t result_count;
static uint64_t seed;

static void configure(struct words operands) {
    if (!operands.count)
        die(EXIT_USAGE, "bench eval needs an expression");
    expression = operands.items[0];
    variables = (struct words){operands.items + 1, operands.count - 1};
    options = job_options();
}

static void prepare(unsigned client) {
    seed = client;
    bound = variables_bind(expression, variables);
    check(gpuops_prepare(connection(), bound.expression, &program));
    result_count = gpuops_program_result_count(program);
    results = allocate(result_count, sizeof *results);
    originals = allocate(bound.count + 1, sizeof *originals);
    for (size_t i = 0; i < bound.count; i++)
        if (bound.values[i].kind == GPUOPS_FLOAT)
            originals[i].value.real = bound.values[i].as.real;
}

/* Puts back the element that was changed last, so that the data does not drift. */
static void change_element(const gpuops_view *view, struct original *original, uint64_t number,
                           double factor) {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < view->rank; axis++)
        count *= (uint64_t)view->shape[axis];
    if (!count || !dtype_is_float(view->dtype))
        return;
    if (original->element)
        number_store(original->value, view->dtype, original->element);
    original->element = (char *)view->data + number % count * dtype_size(view->dtype);
    struct number changed = original->value = number_load(view->dtype, original->element);
    changed.real *= factor;
    number_store(changed, view->dtype, original->element);
}

/* Integers stay as they are, since they may be indices, axes or lengths. */
static void request(uint64_t number) {
    double factor = 1 - (double)(hash_word(hash_word(seed, number), number) >> 40) * 0x1p-30;
    for (size_t i = 0; i < bound.count; i++) {
        if (bound.values[i].kind == GPUOPS_FLOAT)
            bound.values[i].as.real = originals[i].value.real * factor;
        else if (bound.values[i].kind == GPUOPS_MEMORY)
            change_element(&bound.values[i].as.memory, &originals[i], number, factor);
    }
    for (size_t i = 0; i < result_count; i++)
        results[i] = (gpuops_value){.kind = GPUOPS_NEW_HOST};
    check(gpuops_run(program, bound.values, bound.count, results, result_count, &options));
    for (size_t i = 0; i < result_count; i++)
        gpuops_array_free(results[i].as.array);
}

const struct workload eval_workload = {"eval", configure, prepare, request, NULL};
