/* Converts values to what a function wants of them. */
#include "server/plan/language/functions/families.h"

#include <stdio.h>

#define INTEGER_BOUND ((int64_t)1 << 62)

struct description describe(struct value value) {
    static const char *const kinds[] = {
        [VALUE_NONE] = "None",
        [VALUE_ELLIPSIS] = "'...'",
        [VALUE_TRUTH] = "a bool",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_TEXT] = "a string",
        [VALUE_DTYPE] = "a dtype",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_LIST] = "a list",
        [VALUE_SLICE] = "a slice",
        [VALUE_COLLECTION] = "a collection (its columns are read as c[\"name\"])",
        [VALUE_BUNDLE] = "a bundle (its arrays are read as w[\"key\"])"};
    struct description result;
    if (value.kind == VALUE_ARRAY)
        snprintf(result.text, sizeof result.text, "an array of %s with shape %s",
                 dtype_name(value.array->type.dtype), SHAPE_OF(value.array));
    else if (value_is_sequence(value))
        snprintf(result.text, sizeof result.text, "%s of %zu", kinds[value.kind],
                 value.sequence->count);
    else
        snprintf(result.text, sizeof result.text, "%s", kinds[value.kind]);
    return result;
}

struct value sequence_new(struct graph *graph, enum value_kind kind, size_t count) {
    struct sequence *sequence =
        workspace_alloc(&graph->space, sizeof *sequence + count * sizeof *sequence->items);
    sequence->count = count;
    return (struct value){.kind = kind, .sequence = sequence};
}

struct value tuple_value(struct graph *graph, const struct value *items, size_t count) {
    struct value tuple = sequence_new(graph, VALUE_TUPLE, count);
    memcpy(tuple.sequence->items, items, count * sizeof *items);
    return tuple;
}

struct value pair_value(struct graph *graph, const struct lazy *a, const struct lazy *b) {
    return tuple_value(graph, (struct value[]){array_value(a), array_value(b)}, 2);
}

int64_t length_of(struct graph *graph, struct value value) {
    if (value_is_sequence(value))
        return (int64_t)value.sequence->count;
    if (value.kind != VALUE_ARRAY || !value.array->type.rank)
        refuse(graph, "%s has no length", describe(value).text);
    return value.array->type.shape[0];
}

/* Of a value that nested_to_array has taken, so of bounded depth. */
static bool holds_only_plain_integers(struct graph *graph, struct value value) {
    if (!value_is_sequence(value))
        return value.kind == VALUE_INTEGER || value.kind == VALUE_TRUTH;
    charge_work(graph, value.sequence->count);
    for (size_t i = 0; i < value.sequence->count; i++)
        if (!holds_only_plain_integers(graph, value.sequence->items[i]))
            return false;
    return value.sequence->count;
}

/* Each item goes straight to `dtype`, if that is not 0, so that none is rounded on the way. */
static const struct lazy *nested_to_array(struct graph *graph, struct value value,
                                          gpuops_dtype dtype, unsigned depth) {
    if (value.kind == VALUE_ARRAY)
        return dtype ? lazy_cast(graph, value.array, dtype) : value.array;
    if (value_is_weak(value)) {
        bool needs_u64 = value.kind == VALUE_INTEGER && !value.number && value.integer > INT64_MAX;
        if (!dtype)
            dtype = needs_u64 ? GPUOPS_U64 : common_dtype(&value, 1);
        return lazy_constant(graph, dtype, value);
    }
    if (!value_is_sequence(value))
        refuse(graph, "expected an array or a number, not %s", describe(value).text);
    if (depth == GPUOPS_MAX_RANK)
        refuse_past_limit(graph, "an array has at most %d axes", GPUOPS_MAX_RANK);
    struct sequence *sequence = value.sequence;
    if (!sequence->count)
        return lazy_new(graph, (struct array_type){.dtype = dtype ? dtype : GPUOPS_F64, .rank = 1},
                        NULL);
    if (sequence->stacked && sequence->stacked_as == dtype)
        return sequence->stacked;
    const struct lazy **parts = workspace_alloc(&graph->space, sequence->count * sizeof *parts);
    gpuops_dtype common = 0;
    for (size_t i = 0; i < sequence->count; i++) {
        parts[i] = nested_to_array(graph, sequence->items[i], dtype, depth + 1);
        common = dtype_promote(common, parts[i]->type.dtype);
    }
    /* Unlike stack, NumPy's array promotes from left to right. */
    parts[0] = lazy_cast(graph, parts[0], common);
    /* i64 and u64 promote to f64, which would round them. */
    bool needs_u64 = !dtype && common == GPUOPS_F64 && holds_only_plain_integers(graph, value);
    sequence->stacked = needs_u64 ? nested_to_array(graph, value, GPUOPS_U64, depth)
                                  : lazy_join(graph, parts, sequence->count, 0, true);
    sequence->stacked_as = dtype;
    return sequence->stacked;
}

const struct lazy *to_array(struct graph *graph, struct value value) {
    return nested_to_array(graph, value, 0, 0);
}

const struct lazy *to_vector(struct graph *graph, struct value value, const char *what) {
    const struct lazy *vector = to_array(graph, value);
    if (vector->type.rank != 1)
        refuse(graph, "%s must be a vector, not shape %s", what, SHAPE_OF(vector));
    return vector;
}

struct value to_operand(struct graph *graph, struct value value) {
    return value_is_weak(value) ? value : array_value(to_array(graph, value));
}

gpuops_dtype common_dtype(const struct value *operands, size_t count) {
    uint32_t dtypes = 0;
    for (size_t i = 0; i < count; i++)
        if (operands[i].kind == VALUE_ARRAY)
            dtypes |= 1U << operands[i].array->type.dtype;
    gpuops_dtype dtype = dtype_promote_set(dtypes);
    for (size_t i = 0; i < count; i++)
        if (value_is_weak(operands[i]))
            dtype = dtype_promote_weak(dtype, operands[i].kind);
    return dtype;
}

const struct lazy *to_array_of(struct graph *graph, struct value value, gpuops_dtype dtype) {
    return nested_to_array(graph, value, dtype, 0);
}

wide_int to_wide_integer(struct graph *graph, struct value value, const char *what) {
    if (value.kind == VALUE_ARRAY && !value.array->type.rank &&
        dtype_is_integer(value.array->type.dtype)) {
        int64_t found =
            probe_answer(graph, probe_ask(graph, lazy_restore_padding(graph, value.array)));
        if (found < 0 && lazy_is_from_search(graph, value.array))
            refuse(graph, "%s " SEARCH_PADDING_CAUSE, what);
        return value.array->type.dtype == GPUOPS_U64 ? (wide_int)(uint64_t)found : (wide_int)found;
    }
    if (value.kind != VALUE_INTEGER && value.kind != VALUE_TRUTH)
        refuse(graph, "%s must be an integer, not %s", what, describe(value).text);
    return value.integer;
}

int64_t to_integer(struct graph *graph, struct value value, const char *what) {
    wide_int integer = to_wide_integer(graph, value, what);
    return (int64_t)MAX(MIN(integer, INTEGER_BOUND), -INTEGER_BOUND);
}

double to_real(struct graph *graph, struct value value, const char *what) {
    if (value.kind == VALUE_ARRAY && dtype_is_integer(value.array->type.dtype))
        return (double)to_wide_integer(graph, value, what);
    if (!value_is_weak(value))
        refuse(graph, "%s must be a plain number, not %s", what, describe(value).text);
    return weak_real(value);
}

bool to_flag(struct graph *graph, struct value value, const char *what) {
    if (value.kind != VALUE_TRUTH && value.kind != VALUE_INTEGER)
        refuse(graph, "%s must be True or False, not %s", what, describe(value).text);
    return value.integer != 0;
}

int to_choice(struct graph *graph, struct value value, const char *what,
              const char *const *choices) {
    char listed[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (value.kind == VALUE_TEXT && !strcmp(value.text, choices[i]))
            return i;
        size_t used = strlen(listed);
        snprintf(listed + used, sizeof listed - used, "%s\"%s\"", i ? ", " : "", choices[i]);
    }
    if (value.kind == VALUE_TEXT)
        refuse(graph, "%s must be one of %s, not \"%.64s\"", what, listed, value.text);
    refuse(graph, "%s must be one of %s, not %s", what, listed, describe(value).text);
}

gpuops_dtype to_dtype(struct graph *graph, struct value value, gpuops_dtype fallback) {
    if (value.kind == VALUE_TEXT)
        return dtype_quoted(&graph->space, value.text);
    if (value.kind != VALUE_NONE && value.kind != VALUE_DTYPE)
        refuse(graph, "expected a dtype such as f32, not %s", describe(value).text);
    return value.kind == VALUE_DTYPE ? value.dtype : fallback;
}

uint32_t to_integers(struct graph *graph, struct value value, const char *what, int64_t *integers) {
    if (!value_is_sequence(value)) {
        integers[0] = to_integer(graph, value, what);
        return 1;
    }
    if (value.sequence->count > GPUOPS_MAX_RANK)
        refuse_past_limit(graph, "an array has at most %d axes, not %zu", GPUOPS_MAX_RANK,
                          value.sequence->count);
    for (size_t i = 0; i < value.sequence->count; i++)
        integers[i] = to_integer(graph, value.sequence->items[i], what);
    return (uint32_t)value.sequence->count;
}

uint32_t checked_axis(struct graph *graph, int64_t axis, const struct lazy *x, uint32_t added) {
    int64_t rank = x->type.rank + added;
    if (axis < -rank || axis >= rank)
        refuse(graph, "axis %" PRId64 " is out of range for shape %s", axis, SHAPE_OF(x));
    return (uint32_t)(axis < 0 ? axis + rank : axis);
}

uint32_t to_axis(struct graph *graph, struct value value, const struct lazy *x) {
    return checked_axis(graph, to_integer(graph, value, "axis"), x, 0);
}

uint32_t to_axis_or_flatten(struct graph *graph, struct value value, const struct lazy **x) {
    if (value.kind != VALUE_NONE)
        return to_axis(graph, value, *x);
    *x = lazy_flatten(graph, *x);
    return 0;
}

uint32_t to_axes(struct graph *graph, struct value value, const struct lazy *x) {
    if (value.kind == VALUE_NONE)
        return all_axes(x);
    int64_t named[GPUOPS_MAX_RANK];
    uint32_t axes = 0, count = to_integers(graph, value, "axis", named);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t axis = checked_axis(graph, named[i], x, 0);
        if (axes >> axis & 1)
            refuse(graph, "axis %u of shape %s is named twice", axis, SHAPE_OF(x));
        axes |= 1U << axis;
    }
    return axes;
}
