/* The verbs that read and change named arrays. */
#include "client/ctl/input.h"
#include "client/ctl/output.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#include <inttypes.h>

/* A large INPUT is in a device array already, which the daemon takes over. */
static int64_t store(gpuops_store_mode mode, const gpuops_value *values, size_t count,
                     const gpuops_value *rows) {
    gpuops_store_options options = {
        .size = sizeof options, .mode = mode, .rows = rows, .take = true};
    int64_t first_row = 0;
    check(gpuops_store(connection(), values, count, &options, &first_row));
    return first_row;
}

static gpuops_value value_for(const char *name, const char *spec) {
    gpuops_value value = input_array(spec, 0);
    value.name = input_name(name);
    return value;
}

void verb_put(struct words operands) {
    gpuops_value value = value_for(operands.items[0], operands.items[1]);
    store(option_text(OPTION_IF_ABSENT) ? GPUOPS_PUT_IF_ABSENT : GPUOPS_PUT, &value, 1, NULL);
}

void verb_get(struct words operands) {
    const char *name = input_name(operands.items[0]);
    gpuops_value *result = output_results(1), source = gpuops_named("x", name);
    if (result->kind == GPUOPS_NAMED) {
        check(gpuops_eval(connection(), "x", &source, 1, result, 1, NULL));
    } else {
        result->kind = GPUOPS_ARRAY;
        check(gpuops_array_open(connection(), name, &result->as.array));
    }
    output_deliver(result, 1);
}

void verb_rm(struct words operands) {
    check(gpuops_remove(connection(), input_name(operands.items[0])));
}

void verb_share(struct words operands) {
    check(gpuops_share(connection(), input_name(operands.items[0]), operands.items[1]));
}

void verb_append(struct words operands) {
    if (operands.count % 2)
        die(EXIT_USAGE, "append takes pairs of NAME and INPUT");
    size_t count = operands.count / 2;
    gpuops_value *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = value_for(operands.items[2 * i], operands.items[2 * i + 1]);
    int64_t first_row = store(GPUOPS_APPEND, values, count, NULL);
    printf(option_text(OPTION_JSON) ? "{\"first_row\": %" PRId64 "}\n" : "%" PRId64 "\n",
           first_row);
}

void verb_set(struct words operands) {
    gpuops_value rows = input_array(operands.items[1], GPUOPS_I64);
    gpuops_value value = value_for(operands.items[0], operands.items[2]);
    store(GPUOPS_SET, &value, 1, &rows);
}
