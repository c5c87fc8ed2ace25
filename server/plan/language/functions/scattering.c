/* scatter: a copy of an array, with new values at some indices.
 *
 * The step needs distinct indices. So they are sorted, the values of equal ones are combined, and
 * only the last of those is written. The result is then the same in every run. */
#include "server/plan/language/functions/families.h"

static const struct lazy *join_two(struct graph *graph, const struct lazy *a,
                                   const struct lazy *b) {
    return lazy_join(graph, (const struct lazy *[]){a, b}, 2, 0, false);
}

/* Whether each of the sorted indices equals the one `distance` after it. */
static const struct lazy *equals_later(struct graph *graph, const struct lazy *sorted,
                                       int64_t distance) {
    int64_t length = lazy_count(sorted) - distance;
    return lazy_apply(graph, OP_EQUAL, lazy_slice(graph, sorted, 0, 0, length),
                      lazy_slice(graph, sorted, 0, distance, length));
}

/* Combines each row with all earlier ones of the same index, over doubling distances. */
static const struct lazy *combine_runs(struct graph *graph, const struct lazy *rows,
                                       const struct lazy *sorted, enum opcode opcode) {
    int64_t count = lazy_count(sorted);
    for (int64_t distance = 1; distance < count; distance *= 2) {
        const struct lazy *later = lazy_slice(graph, rows, 0, distance, count - distance);
        const struct lazy *combined =
            lazy_apply(graph, opcode, lazy_slice(graph, rows, 0, 0, count - distance), later);
        const struct lazy *is_same =
            lazy_insert_axis(graph, equals_later(graph, sorted, distance), 1);
        rows = join_two(graph, lazy_slice(graph, rows, 0, 0, distance),
                        lazy_where(graph, is_same, combined, later));
    }
    return rows;
}

/* `table` and `rows` are matrices that are not empty, and there is a valid index for each row. */
static const struct lazy *scatter_rows(struct graph *graph, const struct lazy *table,
                                       const struct lazy *indices, const struct lazy *rows,
                                       struct value reduce) {
    static const char *const names[] = {"add", "multiply", "minimum", "maximum", NULL};
    static const enum opcode opcodes[] = {OP_ADD, OP_MULTIPLY, OP_MINIMUM, OP_MAXIMUM};
    int64_t length = table->type.shape[0], count = lazy_count(indices);
    const struct lazy *order = lazy_argsort(graph, indices);
    const struct lazy *sorted = lazy_take(graph, indices, 0, order);
    rows = lazy_take(graph, rows, 0, order);
    if (reduce.kind != VALUE_NONE) {
        enum opcode opcode = opcodes[to_choice(graph, reduce, "reduce", names)];
        gpuops_dtype dtype = table->type.dtype;
        bool rounds = dtype_is_float(dtype) && (opcode == OP_ADD || opcode == OP_MULTIPLY);
        gpuops_dtype wide = rounds ? dtype_class(dtype) : dtype;
        rows = combine_runs(graph, lazy_cast(graph, rows, wide), sorted, opcode);
        const struct lazy *old = lazy_cast(graph, lazy_take(graph, table, 0, sorted), wide);
        rows = lazy_cast(graph, lazy_apply(graph, opcode, old, rows), dtype);
    }
    const struct lazy *skipped = lazy_constant(graph, GPUOPS_I64, integer_value(length));
    indices = join_two(graph,
                       lazy_where(graph, equals_later(graph, sorted, 1), skipped,
                                  lazy_slice(graph, sorted, 0, 0, count - 1)),
                       lazy_slice(graph, sorted, 0, count - 1, 1));
    int64_t row_bytes = table->type.shape[1] * (int64_t)dtype_size(table->type.dtype);
    struct step step = {STEP_SCATTER,
                        .scatter = {.length = length, .row_bytes = row_bytes, .count = count}};
    step_bind_input(graph, &step, &step.scatter.source, rows);
    step_bind_input(graph, &step, &step.scatter.indices, indices);
    const struct lazy *result = step_bind_output(graph, &step.scatter.table, table->type);
    lazy_write(graph, table, result);
    lazy_inherit_search_mark(graph, rows, result);
    step_emit(graph, &step);
    return result;
}

const struct lazy *lazy_scatter(struct graph *graph, const struct lazy *x, uint32_t axis,
                                const struct lazy *indices, const struct lazy *values,
                                struct value reduce) {
    struct array_type taken = lazy_take(graph, x, axis, indices)->type;
    values = lazy_broadcast(graph, values, taken.rank, taken.shape);
    if (!lazy_count(values))
        return x;
    for (uint32_t i = 0; i < indices->type.rank; i++)
        values = lazy_move_axis(graph, values, axis + i, i);
    x = lazy_move_axis(graph, x, axis, 0);
    int64_t length = x->type.shape[0], width = lazy_count(x) / length;
    /* A look-up in an iota wraps a negative index, and checks it. */
    indices = lazy_flatten(graph, lazy_take(graph, lazy_iota(graph, length), 0, indices));
    const struct lazy *table = lazy_reshape(graph, x, 2, (int64_t[]){length, width});
    values = lazy_reshape(graph, values, 2, (int64_t[]){lazy_count(indices), width});
    table = scatter_rows(graph, table, indices, values, reduce);
    return lazy_move_axis(graph, lazy_reshape(graph, table, x->type.rank, x->type.shape), 0, axis);
}

static struct value build_scatter(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    const struct lazy *x = to_array(graph, args[0]), *indices = to_array(graph, args[1]);
    uint32_t axis = to_axis(graph, args[3], x);
    if (!dtype_is_integer(indices->type.dtype))
        refuse(graph, "indices must be integers, not %s", describe(args[1]).text);
    struct value given = to_operand(graph, args[2]);
    if (!dtype_is_float(x->type.dtype) && dtype_is_float(common_dtype(&given, 1)))
        refuse(graph, "%s cannot hold floats; convert with astype", dtype_name(x->type.dtype));
    const struct lazy *values = to_array_of(graph, given, x->type.dtype);
    return array_value(lazy_scatter(graph, x, axis, indices, values, args[4]));
}

const struct function scatter_functions[] = {
    FUNCTION("scatter", "x, indices, values, axis=0, *, reduce=None",
             "x with values put at some indices of an axis, or combined with what is there",
             .build = build_scatter),
    {0},
};
