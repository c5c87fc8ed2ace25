/* Concatenates and stacks arrays. */
#include "server/plan/language/graph.h"

static struct array_type joined_type(struct graph *graph, const struct lazy **parts, size_t count,
                                     uint32_t axis, bool stacks) {
    struct array_type type = parts[0]->type;
    uint32_t dtypes = 1U << type.dtype;
    for (size_t i = 1; i < count; i++) {
        const struct array_type *part = &parts[i]->type;
        bool matches = part->rank == type.rank;
        for (uint32_t other = 0; matches && other < type.rank; other++)
            matches = (other == axis && !stacks) || part->shape[other] == type.shape[other];
        if (!matches)
            refuse(graph, "shapes %s and %s cannot be joined along axis %u", SHAPE_OF(parts[0]),
                   SHAPE_OF(parts[i]), axis);
        dtypes |= 1U << part->dtype;
        if (!stacks)
            type.shape[axis] += part->shape[axis];
        type = checked_type(graph, dtype_promote_set(dtypes), type.rank, type.shape);
    }
    if (!stacks)
        return type;
    type = lazy_insert_axis(graph, lazy_new(graph, type, parts[0]->node), axis)->type;
    type.shape[axis] = (int64_t)count;
    return type;
}

const struct lazy *lazy_join(struct graph *graph, const struct lazy **parts, size_t count,
                             uint32_t axis, bool stacks) {
    charge_work(graph, count);
    const struct lazy *whole = lazy_output(graph, joined_type(graph, parts, count, axis, stacks));
    int64_t start = 0;
    for (size_t i = 0; i < count; i++) {
        if (!lazy_count(parts[i]))
            continue;
        const struct lazy *part = lazy_cast(graph, parts[i], whole->type.dtype);
        if (stacks)
            part = lazy_insert_axis(graph, part, axis);
        lazy_write(graph, part, lazy_slice(graph, whole, axis, start, part->type.shape[axis]));
        start += part->type.shape[axis];
    }
    return whole;
}
