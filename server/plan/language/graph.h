/* The state of one planning.
 *
 * Arrays are lazy: a shape, and a graph of elementwise nodes whose leaves are constants and
 * strided loads. The graph always fits one formula. Elementwise operations add a node, and views
 * change the loads, so neither costs a step. Anything else emits steps that write to new storage,
 * and gives an array that loads from there. At the end, steps that no result needs are dropped, and
 * each storage becomes a result or a temporary. */
#pragma once

#include "server/plan/language/expr.h"
#include "server/plan/language/numbers.h"
#include "server/plan/language/types.h"

/* In the `source` of a constant whose `datum` is the buffer that holds its bits. */
#define FREE_CONSTANT (1ULL << 63)

struct node {
    /* Equal nodes are one node. They are compared as bytes, up to `next_in_bucket`. */
    enum opcode opcode;
    gpuops_dtype dtype;
    struct node *operands[3];
    uint64_t source; /* a load's storage; a constant's origin: see `next_origin` */
    int64_t datum;   /* a load's offset in elements; a constant's bits */
    /* A load's. Aligned to the right, and 0 for a length of 1, so a broadcast changes none. */
    int64_t stride[GPUOPS_MAX_RANK];

    struct node *next_in_bucket;
    struct derived *derived;
    uint32_t size;    /* its nodes, with a shared one counted at each use */
    uint32_t visit;   /* the last call of schedule_nodes that reached it, */
    uint8_t place;    /* and its place in that schedule */
    uint8_t pressure; /* the registers that it needs, if no node is shared */
    uint16_t varies;  /* a bit for each of `stride` that some load has */
    bool is_costly;   /* worth a step, to avoid computing an element many times */
};

struct lazy {
    struct array_type type;
    struct node *node; /* a constant, if the array is empty */
};

/* Until the plan is placed, a step's `buffer` is the number of a storage. Variables come first. */
struct storage {
    uint64_t bytes;
    bool on_host;
    bool is_iota;         /* holds 0, 1, 2, ... as i64 */
    bool is_from_search;  /* see search_marks.c */
    uint32_t device_copy; /* of a variable on the host, once there is one */
};

struct probe {
    const struct lazy *scalar;
    const char *message; /* if this is a check: the message for any answer but 0 */
    struct position at;
    const char *subject;
};

struct graph {
    struct workspace space;
    const struct plan_request *request;
    struct node **buckets;
    size_t bucket_count;
    struct storage *storages;
    uint32_t storage_count, variable_count;
    struct step **steps;
    size_t step_count;
    struct numbers numbers;
    struct probe *probes;
    size_t probe_count, answer_count;
    bool is_waiting; /* the last jump to `escape` was for a probe, and no failure */
    bool has_search;
    const struct lazy *found_records; /* the rows that the last search of stored columns gave */
    /* Numbers each constant by its term, so that two which happen to be equal stay two nodes, and
     * the formula is the same for any values. */
    uint64_t next_origin;
    uint32_t visit, work;
    bool has_calls; /* then it has the limits of a function */
};

static inline int64_t lazy_count(const struct lazy *array) {
    return (int64_t)array_type_count(&array->type);
}

/* The product of the lengths of axes [first, end). */
static inline int64_t lazy_span(const struct lazy *array, uint32_t first, uint32_t end) {
    int64_t count = 1;
    for (uint32_t axis = first; axis < end; axis++)
        count *= array->type.shape[axis];
    return count;
}

static inline const int64_t *load_strides(const struct node *load, uint32_t rank) {
    return load->stride + GPUOPS_MAX_RANK - rank;
}

static inline int64_t lazy_last_length(const struct lazy *array) {
    return array->type.shape[array->type.rank - 1];
}

/* A bit for each axis. */
static inline uint32_t all_axes(const struct lazy *array) {
    return (1U << array->type.rank) - 1;
}

static inline bool is_device_load(const struct graph *graph, const struct lazy *array) {
    return array->node->opcode == OP_INPUT && !graph->storages[array->node->source].on_host;
}

#define SHAPE_OF(array) shape_text((array)->type.rank, (array)->type.shape).text

/* graph.c: arrays and their nodes */

/* Bounds the time of one planning: every loop over nodes or arrays that may be long calls this. */
void charge_work(struct graph *graph, size_t visits);
struct array_type checked_type(struct graph *graph, gpuops_dtype dtype, size_t rank,
                               const int64_t *shape);
struct array_type broadcast_type(struct graph *graph, const struct array_type *a,
                                 const struct array_type *b);
/* In C order, and 0 where the length is 1. */
void contiguous_strides(const struct array_type *type, int64_t *strides);
struct node *node_intern(struct graph *graph, const struct node *node);
/* The node may be null if the shape is empty. */
const struct lazy *lazy_new(struct graph *graph, struct array_type type, struct node *node);
/* A part of a storage, in C order from element `offset` on. */
const struct lazy *lazy_load_at(struct graph *graph, struct array_type type, uint32_t storage,
                                int64_t offset);
/* The whole of a storage. */
const struct lazy *lazy_load(struct graph *graph, struct array_type type, uint32_t storage);
/* Of rank 0. An integer must be in the dtype's range, and a float is truncated to one. */
const struct lazy *lazy_constant(struct graph *graph, gpuops_dtype dtype, struct value weak);
const struct lazy *lazy_filled(struct graph *graph, struct array_type type, struct value weak);

/* What has been derived from an array by steps, so that they are emitted once. */
enum derivation {
    DERIVED_STORE,
    DERIVED_PERMUTED_STORE,
    DERIVED_BIASED,
    DERIVED_REDUCTION,
    DERIVED_MEAN,
    DERIVED_POSITIONS,
};
const struct lazy *derived_find(const struct lazy *from, enum derivation how, uint32_t detail);
const struct lazy *derived_add(struct graph *graph, const struct lazy *from, enum derivation how,
                               uint32_t detail, const struct lazy *result);

/* schedule.c */

struct schedule {
    unsigned count;
    struct scheduled {
        struct node *node;
        uint8_t operands[3]; /* their places in the schedule */
        uint8_t target;
    } entries[FORMULA_MAX_LENGTH];
};
/* Orders a graph and gives it registers. False if it is beyond a formula's limits. */
bool schedule_nodes(struct graph *graph, struct node *root, struct schedule *schedule);

/* fusion.c: elementwise operations, and how many go into one formula */

const struct lazy *lazy_cast(struct graph *graph, const struct lazy *x, gpuops_dtype dtype);
/* These broadcast, but do not promote. `b` is null for a unary operation. */
const struct lazy *lazy_apply(struct graph *graph, enum opcode opcode, const struct lazy *a,
                              const struct lazy *b);
const struct lazy *lazy_apply_number(struct graph *graph, enum opcode opcode, const struct lazy *a,
                                     struct value weak);
const struct lazy *lazy_where(struct graph *graph, const struct lazy *condition,
                              const struct lazy *a, const struct lazy *b);
/* `stored` is a load of the same array, which node_prefer_stored may then give. */
void note_permuted_store(struct graph *graph, const struct lazy *x, const struct lazy *stored);
/* A load of the node, if a step has already stored it; otherwise the node. */
struct node *node_prefer_stored(struct node *node, const struct array_type *type);
/* Interns an operation over `type`'s shape, after storing the operands that should not join it. */
struct node *node_fuse(struct graph *graph, const struct array_type *type, struct node *operation);
/* The array's node, or a load of it if computing it for each element would repeat costly work. */
struct node *node_for_step(struct graph *graph, const struct lazy *x);

/* views.c */

/* Axis i of the view walks axis `from[i]` by `step[i]`; with a step of 0 it is a new axis. */
struct view {
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK], step[GPUOPS_MAX_RANK];
    uint32_t from[GPUOPS_MAX_RANK];
    int64_t start[GPUOPS_MAX_RANK]; /* for each axis of the original */
};
void view_add_axis(struct graph *graph, struct view *view, int64_t length, uint32_t from,
                   int64_t step);
const struct lazy *lazy_view(struct graph *graph, const struct lazy *x, const struct view *view);
const struct lazy *lazy_permute(struct graph *graph, const struct lazy *x, const uint32_t *axes);
const struct lazy *lazy_move_axis(struct graph *graph, const struct lazy *x, uint32_t from,
                                  uint32_t to);
/* The same array as a load on the device, from storage in which `axis` varies fastest. */
const struct lazy *lazy_store_with_last(struct graph *graph, const struct lazy *x, uint32_t axis);
const struct lazy *lazy_insert_axis(struct graph *graph, const struct lazy *x, uint32_t axis);
const struct lazy *lazy_slice(struct graph *graph, const struct lazy *x, uint32_t axis,
                              int64_t start, int64_t length);
/* Every `step`th element. */
const struct lazy *lazy_stepped_slice(struct graph *graph, const struct lazy *x, uint32_t axis,
                                      int64_t start, int64_t length, int64_t step);
/* The shape must have as many elements. */
const struct lazy *lazy_reshape(struct graph *graph, const struct lazy *x, size_t rank,
                                const int64_t *shape);
const struct lazy *lazy_flatten(struct graph *graph, const struct lazy *x);
const struct lazy *lazy_broadcast(struct graph *graph, const struct lazy *x, size_t rank,
                                  const int64_t *shape);

/* lowering.c: steps. None of these takes an empty array. */

uint32_t storage_new(struct graph *graph, uint64_t bytes);
uint32_t storage_on_device(struct graph *graph, uint32_t storage);
/* Zeroed. Make its inputs first, since steps run in the order of these calls. */
struct step *step_add(struct graph *graph, enum step_kind kind);
/* An array in new storage, for a step to fill. */
const struct lazy *lazy_output(struct graph *graph, struct array_type type);
/* Where a load starts. */
struct operand operand_of(const struct graph *graph, const struct node *load);
/* Likewise, with its strides over `rank` axes. */
struct strided strided_of(const struct graph *graph, const struct node *load, uint32_t rank);
/* Writes `x` into a load of the same shape. */
void lazy_write(struct graph *graph, const struct lazy *x, const struct lazy *target);
enum memory_space {
    ANY_MEMORY,
    DEVICE_MEMORY,
};
/* The same elements as a contiguous load, which costs a step unless they are one. */
const struct lazy *lazy_store(struct graph *graph, const struct lazy *x, enum memory_space where);
/* A planner rule fills in a step's sizes, binds its operands, and emits it. An input is stored
 * where steps.def wants it. An output is a new array. */
void step_bind_input(struct graph *graph, struct step *step, struct operand *input,
                     const struct lazy *x);
const struct lazy *step_bind_output(struct graph *graph, struct operand *output,
                                    struct array_type type);
void step_emit(struct graph *graph, const struct step *step);
/* Reduces the axes whose bits are set to length 1. `dtype` is the output's. */
const struct lazy *lazy_reduce(struct graph *graph, const struct lazy *x, enum reducer reducer,
                               uint32_t axes, gpuops_dtype dtype);
/* 0, 1, 2, ... as i64. This one may be empty. */
const struct lazy *lazy_iota(struct graph *graph, int64_t length);

/* joins.c: along an axis, which is a new one if `stacks` */

const struct lazy *lazy_join(struct graph *graph, const struct lazy **parts, size_t count,
                             uint32_t axis, bool stacks);

/* search_marks.c and search_padding.c: which arrays may hold the -1 that pads a search's rows */

bool lazy_is_from_search(struct graph *graph, const struct lazy *x);
/* `stored` is a load, or empty. */
void lazy_mark_from_search(struct graph *graph, const struct lazy *stored);
/* For a step that moves or combines the elements of `x` into `stored`. */
void lazy_inherit_search_mark(struct graph *graph, const struct lazy *x, const struct lazy *stored);
/* The integers, with -1 again wherever work such as `rows + 100` has changed the padding. */
const struct lazy *lazy_restore_padding(struct graph *graph, const struct lazy *indices);

/* probes.c: values that the plan depends on */

/* Asks for the value of an integer array with one element, and goes on. */
size_t probe_ask(struct graph *graph, const struct lazy *scalar);
/* Gives up the term being built until the answer is there; the term is then built again. */
int64_t probe_answer(struct graph *graph, size_t probe);
/* Refuses the request if any element of `faults` is true. */
void probe_check(struct graph *graph, const struct lazy *faults, const char *message);
/* How many probes the next round answers. */
size_t probe_round_size(const struct graph *graph);
/* Takes that round's answers from the request. False if it does not have them yet. */
bool probe_take_round(struct graph *graph);

/* groups.c */

/* For each storage, `overwritten` has a bit for each variable that shares its memory. */
void mark_groups(struct graph *graph, const uint64_t *overwritten);

/* placement.c */

/* Makes the plan that gives these results. */
struct plan *place_results(struct graph *graph, const struct lazy *const *results, size_t count,
                           bool is_probe);
