/* Turns lazy arrays into copy, map and reduce steps. */
#include "proto/util.h"
#include "server/plan/language/graph.h"

#include <string.h>

enum {
    /* A host array that a large step would read many times over crosses the bus once instead. */
    STAGING_MIN_ELEMENTS = 1 << 16,
    STAGING_MIN_REUSE = 4,
};

uint32_t storage_new(struct graph *graph, uint64_t bytes) {
    graph->storages = workspace_grow(&graph->space, graph->storages, graph->storage_count,
                                     sizeof *graph->storages);
    graph->storages[graph->storage_count].bytes = bytes;
    return graph->storage_count++;
}

struct step *step_add(struct graph *graph, enum step_kind kind) {
    size_t limit = graph->has_calls ? MAX_FUNCTION_STEPS : MAX_PLAN_STEPS;
    if (graph->step_count == limit)
        refuse_past_limit(graph, "the expression needs more than %zu steps; split it in several",
                          limit);
    graph->steps =
        workspace_grow(&graph->space, graph->steps, graph->step_count, sizeof *graph->steps);
    struct step *step = workspace_alloc(&graph->space, sizeof *step);
    step->kind = kind;
    return graph->steps[graph->step_count++] = step;
}

uint32_t storage_on_device(struct graph *graph, uint32_t storage) {
    if (!graph->storages[storage].on_host)
        return storage;
    if (!graph->storages[storage].device_copy) {
        uint64_t bytes = graph->storages[storage].bytes;
        uint32_t copy = storage_new(graph, bytes);
        step_add(graph, STEP_COPY)->copy =
            (struct copy_step){.source = {.buffer = storage, .dtype = GPUOPS_U8, .on_host = true},
                               .target = {.buffer = copy, .dtype = GPUOPS_U8},
                               .size = bytes};
        graph->storages[storage].device_copy = copy;
    }
    return graph->storages[storage].device_copy;
}

const struct lazy *lazy_output(struct graph *graph, struct array_type type) {
    type = checked_type(graph, type.dtype, type.rank, type.shape);
    return lazy_load(graph, type, storage_new(graph, array_type_bytes(&type)));
}

struct operand operand_of(const struct graph *graph, const struct node *load) {
    return (struct operand){.buffer = (uint32_t)load->source,
                            .dtype = load->dtype,
                            .offset = load->datum * (int64_t)dtype_size(load->dtype),
                            .on_host = graph->storages[load->source].on_host};
}

static bool is_contiguous_load(const struct node *node, const struct array_type *type) {
    int64_t strides[GPUOPS_MAX_RANK];
    contiguous_strides(type, strides);
    return node->opcode == OP_INPUT &&
           !memcmp(strides, load_strides(node, type->rank), type->rank * sizeof *strides);
}

struct strided strided_of(const struct graph *graph, const struct node *load, uint32_t rank) {
    struct strided strided = {.at = operand_of(graph, load)};
    memcpy(strided.stride, load_strides(load, rank), rank * sizeof *strided.stride);
    return strided;
}

static struct strided input_of(struct graph *graph, const struct node *load,
                               const struct array_type *type) {
    struct strided input = strided_of(graph, load, type->rank);
    const struct storage *storage = &graph->storages[load->source];
    uint64_t count = array_type_count(type);
    bool is_reread = count >= STAGING_MIN_ELEMENTS &&
                     storage->bytes / dtype_size(load->dtype) * STAGING_MIN_REUSE <= count;
    if (storage->on_host && (storage->device_copy || is_reread)) {
        input.at.buffer = storage_on_device(graph, input.at.buffer);
        input.at.on_host = false;
    }
    return input;
}

/* The formula, constants and inputs, over the axes of `type` as they are. */
static void encode(struct graph *graph, struct node *root, const struct array_type *type,
                   bool has_index, struct elements *elements) {
    struct schedule schedule;
    schedule_nodes(graph, root, &schedule);
    memset(elements, 0, sizeof *elements);
    struct formula *formula = &elements->formula;
    formula->length = (uint8_t)schedule.count;
    formula->result_dtype = root->dtype;
    for (unsigned place = 0; place < schedule.count; place++) {
        const struct scheduled *entry = &schedule.entries[place];
        const struct node *node = entry->node;
        uint8_t from[3] = {0}, from_dtype[3] = {0};
        for (unsigned i = 0; i < 3 && node->operands[i]; i++) {
            from[i] = schedule.entries[entry->operands[i]].target;
            from_dtype[i] = node->operands[i]->dtype;
        }
        struct instruction *code = &formula->code[place];
        *code = (struct instruction){node->opcode, node->dtype, entry->target,
                                     from[0],      from[1],     from[2]};
        if (node->opcode == OP_CONSTANT) {
            code->a = formula->constant_count++;
            if (node->source & FREE_CONSTANT)
                elements->constant_buffers[code->a] = (uint16_t)node->datum;
            else
                elements->constants[code->a] = (uint64_t)node->datum;
        } else if (node->opcode == OP_CAST) {
            code->b = from_dtype[0];
        } else if (node->opcode != OP_INPUT) {
            code->dtype = from_dtype[node->opcode == OP_WHERE];
        } else if (has_index && graph->storages[node->source].is_iota && !node->datum &&
                   is_contiguous_load(node, type)) {
            code->opcode = OP_INDEX;
        } else {
            code->a = formula->input_count++;
            elements->inputs[code->a] = input_of(graph, node, type);
        }
    }
}

/* Rewrites the strides for `axes` in that order, without lengths of 1, and merged where every
 * operand allows. No merge crosses `boundary`; gives the number of axes that end up before it. */
static uint32_t merge_axes(struct elements *elements, struct strided *output,
                           const struct array_type *type, const uint32_t *axes, uint32_t boundary) {
    int64_t *strides[FORMULA_MAX_INPUTS + 1], old[FORMULA_MAX_INPUTS + 1][GPUOPS_MAX_RANK];
    unsigned count = 0;
    for (; count < elements->formula.input_count; count++)
        strides[count] = elements->inputs[count].stride;
    if (output)
        strides[count++] = output->stride;
    for (unsigned i = 0; i < count; i++) {
        memcpy(old[i], strides[i], sizeof old[i]);
        memset(strides[i], 0, sizeof old[i]);
    }
    uint32_t rank = 0, rank_before = 0;
    for (uint32_t at = 0; at < type->rank; at++) {
        int64_t length = type->shape[axes[at]];
        if (length == 1)
            continue;
        bool merges = rank > (at < boundary ? 0 : rank_before);
        for (unsigned i = 0; merges && i < count; i++)
            merges = strides[i][rank - 1] == old[i][axes[at]] * length;
        if (merges)
            elements->shape[rank - 1] *= length;
        else
            elements->shape[rank++] = length;
        for (unsigned i = 0; i < count; i++)
            strides[i][rank - 1] = old[i][axes[at]];
        if (at < boundary)
            rank_before = rank;
    }
    elements->rank = rank;
    return rank_before;
}

static void add_map(struct graph *graph, struct elements *elements, const struct lazy *target) {
    /* A target is all or a block of an array in C order, so its strides already descend. */
    uint32_t axes[GPUOPS_MAX_RANK], rank = target->type.rank;
    for (uint32_t axis = 0; axis < rank; axis++)
        axes[axis] = axis;
    struct map_step *map = &step_add(graph, STEP_MAP)->map;
    map->output = strided_of(graph, target->node, rank);
    merge_axes(elements, &map->output, &target->type, axes, rank);
    map->elements = *elements;
}

void lazy_write(struct graph *graph, const struct lazy *x, const struct lazy *target) {
    lazy_inherit_search_mark(graph, x, target);
    struct node *node = node_for_step(graph, x);
    if (is_contiguous_load(node, &x->type) && is_contiguous_load(target->node, &x->type)) {
        step_add(graph, STEP_COPY)->copy = (struct copy_step){
            operand_of(graph, node), operand_of(graph, target->node), array_type_bytes(&x->type)};
        return;
    }
    struct elements elements;
    encode(graph, node, &x->type, true, &elements);
    add_map(graph, &elements, target);
}

const struct lazy *lazy_store(struct graph *graph, const struct lazy *x, enum memory_space where) {
    if (is_contiguous_load(x->node, &x->type) &&
        (where == ANY_MEMORY || !graph->storages[x->node->source].on_host))
        return lazy_new(graph, x->type, x->node);
    const struct lazy *stored = derived_find(x, DERIVED_STORE, 0);
    if (stored)
        return stored;
    stored = derived_find(x, DERIVED_BIASED, 0);
    if (!stored) {
        stored = lazy_output(graph, x->type);
        lazy_write(graph, x, stored);
    }
    /* Fusion looks for it with no leading axes of length 1, as a batch of one has. */
    struct array_type bare = x->type;
    while (bare.rank && bare.shape[0] == 1)
        memmove(bare.shape, bare.shape + 1, --bare.rank * sizeof *bare.shape);
    if (bare.rank < x->type.rank)
        derived_add(graph, lazy_new(graph, bare, x->node), DERIVED_STORE, 0,
                    lazy_new(graph, bare, stored->node));
    return derived_add(graph, x, DERIVED_STORE, 0, stored);
}

void step_bind_input(struct graph *graph, struct step *step, struct operand *input,
                     const struct lazy *x) {
    input->dtype = x->type.dtype;
    struct step_operands operands = step_operands(step);
    enum memory_space where = ANY_MEMORY;
    for (unsigned i = 0; i < operands.count; i++)
        if (operands.all[i].operand == input && operands.all[i].traits & ON_DEVICE)
            where = DEVICE_MEMORY;
    *input = operand_of(graph, lazy_store(graph, x, where)->node);
}

const struct lazy *step_bind_output(struct graph *graph, struct operand *output,
                                    struct array_type type) {
    const struct lazy *array = lazy_output(graph, type);
    *output = operand_of(graph, array->node);
    return array;
}

void step_emit(struct graph *graph, const struct step *step) {
    *step_add(graph, step->kind) = *step;
}

/* How far apart, in bytes and over all inputs, the elements along an axis are. */
static int64_t axis_distance(const struct elements *elements, uint32_t axis) {
    int64_t distance = 0;
    for (unsigned i = 0; i < elements->formula.input_count; i++)
        distance += labs(elements->inputs[i].stride[axis]) *
                    (int64_t)dtype_size(elements->inputs[i].at.dtype);
    return distance;
}

static void add_reduce(struct graph *graph, const struct lazy *x, enum reducer reducer,
                       uint32_t reduced, const struct lazy *target) {
    struct elements elements;
    encode(graph, node_for_step(graph, x), &x->type, false, &elements);
    uint32_t axes[GPUOPS_MAX_RANK], count = 0;
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (!(reduced >> axis & 1))
            axes[count++] = axis;
    uint32_t kept = count;
    bool any_order = reducer != REDUCE_ARGMIN && reducer != REDUCE_ARGMAX;
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        if (!(reduced >> axis & 1))
            continue;
        uint32_t at = count++;
        for (; any_order && at > kept &&
               axis_distance(&elements, axes[at - 1]) < axis_distance(&elements, axis);
             at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    struct reduce_step *reduce = &step_add(graph, STEP_REDUCE)->reduce;
    reduce->kept_rank = merge_axes(&elements, NULL, &x->type, axes, kept);
    reduce->elements = elements;
    reduce->reducer = reducer;
    reduce->output = operand_of(graph, target->node);
}

const struct lazy *lazy_reduce(struct graph *graph, const struct lazy *x, enum reducer reducer,
                               uint32_t axes, gpuops_dtype dtype) {
    struct array_type type = x->type;
    type.dtype = dtype;
    for (uint32_t axis = 0; axis < type.rank; axis++)
        if (axes >> axis & 1)
            type.shape[axis] = 1;
    if ((int64_t)array_type_count(&type) == lazy_count(x))
        return reducer == REDUCE_ARGMIN || reducer == REDUCE_ARGMAX
                   ? lazy_filled(graph, type, integer_value(0))
                   : lazy_cast(graph, x, dtype);
    uint32_t detail = axes << 16 | (uint32_t)reducer << 8 | dtype;
    const struct lazy *result = derived_find(x, DERIVED_REDUCTION, detail);
    if (result)
        return result;
    result = lazy_output(graph, type);
    add_reduce(graph, x, reducer, axes, result);
    if (reducer != REDUCE_ARGMIN && reducer != REDUCE_ARGMAX)
        lazy_inherit_search_mark(graph, x, result);
    return derived_add(graph, x, DERIVED_REDUCTION, detail, result);
}

/* A map that reads it in order uses OP_INDEX instead, so this step is often dropped. */
const struct lazy *lazy_iota(struct graph *graph, int64_t length) {
    struct array_type type = checked_type(graph, GPUOPS_I64, 1, &length);
    if (!length)
        return lazy_new(graph, type, NULL);
    const struct lazy *iota = lazy_output(graph, type);
    graph->storages[iota->node->source].is_iota = true;
    struct elements elements;
    encode(graph, iota->node, &type, true, &elements);
    add_map(graph, &elements, iota);
    return iota;
}
