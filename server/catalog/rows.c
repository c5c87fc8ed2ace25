/* Appends, and the rows of sets: their shape, and their way into the array's dtype. */
#include "proto/padding.h"
#include "server/catalog/transaction.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct target_name {
    char text[MAX_NAME_LENGTH + 16];
};

static struct target_name name_of(const struct target *target) {
    struct target_name name;
    snprintf(name.text, sizeof name.text, target->column ? "the column '%s'" : "@%s",
             target->column ? target->column : target->key.name);
    return name;
}

static bool count_rows(const char *name, const struct array_type *array,
                       const struct array_type *value, int64_t lone_count, int64_t *count,
                       struct error *error) {
    if (array->rank == 0)
        return fail(error, GPUOPS_INVALID, "%s has no rows: its shape is ()", name);
    uint32_t row_rank = array->rank - 1;
    bool is_lone = value->rank == row_rank;
    if ((!is_lone && value->rank != array->rank) ||
        memcmp(value->shape + !is_lone, array->shape + 1, row_rank * sizeof(int64_t)) != 0)
        return fail(error, GPUOPS_INVALID,
                    "a row of %s has shape %s, and %s is neither one row nor several", name,
                    shape_text(row_rank, array->shape + 1).text,
                    shape_text(value->rank, value->shape).text);
    *count = is_lone ? lone_count : value->shape[0];
    return true;
}

/* Names that change together stay in step, or one row number would not do for all. */
static bool is_in_step(const struct transaction *transaction, size_t index, int64_t count,
                       int64_t first_count, struct error *error) {
    size_t first = transaction->first_with_rows;
    const struct target *targets = transaction->targets;
    int64_t length = transaction->updates[index].next.type.shape[0];
    int64_t first_length = transaction->updates[first].next.type.shape[0];
    if (length != first_length)
        return fail(error, GPUOPS_INVALID,
                    "%s has %" PRId64 " rows and %s has %" PRId64 ": change them one at a time",
                    name_of(&targets[first]).text, first_length, name_of(&targets[index]).text,
                    length);
    return count == first_count ||
           fail(error, GPUOPS_INVALID,
                "%s is given %" PRId64 " rows and %s %" PRId64 ": give each the same number",
                name_of(&targets[first]).text, first_count, name_of(&targets[index]).text, count);
}

/* A float dtype rounds, so it fails only where a finite value can become infinite. */
static bool may_be_out_of_range(gpuops_dtype given, gpuops_dtype stored) {
    if (given == stored || given == GPUOPS_BOOL || stored == GPUOPS_F64)
        return false;
    if (stored == GPUOPS_F32 || stored == GPUOPS_BF16)
        return given == GPUOPS_F64 || given == GPUOPS_F32;
    return true;
}

bool transaction_count_rows(struct transaction *transaction, int64_t lone_count, int64_t *count) {
    struct error *error = &transaction->job->error;
    for (size_t i = transaction->first_with_rows; i < transaction->count; i++) {
        struct target *target = &transaction->targets[i];
        const struct array_type *type = &transaction->updates[i].next.type;
        int64_t rows;
        if (!count_rows(name_of(target).text, type, &target->source.type, lone_count, &rows,
                        error) ||
            (i > transaction->first_with_rows && !is_in_step(transaction, i, rows, *count, error)))
            return false;
        *count = rows;
        target->checked = may_be_out_of_range(target->source.type.dtype, type->dtype) && rows > 0 &&
                          bytes_per_row(type) > 0;
    }
    return true;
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
    formula->result_dtype = dtype;
}

/* Leaves the source's element in register 0, and the converted one, if it differs, in 1. */
static void convert(struct transaction *transaction, struct elements *elements,
                    const struct array *source, gpuops_dtype dtype) {
    elements->inputs[0].at = transaction_operand(transaction, source);
    elements->formula.input_count = 1;
    add_instruction(&elements->formula, OP_INPUT, source->type.dtype, 0, 0, 0);
    if (dtype != source->type.dtype)
        add_instruction(&elements->formula, OP_CAST, dtype, 1, 0, (int)source->type.dtype);
}

/* With the given value in register 0 and the stored one in 1, as f64. */
static void detect_overflow(struct formula *formula) {
    add_instruction(formula, OP_ISINF, GPUOPS_F64, 0, 0, 0);
    add_instruction(formula, OP_ISINF, GPUOPS_F64, 1, 1, 0);
    add_instruction(formula, OP_NOT_EQUAL, GPUOPS_BOOL, 0, 0, 1);
}

/* Likewise. A value that wrapped, or lost a fraction, differs from the one given. 2**63 does not:
 * it saturates to the largest i64, which rounds back to it. */
static void detect_difference(struct elements *elements, gpuops_dtype given, gpuops_dtype stored) {
    struct formula *formula = &elements->formula;
    add_instruction(formula, OP_NOT_EQUAL, GPUOPS_F64, 1, 0, 1);
    if (!dtype_is_float(given))
        return;
    double limit = stored == GPUOPS_I64 ? 0x1p63 : 0x1p64;
    memcpy(&elements->constants[formula->constant_count++], &limit, sizeof limit);
    add_instruction(formula, OP_CONSTANT, GPUOPS_F64, 2, 0, 0);
    add_instruction(formula, OP_GREATER_EQUAL, GPUOPS_F64, 0, 0, 2);
    add_instruction(formula, OP_BITWISE_OR, GPUOPS_BOOL, 0, 0, 1);
}

/* Sets the target's flag to whether the formula holds for any element. */
static void flag_any(struct transaction *transaction, size_t index, struct reduce_step *reduce) {
    reduce->elements.formula.result_dtype = GPUOPS_BOOL;
    reduce->reducer = REDUCE_MAX;
    reduce->output = transaction_operand(transaction, &transaction->out_of_range);
    reduce->output.offset = (int64_t)index;
}

static void check_range(struct transaction *transaction, size_t index) {
    const struct array *source = &transaction->targets[index].source;
    gpuops_dtype given = source->type.dtype, stored = transaction->updates[index].next.type.dtype;
    struct reduce_step *reduce = &transaction_step(transaction, STEP_REDUCE)->reduce;
    struct formula *formula = &reduce->elements.formula;
    add_axis(&reduce->elements, (int64_t)array_type_count(&source->type), 1);
    convert(transaction, &reduce->elements, source, stored);
    add_instruction(formula, OP_CAST, GPUOPS_F64, 0, 0, (int)given);
    add_instruction(formula, OP_CAST, GPUOPS_F64, 1, 1, (int)stored);
    if (dtype_is_float(stored))
        detect_overflow(formula);
    else
        detect_difference(&reduce->elements, given, stored);
    flag_any(transaction, index, reduce);
}

void transaction_check_text(struct transaction *transaction, size_t index) {
    struct target *target = &transaction->targets[index];
    int64_t bytes = (int64_t)array_type_bytes(&target->source.type);
    int64_t width = (int64_t)bytes_per_row(&transaction->updates[index].next.type);
    if (!target->is_text || !bytes || width == 1)
        return;
    struct reduce_step *reduce = &transaction_step(transaction, STEP_REDUCE)->reduce;
    struct elements *pairs = &reduce->elements;
    add_axis(pairs, bytes / width, width);
    add_axis(pairs, width - 1, 1);
    convert(transaction, pairs, &target->source, GPUOPS_U8);
    pairs->inputs[pairs->formula.input_count++] = pairs->inputs[0];
    pairs->inputs[1].at.offset++;
    pairs->formula.constant_count = 1;
    add_instruction(&pairs->formula, OP_INPUT, GPUOPS_U8, 1, 1, 0);
    add_instruction(&pairs->formula, OP_CONSTANT, GPUOPS_U8, 2, 0, 0);
    add_instruction(&pairs->formula, OP_EQUAL, GPUOPS_U8, 0, 0, 2);
    add_instruction(&pairs->formula, OP_NOT_EQUAL, GPUOPS_U8, 1, 1, 2);
    add_instruction(&pairs->formula, OP_BITWISE_AND, GPUOPS_BOOL, 0, 0, 1);
    flag_any(transaction, index, reduce);
    target->checked = true;
}

void transaction_write_rows(struct transaction *transaction, size_t index, int64_t count,
                            const struct version *version, uint64_t offset) {
    const struct target *target = &transaction->targets[index];
    const struct array_type *type = &transaction->updates[index].next.type;
    int64_t row_length = (int64_t)(bytes_per_row(type) / dtype_size(type->dtype));
    bool repeats = target->source.type.rank < type->rank && count > 1;
    transaction_check_text(transaction, index);
    if (count * row_length == 0 || (!repeats && target->source.type.dtype == type->dtype)) {
        transaction_copy(transaction, &target->source, version, offset,
                         (uint64_t)count * bytes_per_row(type));
        return;
    }
    struct map_step *map = &transaction_step(transaction, STEP_MAP)->map;
    add_axis(&map->elements, repeats ? count : 1, 0);
    add_axis(&map->elements, repeats ? row_length : count * row_length, 1);
    convert(transaction, &map->elements, &target->source, type->dtype);
    transaction->buffers[transaction->buffer_count] = version->buffer.address;
    map->output.at =
        (struct operand){transaction->buffer_count++, type->dtype, (int64_t)offset, false};
    for (uint32_t axis = 0; axis < map->elements.rank; axis++)
        map->output.stride[axis] = axis + 1 < map->elements.rank ? row_length : 1;
    if (target->checked && !target->is_text)
        check_range(transaction, index);
}

bool transaction_rows_fitted(struct transaction *transaction) {
    for (size_t i = 0; i < transaction->count; i++) {
        const struct target *target = &transaction->targets[i];
        gpuops_dtype stored = transaction->updates[i].next.type.dtype;
        if (!target->checked ||
            !((uint8_t *)(uintptr_t)array_address(&transaction->out_of_range))[i])
            continue;
        if (target->is_text)
            return fail(&transaction->job->error, GPUOPS_INVALID, "%s " BADLY_PADDED,
                        name_of(target).text);
        return fail(&transaction->job->error, GPUOPS_INVALID,
                    "%s holds %s, and one of the %s values given %s", name_of(target).text,
                    dtype_name(stored), dtype_name(target->source.type.dtype),
                    dtype_is_float(stored) ? "is too large for that" : "does not fit that exactly");
    }
    return true;
}

bool transaction_extend(struct transaction *transaction, size_t index, int64_t count) {
    struct error *error = &transaction->job->error;
    struct contents *now = &transaction->updates[index].entry->contents,
                    *next = &transaction->updates[index].next;
    int64_t shape[GPUOPS_MAX_RANK];
    memcpy(shape, next->type.shape, sizeof shape);
    if (__builtin_add_overflow(shape[0], count, &shape[0]))
        return fail(error, GPUOPS_LIMIT, "an array cannot have that many rows");
    if (!array_type_init(&next->type, now->type.dtype, now->type.rank, shape, error))
        return false;
    bool has_room = version_grow(&now->version, array_type_bytes(&next->type), error);
    next->version = now->version;
    next->generation = now->generation + (count > 0);
    return has_room;
}

bool transaction_append(struct transaction *transaction, int64_t count) {
    for (size_t i = transaction->first_with_rows; i < transaction->count; i++) {
        const struct contents *now = &transaction->updates[i].entry->contents;
        if (!transaction_extend(transaction, i, count))
            return false;
        transaction_write_rows(transaction, i, count, now->version, array_type_bytes(&now->type));
    }
    return true;
}
