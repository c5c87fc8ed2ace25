/* The verbs that read and change named arrays. */
#include "client/ctl/input.h"
#include "client/ctl/output.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#include <inttypes.h>
#include <string.h>

/* A large INPUT is in a device array already, which the daemon takes over. */
static int64_t store(gpuops_store_mode mode, const gpuops_value *values, size_t count,
                     const gpuops_value *rows) {
    gpuops_store_options options = {sizeof options, mode, rows, .take = true};
    int64_t first_row = 0;
    check(gpuops_store(connection(), values, count, &options, &first_row));
    return first_row;
}

void verb_put(struct words operands) {
    gpuops_value value = input_array(operands.items[1], 0);
    value.name = input_name(operands.items[0]);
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

/* Makes an array that is one axis short of `target` into its rows: a single one, unless each row
 * is a single element. */
static void shape_as_rows(gpuops_view *view, const gpuops_view *target) {
    bool is_column = target->rank == 2 && target->shape[1] == 1 && view->rank <= 1;
    if (view->rank + 1 != target->rank && !is_column)
        return;
    int64_t *shape = allocate(target->rank, sizeof *shape);
    shape[0] = shape[target->rank - 1] = 1;
    for (uint32_t axis = 0; axis < view->rank; axis++)
        shape[axis + !is_column] = view->shape[axis];
    view->shape = shape;
    view->rank = target->rank;
}

/* Text has no dtype of its own, so it takes that of the array that it joins. */
static gpuops_value rows_for(const char *word, const char *spec) {
    gpuops_array *array = NULL;
    gpuops_view target = {0};
    gpuops_status status = gpuops_array_open(connection(), input_name(word), &array);
    if (status == GPUOPS_OK)
        status = gpuops_array_view(array, &target);
    if (status != GPUOPS_NOT_FOUND)
        check(status);
    gpuops_value value = input_array(spec, target.dtype);
    if (value.kind == GPUOPS_MEMORY)
        shape_as_rows(&value.as.memory, &target);
    value.name = input_name(word);
    return value;
}

void verb_append(struct words operands) {
    if (operands.count % 2)
        die(EXIT_USAGE, "append takes pairs of NAME and INPUT");
    size_t count = operands.count / 2;
    gpuops_value *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = rows_for(operands.items[2 * i], operands.items[2 * i + 1]);
    int64_t first_row = store(GPUOPS_APPEND, values, count, NULL);
    printf(option_text(OPTION_JSON) ? "{\"first_row\": %" PRId64 "}\n" : "%" PRId64 "\n",
           first_row);
}

void verb_set(struct words operands) {
    gpuops_value rows = input_array(operands.items[1], GPUOPS_I64);
    if (rows.kind == GPUOPS_MEMORY)
        shape_as_rows(&rows.as.memory, &(gpuops_view){.rank = 1});
    gpuops_value value = rows_for(operands.items[0], operands.items[2]);
    store(GPUOPS_SET, &value, 1, &rows);
}
