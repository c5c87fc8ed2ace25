/* einsum: views put the operands' axes in one order, and products take them from left to right. */
#include "server/plan/language/functions/families.h"

/* Axes have labels. The first stand for an ellipsis, aligned to the right; then A to Z, a to z. */
enum {
    FIRST_LETTER = GPUOPS_MAX_RANK,
    LETTERS = 26,
    LABEL_COUNT = FIRST_LETTER + 2 * LETTERS,
    MAX_OPERANDS = MAX_PARAMETERS - 1,
};

typedef unsigned __int128 label_set;

struct labels {
    uint32_t count;
    uint8_t all[GPUOPS_MAX_RANK];
};

/* An array whose axes have distinct labels. */
struct factor {
    const struct lazy *array;
    struct labels labels;
};

static label_set only(unsigned label) {
    return (label_set)1 << label;
}

static label_set set_of(const struct labels *labels) {
    label_set set = 0;
    for (uint32_t i = 0; i < labels->count; i++)
        set |= only(labels->all[i]);
    return set;
}

static void add_label(struct graph *graph, struct labels *labels, unsigned label) {
    if (labels->count == GPUOPS_MAX_RANK)
        refuse_past_limit(graph, "an array has at most %d axes", GPUOPS_MAX_RANK);
    labels->all[labels->count++] = (uint8_t)label;
}

static void add_set(struct graph *graph, struct labels *labels, label_set set) {
    for (unsigned label = 0; label < LABEL_COUNT; label++)
        if (set & only(label))
            add_label(graph, labels, label);
}

static int letter_label(char letter) {
    return letter >= 'A' && letter <= 'Z'   ? FIRST_LETTER + letter - 'A'
           : letter >= 'a' && letter <= 'z' ? FIRST_LETTER + LETTERS + letter - 'a'
                                            : -1;
}

/* `unnamed` is the number of axes that an ellipsis stands for. */
static struct labels read_labels(struct graph *graph, const char *text, size_t length,
                                 uint32_t unnamed) {
    struct labels labels = {0};
    bool has_ellipsis = false;
    for (size_t i = 0; i < length; i++) {
        if (letter_label(text[i]) >= 0) {
            add_label(graph, &labels, (unsigned)letter_label(text[i]));
        } else if (!has_ellipsis && !strncmp(text + i, "...", 3)) {
            add_set(graph, &labels, only(FIRST_LETTER) - only(FIRST_LETTER - unnamed));
            has_ellipsis = true;
            i += 2;
        } else if (text[i] != ' ') {
            refuse(graph, "subscripts are letters, with at most one '...' for each array");
        }
    }
    return labels;
}

/* The factor with an axis for each of `order`. */
static const struct lazy *arrange(struct graph *graph, const struct factor *factor,
                                  const struct labels *order) {
    struct view view = {0};
    for (uint32_t i = 0; i < order->count; i++) {
        const uint8_t *found = memchr(factor->labels.all, order->all[i], factor->labels.count);
        uint32_t axis = found ? (uint32_t)(found - factor->labels.all) : 0;
        view_add_axis(graph, &view, found ? factor->array->type.shape[axis] : 1, axis,
                      found != NULL);
    }
    return lazy_view(graph, factor->array, &view);
}

/* Makes each label's axes into one, their diagonal. */
static struct factor take_diagonals(struct graph *graph, struct factor factor) {
    for (uint32_t later = factor.labels.count; later--;) {
        uint8_t *all = factor.labels.all;
        const uint8_t *found = memchr(all, all[later], later);
        if (!found)
            continue;
        uint32_t earlier = (uint32_t)(found - all);
        struct array_type type = factor.array->type;
        int64_t length = type.shape[later];
        if (type.shape[earlier] != length)
            refuse(graph, "axes %u and %u of shape %s have one letter, but differ", earlier, later,
                   SHAPE_OF(factor.array));
        const struct lazy *x = lazy_move_axis(graph, factor.array, later, earlier + 1);
        memmove(type.shape + later, type.shape + later + 1,
                (--type.rank - later) * sizeof *type.shape);
        memmove(all + later, all + later + 1, --factor.labels.count - later);
        type.shape[earlier] = length * length;
        struct view view = {0};
        for (uint32_t axis = 0; axis < type.rank; axis++)
            view_add_axis(graph, &view, axis == earlier ? length : type.shape[axis], axis,
                          axis == earlier ? length + 1 : 1);
        factor.array = lazy_view(graph, lazy_reshape(graph, x, type.rank, type.shape), &view);
    }
    return factor;
}

/* Sums over the axes whose labels are not `needed`. */
static struct factor keep_only(struct graph *graph, struct factor factor, label_set needed) {
    struct factor kept = {0};
    struct array_type type = {.dtype = factor.array->type.dtype};
    uint32_t axes = 0;
    for (uint32_t axis = 0; axis < factor.labels.count; axis++) {
        if (!(needed & only(factor.labels.all[axis]))) {
            axes |= 1U << axis;
            continue;
        }
        type.shape[type.rank++] = factor.array->type.shape[axis];
        add_label(graph, &kept.labels, factor.labels.all[axis]);
    }
    enum reducer reducer = type.dtype == GPUOPS_BOOL ? REDUCE_MAX : REDUCE_SUM;
    kept.array =
        lazy_count(factor.array)
            ? lazy_reshape(graph, lazy_reduce(graph, factor.array, reducer, axes, type.dtype),
                           type.rank, type.shape)
            : lazy_filled(graph, type, integer_value(0));
    return kept;
}

/* The factor as (batch..., free, summed). */
static const struct lazy *as_matrices(struct graph *graph, const struct factor *factor,
                                      const struct labels *batch, label_set free, label_set summed,
                                      const int64_t *lengths) {
    struct labels order = *batch;
    add_set(graph, &order, free);
    uint32_t first_summed = order.count;
    add_set(graph, &order, summed);
    const struct lazy *x = arrange(graph, factor, &order);
    int64_t shape[GPUOPS_MAX_RANK + 2];
    for (uint32_t axis = 0; axis < order.count; axis++)
        shape[axis] = axis < batch->count ? x->type.shape[axis] : lengths[order.all[axis]];
    x = lazy_broadcast(graph, x, order.count, shape);
    shape[batch->count] = lazy_span(x, batch->count, first_summed);
    shape[batch->count + 1] = lazy_span(x, first_summed, order.count);
    return lazy_reshape(graph, x, batch->count + 2, shape);
}

static struct factor contract(struct graph *graph, struct factor a, struct factor b,
                              label_set needed, const int64_t *lengths) {
    label_set left = set_of(&a.labels), right = set_of(&b.labels), summed = left & right & ~needed;
    a = keep_only(graph, a, needed | right);
    b = keep_only(graph, b, needed | left);
    label_set rows = left & ~right & needed, columns = right & ~left & needed;
    struct factor product = {0};
    add_set(graph, &product.labels, left & right & needed);
    struct labels batch = product.labels;
    add_set(graph, &product.labels, rows);
    add_set(graph, &product.labels, columns);
    if (!summed) {
        const struct lazy *first = arrange(graph, &a, &product.labels);
        product.array = lazy_apply(graph, OP_MULTIPLY, first, arrange(graph, &b, &product.labels));
        return product;
    }
    const struct lazy *first = as_matrices(graph, &a, &batch, rows, summed, lengths);
    const struct lazy *second = as_matrices(graph, &b, &batch, columns, summed, lengths);
    const struct lazy *x =
        lazy_matmul(graph, first, lazy_move_axis(graph, second, batch.count, batch.count + 1));
    int64_t shape[GPUOPS_MAX_RANK];
    for (uint32_t axis = 0; axis < product.labels.count; axis++)
        shape[axis] = axis < batch.count ? x->type.shape[axis] : lengths[product.labels.all[axis]];
    product.array = lazy_reshape(graph, x, product.labels.count, shape);
    return product;
}

struct equation {
    struct factor factors[MAX_OPERANDS];
    uint32_t count;
    int64_t lengths[LABEL_COUNT];
    label_set seen, repeated;
};

static void add_factor(struct graph *graph, struct equation *equation, const struct lazy *x,
                       const char *text, size_t length) {
    uint32_t named = read_labels(graph, text, length, 0).count;
    struct factor factor = {
        x, read_labels(graph, text, length, x->type.rank - MIN(named, x->type.rank))};
    if (factor.labels.count != x->type.rank)
        refuse(graph, "'%.*s' does not match shape %s", (int)MIN(length, 64), text, SHAPE_OF(x));
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        uint8_t label = factor.labels.all[axis];
        int64_t *known = &equation->lengths[label], own = x->type.shape[axis];
        if (!(equation->seen & only(label)) || *known == 1)
            *known = own;
        else if (own != 1 && own != *known)
            refuse(graph, "axis %u of shape %s does not match an earlier length of %" PRId64, axis,
                   SHAPE_OF(x), *known);
        equation->repeated |= equation->seen & only(label);
        equation->seen |= only(label);
    }
    equation->factors[equation->count++] = take_diagonals(graph, factor);
}

/* `text` is what follows the operands' subscripts. */
static struct labels result_labels(struct graph *graph, const struct equation *equation,
                                   const char *text) {
    label_set unnamed = equation->seen & (only(FIRST_LETTER) - 1);
    struct labels labels = {0};
    if (!*text) {
        add_set(graph, &labels, unnamed | (equation->seen & ~equation->repeated));
        return labels;
    }
    if (strncmp(text, "->", 2) != 0)
        refuse(graph, "the subscripts do not match the number of arrays, %u", equation->count);
    labels = read_labels(graph, text + 2, strlen(text + 2),
                         (uint32_t)__builtin_popcount((unsigned)unnamed));
    label_set taken = 0;
    for (uint32_t i = 0; i < labels.count; taken |= only(labels.all[i++]))
        if (only(labels.all[i]) & (taken | ~equation->seen))
            refuse(graph, "each letter after '->' must be there once, and stand before it too");
    if (unnamed & ~taken)
        refuse(graph, "'...' must stand after '->' too");
    return labels;
}

/* Of two factors, one is summed first over any label that only it has. */
static bool has_intermediates(const struct equation *equation, label_set result) {
    if (equation->count != 2)
        return equation->count > 2;
    return (set_of(&equation->factors[0].labels) ^ set_of(&equation->factors[1].labels)) & ~result;
}

static struct value build_einsum(struct graph *graph, const struct value *args, int variant) {
    (void)variant;
    if (args[0].kind != VALUE_TEXT)
        refuse(graph, "subscripts must be a string, not %s", describe(args[0]).text);
    struct value operands[MAX_OPERANDS];
    uint32_t count = 0;
    for (; count < MAX_OPERANDS && (!count || args[count + 1].kind != VALUE_NONE); count++)
        operands[count] = array_value(to_array(graph, args[count + 1]));
    gpuops_dtype dtype = common_dtype(operands, count);
    struct equation equation = {0};
    const char *text = args[0].text;
    for (uint32_t i = 0; i < count; i++) {
        if (i && *text++ != ',')
            refuse(graph, "the subscripts do not match the number of arrays, %u", count);
        size_t length = strcspn(text, ",-");
        add_factor(graph, &equation, lazy_cast(graph, operands[i].array, dtype), text, length);
        text += length;
    }
    struct labels result = result_labels(graph, &equation, text);
    /* An intermediate of 16 bits could overflow where the result does not. */
    if (dtype_is_float(dtype) && has_intermediates(&equation, set_of(&result)))
        for (uint32_t i = 0; i < count; i++)
            equation.factors[i].array =
                lazy_cast(graph, equation.factors[i].array, dtype_class(dtype));
    struct factor product = equation.factors[0];
    for (uint32_t i = 1; i < count; i++) {
        label_set needed = set_of(&result);
        for (uint32_t later = i + 1; later < count; later++)
            needed |= set_of(&equation.factors[later].labels);
        product = contract(graph, product, equation.factors[i], needed, equation.lengths);
    }
    product = keep_only(graph, product, set_of(&result));
    return array_value(lazy_cast(graph, arrange(graph, &product, &result), dtype));
}

const struct function einsum_functions[] = {
    FUNCTION("einsum", "subscripts, a, b=None, c=None, d=None, e=None, f=None, g=None",
             "sums of products over axes that letters name", .build = build_einsum),
    {0},
};
