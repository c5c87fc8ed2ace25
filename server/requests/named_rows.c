/* The rows of an append or a set: their shape, and their way into the array's dtype. */
#include "server/requests/named_change.h"

#include <inttypes.h>
#include <string.h>

bool bind_value(struct request *request, const Gpuops__Value *value, struct array *array) {
    struct array_type type = {0};
    uint8_t truth = value->truth != 0;
    const void *bits = &value->natural;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_INTEGER:
        type.dtype = GPUOPS_I64;
        break;
    case GPUOPS__VALUE__PLACE_NATURAL:
        type.dtype = GPUOPS_U64;
        break;
    case GPUOPS__VALUE__PLACE_REAL:
        type.dtype = GPUOPS_F64;
        break;
    case GPUOPS__VALUE__PLACE_TRUTH:
        type.dtype = GPUOPS_BOOL;
        bits = &truth;
        break;
    default:
        return request_array(request, value, array);
    }
    if (!request_staged_array(request, &type, array))
        return false;
    memcpy((void *)(uintptr_t)array_address(array), bits, dtype_size(type.dtype));
    return true;
}

static bool count_rows(const char *name, const struct array_type *array,
                       const struct array_type *value, int64_t lone_count, int64_t *count,
                       struct error *error) {
    if (array->rank == 0)
        return fail(error, GPUOPS_INVALID, "@%s has no rows: its shape is ()", name);
    uint32_t row_rank = array->rank - 1;
    bool is_lone = value->rank == row_rank;
    if ((!is_lone && value->rank != array->rank) ||
        memcmp(value->shape + !is_lone, array->shape + 1, row_rank * sizeof(int64_t)) != 0)
        return fail(error, GPUOPS_INVALID,
                    "a row of @%s has shape %s, and %s is neither one row nor several", name,
                    shape_text(row_rank, array->shape + 1).text,
                    shape_text(value->rank, value->shape).text);
    *count = is_lone ? lone_count : value->shape[0];
    return true;
}

/* Names that change together stay in step, or one row number would not do for all. */
static bool is_in_step(const struct change *change, size_t index, int64_t count,
                       int64_t first_count, struct error *error) {
    const char *name = change->targets[index].key.name, *first_name = change->targets[0].key.name;
    int64_t length = change->updates[index].next.type.shape[0];
    int64_t first_length = change->updates[0].next.type.shape[0];
    if (length != first_length)
        return fail(error, GPUOPS_INVALID,
                    "@%s has %" PRId64 " rows and @%s has %" PRId64 ": change them one at a time",
                    first_name, first_length, name, length);
    return count == first_count ||
           fail(error, GPUOPS_INVALID,
                "@%s is given %" PRId64 " rows and @%s %" PRId64 ": give each the same number",
                first_name, first_count, name, count);
}

bool bind_rows(struct change *change, int64_t lone_count, int64_t *count) {
    struct request *request = change->request;
    struct error *error = &request->job.error;
    bool any_checked = false;
    for (size_t i = 0; i < change->count; i++) {
        struct target *target = &change->targets[i];
        const struct array_type *type = &change->updates[i].next.type;
        int64_t rows;
        if (!bind_value(request, request->message->store->values[i], &target->source) ||
            !count_rows(target->key.name, type, &target->source.type, lone_count, &rows, error) ||
            (i > 0 && !is_in_step(change, i, rows, *count, error)))
            return false;
        *count = rows;
        target->checked = target->source.type.dtype != type->dtype &&
                          !dtype_is_float(type->dtype) && rows > 0 && bytes_per_row(type) > 0;
        any_checked |= target->checked;
    }
    struct array_type flags = {GPUOPS_BOOL, 1, {(int64_t)change->count}};
    return !any_checked || request_staged_array(request, &flags, &change->misfits);
}

static void add_axis(struct elements *elements, int64_t length, int64_t stride) {
    if (length == 1)
        return;
    elements->shape[elements->rank] = length;
    elements->inputs[0].stride[elements->rank++] = stride;
}

static void add_instruction(struct formula *formula, int opcode, gpuops_dtype dtype, int target,
                            int a, int b) {
    formula->code[formula->length++] = (struct instruction){opcode, dtype, target, a, b, 0};
    formula->result_dtype = opcode == OP_NOT_EQUAL ? GPUOPS_BOOL : dtype;
}

/* Leaves the source's element in register 0, and the converted one, if it differs, in 1. */
static void convert(struct change *change, struct elements *elements, const struct array *source,
                    gpuops_dtype dtype) {
    elements->inputs[0].at = change_operand(change, source);
    elements->formula.input_count = 1;
    add_instruction(&elements->formula, OP_INPUT, source->type.dtype, 0, 0, 0);
    if (dtype != source->type.dtype)
        add_instruction(&elements->formula, OP_CAST, dtype, 1, 0, (int)source->type.dtype);
}

/* Compared as f64, a value that wrapped, or lost a fraction, differs from the one given. */
static void look_for_misfits(struct change *change, size_t index) {
    const struct array *source = &change->targets[index].source;
    gpuops_dtype dtype = change->updates[index].next.type.dtype;
    struct reduce_step *reduce = &change_step(change, STEP_REDUCE)->reduce;
    struct formula *formula = &reduce->elements.formula;
    add_axis(&reduce->elements, (int64_t)array_type_count(&source->type), 1);
    convert(change, &reduce->elements, source, dtype);
    add_instruction(formula, OP_CAST, GPUOPS_F64, 2, 0, (int)source->type.dtype);
    add_instruction(formula, OP_CAST, GPUOPS_F64, 3, 1, (int)dtype);
    add_instruction(formula, OP_NOT_EQUAL, GPUOPS_F64, 0, 2, 3);
    reduce->reducer = REDUCE_MAX;
    reduce->output = change_operand(change, &change->misfits);
    reduce->output.offset = (int64_t)index;
}

void write_rows(struct change *change, size_t index, int64_t count, const struct version *version,
                uint64_t offset) {
    const struct target *target = &change->targets[index];
    const struct array_type *type = &change->updates[index].next.type;
    int64_t row_length = (int64_t)(bytes_per_row(type) / dtype_size(type->dtype));
    bool repeats = target->source.type.rank < type->rank && count > 1;
    if (count * row_length == 0 || (!repeats && target->source.type.dtype == type->dtype)) {
        change_copy(change, &target->source, version, offset,
                    (uint64_t)count * bytes_per_row(type));
        return;
    }
    struct map_step *map = &change_step(change, STEP_MAP)->map;
    add_axis(&map->elements, repeats ? count : 1, 0);
    add_axis(&map->elements, repeats ? row_length : count * row_length, 1);
    convert(change, &map->elements, &target->source, type->dtype);
    change->buffers[change->buffer_count] = version->buffer.address;
    map->output.at = (struct operand){change->buffer_count++, type->dtype, (int64_t)offset, false};
    for (uint32_t axis = 0; axis < map->elements.rank; axis++)
        map->output.stride[axis] = axis + 1 < map->elements.rank ? row_length : 1;
    if (target->checked)
        look_for_misfits(change, index);
}

bool rows_fitted(struct change *change) {
    for (size_t i = 0; i < change->count; i++) {
        const struct target *target = &change->targets[i];
        if (target->checked && ((const uint8_t *)(uintptr_t)array_address(&change->misfits))[i])
            return fail(&change->request->job.error, GPUOPS_INVALID,
                        "@%s holds %s, and one of the %s values given does not fit that exactly",
                        target->key.name, dtype_name(change->updates[i].next.type.dtype),
                        dtype_name(target->source.type.dtype));
    }
    return true;
}
