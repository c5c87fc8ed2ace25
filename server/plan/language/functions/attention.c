/* Scaled dot-product attention: one step for f16, and otherwise two products and a softmax. */
#include "server/plan/language/functions/families.h"

#include <math.h>

struct attention {
    const struct lazy *queries, *keys, *values;
    const struct lazy *mask;  /* to add to the scores, or null */
    struct array_type scores; /* the shape of queries @ keys.mT + mask */
    double scale;
    bool is_causal;
};

static int64_t rows_of(const struct lazy *x) {
    return x->type.shape[x->type.rank - 2];
}

static const struct lazy *minus_infinity_unless(struct graph *graph, const struct lazy *is_seen,
                                                const struct lazy *x) {
    return lazy_where(graph, is_seen, x,
                      lazy_constant(graph, x->type.dtype, real_value(-INFINITY)));
}

static const struct lazy *attend_by_products(struct graph *graph, const struct attention *it) {
    gpuops_dtype dtype = it->queries->type.dtype, wide = dtype_class(dtype);
    const struct lazy *zero = lazy_constant(graph, wide, integer_value(0)), *mask = it->mask;
    if (it->is_causal) {
        const struct lazy *rows =
            lazy_insert_axis(graph, lazy_iota(graph, rows_of(it->queries)), 1);
        mask = minus_infinity_unless(
            graph, lazy_apply(graph, OP_LESS_EQUAL, lazy_iota(graph, rows_of(it->keys)), rows),
            mask ? mask : zero);
    }
    uint32_t last = it->keys->type.rank - 1;
    const struct lazy *columns = lazy_move_axis(graph, it->keys, last, last - 1);
    const struct lazy *scores =
        lazy_matmul(graph, lazy_cast(graph, it->queries, wide), lazy_cast(graph, columns, wide));
    scores = lazy_apply_number(graph, OP_MULTIPLY, scores, real_value(it->scale));
    if (mask)
        scores = lazy_apply(graph, OP_ADD, scores, mask);
    const struct lazy *result =
        lazy_matmul(graph, lazy_softmax(graph, scores), lazy_cast(graph, it->values, wide));
    if (mask && it->mask) { /* with only a causal mask, every query sees some key */
        const struct lazy *largest =
            mask->type.rank
                ? lazy_reduce(graph, mask, REDUCE_MAX, 1U << (mask->type.rank - 1), wide)
                : mask;
        const struct lazy *sees_none =
            lazy_apply_number(graph, OP_EQUAL, largest, real_value(-INFINITY));
        result = lazy_where(graph, sees_none, zero, result);
    }
    return lazy_cast(graph, result, dtype);
}

static bool fits_step(const struct attention *it) {
    int64_t key_width = lazy_last_length(it->keys), value_width = lazy_last_length(it->values);
    return it->keys->type.dtype == GPUOPS_F16 && rows_of(it->keys) <= ATTENTION_MAX_KEYS &&
           key_width && MAX(key_width, value_width) <= ATTENTION_MAX_WIDTH &&
           key_width % ATTENTION_GRAIN == 0 && value_width % ATTENTION_GRAIN == 0;
}

/* Where it is, if the step can read it there; otherwise a copy. */
static struct strided matrices_operand(struct graph *graph, const struct lazy *x, uint32_t rank) {
    x = lazy_new(graph, x->type, node_prefer_stored(x->node, &x->type));
    const int64_t *strides = load_strides(x->node, rank);
    bool fits =
        is_device_load(graph, x) && strides[rank - 1] == 1 && x->node->datum % ATTENTION_GRAIN == 0;
    for (uint32_t axis = 0; axis < rank - 1; axis++)
        fits &= strides[axis] % ATTENTION_GRAIN == 0;
    if (fits)
        return strided_of(graph, x->node, rank);
    const struct lazy *copy = lazy_output(graph, x->type);
    lazy_write(graph, x, copy);
    return strided_of(graph, copy->node, rank);
}

static const struct lazy *attend_by_step(struct graph *graph, const struct attention *it,
                                         struct array_type type) {
    uint32_t rank = type.rank;
    struct attention_step step = {.rank = rank - 2,
                                  .query_count = rows_of(it->queries),
                                  .key_count = rows_of(it->keys),
                                  .key_width = lazy_last_length(it->keys),
                                  .value_width = lazy_last_length(it->values),
                                  .scale = (float)it->scale,
                                  .is_causal = it->is_causal};
    memcpy(step.shape, type.shape, step.rank * sizeof *step.shape);
    step.queries = matrices_operand(graph, it->queries, rank);
    step.keys = matrices_operand(graph, it->keys, rank);
    step.values = matrices_operand(graph, it->values, rank);
    if (it->mask) {
        const struct lazy *mask =
            is_device_load(graph, it->mask) ? it->mask : lazy_store(graph, it->mask, DEVICE_MEMORY);
        step.mask = strided_of(graph, mask->node, rank);
    }
    /* The heads of a query are stored side by side, so that joining them costs no step. */
    uint32_t rows = rank - 2, heads = rows ? rows - 1 : rows;
    type.shape[rows] = type.shape[heads];
    type.shape[heads] = step.query_count;
    const struct lazy *result = lazy_move_axis(graph, lazy_output(graph, type), heads, rows);
    step.output = strided_of(graph, result->node, rank);
    step_add(graph, STEP_ATTENTION)->attention = step;
    return result;
}

static const struct lazy *to_mask(struct graph *graph, struct value value,
                                  const struct array_type *scores) {
    const struct lazy *mask = to_array(graph, value);
    gpuops_dtype wide = dtype_class(scores->dtype);
    lazy_broadcast(graph, mask, scores->rank, scores->shape);
    if (dtype_is_integer(mask->type.dtype))
        refuse(graph, "mask must be bools (true to attend) or floats (to add), not %s",
               dtype_name(mask->type.dtype));
    return mask->type.dtype == GPUOPS_BOOL
               ? minus_infinity_unless(graph, mask, lazy_constant(graph, wide, integer_value(0)))
               : lazy_cast(graph, mask, wide);
}

static struct value build_attention(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    struct value operands[3];
    struct array_type batch = {.dtype = GPUOPS_BOOL};
    for (int i = 0; i < 3; i++) {
        operands[i] = array_value(to_array(graph, args[i]));
        struct array_type own = operands[i].array->type;
        if (own.rank < 2)
            refuse(graph, "needs matrices, not %s", describe(operands[i]).text);
        own.rank -= 2;
        batch = broadcast_type(graph, &batch, &own);
    }
    if (args[3].kind != VALUE_NONE) {
        struct array_type own = to_array(graph, args[3])->type;
        own.rank -= MIN(own.rank, 2);
        batch = broadcast_type(graph, &batch, &own);
    }
    gpuops_dtype dtype = dtype_as_float(common_dtype(operands, 3));
    struct attention it = {.queries = lazy_cast(graph, operands[0].array, dtype),
                           .keys = lazy_cast(graph, operands[1].array, dtype),
                           .values = lazy_cast(graph, operands[2].array, dtype),
                           .is_causal = to_flag(graph, args[5], "causal")};
    if (lazy_last_length(it.queries) != lazy_last_length(it.keys) ||
        rows_of(it.keys) != rows_of(it.values))
        refuse(graph, "queries %s, keys %s and values %s do not match", SHAPE_OF(it.queries),
               SHAPE_OF(it.keys), SHAPE_OF(it.values));
    it.scale = args[4].kind == VALUE_NONE ? 1 / sqrt((double)MAX(lazy_last_length(it.keys), 1))
                                          : to_real(graph, args[4], "scale");
    batch.shape[batch.rank] = rows_of(it.queries);
    batch.shape[batch.rank + 1] = rows_of(it.keys);
    it.scores = checked_type(graph, dtype, batch.rank + 2, batch.shape);
    if (args[3].kind != VALUE_NONE)
        it.mask = to_mask(graph, args[3], &it.scores);
    batch.shape[batch.rank + 1] = lazy_last_length(it.values);
    struct array_type type = checked_type(graph, dtype, batch.rank + 2, batch.shape);
    if (!array_type_count(&type) || !rows_of(it.keys))
        return array_value(lazy_filled(graph, type, integer_value(0)));
    return array_value(fits_step(&it) ? attend_by_step(graph, &it, type)
                                      : attend_by_products(graph, &it));
}

const struct function attention_functions[] = {
    FUNCTION("attention", "queries, keys, values, mask=None, *, scale=None, causal=False",
             "softmax(queries @ keys.mT * scale + mask) @ values", .build = build_attention),
    {0},
};
