/* Makes lazy arrays and the nodes behind them. */
#include "server/plan/language/graph.h"

#include "kernels/scalar.h"
#include "proto/util.h"

#include <string.h>

enum {
    MAX_WORK = 1 << 20,
    MAX_FUNCTION_WORK = 1 << 24,
};

/* An array that steps have computed from a node. */
struct derived {
    const struct lazy *result;
    struct derived *next;
    struct array_type type;
    enum derivation how;
    uint32_t detail;
};

void charge_work(struct graph *graph, size_t visits) {
    graph->work += (uint32_t)visits;
    if (graph->work > (graph->has_calls ? MAX_FUNCTION_WORK : MAX_WORK))
        refuse_past_limit(graph, TOO_COMPLEX);
}

struct array_type checked_type(struct graph *graph, gpuops_dtype dtype, size_t rank,
                               const int64_t *shape) {
    struct array_type type;
    struct error error;
    if (!array_type_init(&type, dtype, rank, shape, &error))
        workspace_fail(&graph->space, error.status, "%s", error.message);
    return type;
}

struct array_type broadcast_type(struct graph *graph, const struct array_type *a,
                                 const struct array_type *b) {
    const struct array_type *shorter = a->rank < b->rank ? a : b;
    struct array_type type = a->rank < b->rank ? *b : *a;
    int64_t *lengths = type.shape + type.rank - shorter->rank;
    for (uint32_t axis = 0; axis < shorter->rank; axis++) {
        if (lengths[axis] == 1)
            lengths[axis] = shorter->shape[axis];
        else if (shorter->shape[axis] != 1 && shorter->shape[axis] != lengths[axis])
            refuse(graph, "shapes %s and %s do not broadcast", shape_text(a->rank, a->shape).text,
                   shape_text(b->rank, b->shape).text);
    }
    return checked_type(graph, a->dtype, type.rank, type.shape);
}

void contiguous_strides(const struct array_type *type, int64_t *strides) {
    int64_t stride = 1;
    for (uint32_t axis = type->rank; axis--; stride *= type->shape[axis])
        strides[axis] = type->shape[axis] == 1 ? 0 : stride;
}

static bool is_costly(enum opcode opcode) {
    enum typing typing = operations[opcode].typing;
    return typing == TYPING_FLOAT || typing == TYPING_QUOTIENT || typing == TYPING_COUNTED ||
           typing == TYPING_HASH;
}

static void summarise(struct node *node) {
    node->size = node->pressure = 1;
    node->is_costly = is_costly(node->opcode);
    for (unsigned i = 0; i < GPUOPS_MAX_RANK; i++)
        node->varies |= (uint16_t)((node->stride[i] != 0) << i);
    for (unsigned i = 0; i < 3 && node->operands[i]; i++) {
        const struct node *operand = node->operands[i];
        node->size = MIN(node->size + operand->size, UINT16_MAX);
        node->pressure = i && operand->pressure == node->pressure
                             ? node->pressure + 1
                             : MAX(node->pressure, operand->pressure);
        node->varies |= operand->varies;
        node->is_costly |= operand->is_costly;
    }
}

struct node *node_intern(struct graph *graph, const struct node *node) {
    const size_t key_bytes = offsetof(struct node, next_in_bucket);
    size_t hashed_bytes = node->opcode == OP_INPUT ? key_bytes : offsetof(struct node, stride);
    uint64_t hash = 0;
    for (size_t at = 0; at < hashed_bytes; at += sizeof hash) {
        uint64_t word;
        memcpy(&word, (const char *)node + at, sizeof word);
        hash = hash_word(hash, word);
    }
    struct node **bucket = &graph->buckets[hash % graph->bucket_count];
    for (struct node *known = *bucket; known; known = known->next_in_bucket) {
        if (!memcmp(known, node, key_bytes))
            return known;
        charge_work(graph, 1);
    }
    struct node *added = memcpy(workspace_alloc(&graph->space, sizeof *added), node, key_bytes);
    summarise(added);
    added->next_in_bucket = *bucket;
    return *bucket = added;
}

const struct lazy *lazy_new(struct graph *graph, struct array_type type, struct node *node) {
    struct lazy *array = workspace_alloc(&graph->space, sizeof *array);
    array->type = checked_type(graph, type.dtype, type.rank, type.shape);
    array->node =
        lazy_count(array)
            ? node
            : node_intern(graph, &(struct node){.opcode = OP_CONSTANT, .dtype = type.dtype});
    return array;
}

const struct lazy *lazy_load_at(struct graph *graph, struct array_type type, uint32_t storage,
                                int64_t offset) {
    struct node load = {
        .opcode = OP_INPUT, .dtype = type.dtype, .source = storage, .datum = offset};
    contiguous_strides(&type, load.stride + GPUOPS_MAX_RANK - type.rank);
    return lazy_new(graph, type, node_intern(graph, &load));
}

const struct lazy *lazy_load(struct graph *graph, struct array_type type, uint32_t storage) {
    return lazy_load_at(graph, type, storage, 0);
}

const struct lazy *lazy_filled(struct graph *graph, struct array_type type, struct value weak) {
    uint64_t bits;
    if (!weak_to_bits(&weak, type.dtype, &bits))
        refuse(graph, "%.20Lg is out of range for %s",
               weak.kind == VALUE_REAL ? weak.real : (long double)weak.integer,
               dtype_name(type.dtype));
    struct node constant = {.opcode = OP_CONSTANT,
                            .dtype = type.dtype,
                            .source = graph->next_origin++,
                            .datum = (int64_t)bits};
    int place = numbers_add_constant(&graph->numbers, weak, type.dtype);
    if (place >= 0) {
        constant.source |= FREE_CONSTANT;
        constant.datum = number_buffer(graph->variable_count, (size_t)place);
    }
    return lazy_new(graph, type, node_intern(graph, &constant));
}

const struct lazy *lazy_constant(struct graph *graph, gpuops_dtype dtype, struct value weak) {
    return lazy_filled(graph, (struct array_type){.dtype = dtype}, weak);
}

const struct lazy *derived_find(const struct lazy *from, enum derivation how, uint32_t detail) {
    for (const struct derived *entry = from->node->derived; entry; entry = entry->next)
        if (entry->how == how && entry->detail == detail &&
            array_type_equal(&entry->type, &from->type))
            return entry->result;
    return NULL;
}

const struct lazy *derived_add(struct graph *graph, const struct lazy *from, enum derivation how,
                               uint32_t detail, const struct lazy *result) {
    struct derived *entry = workspace_alloc(&graph->space, sizeof *entry);
    *entry = (struct derived){result, from->node->derived, from->type, how, detail};
    from->node->derived = entry;
    return result;
}
