/* Sort and topk, on unsigned keys that have the order asked for.
 *
 * A row is cut into segments, each sorted in a worker's cache into a list of its first k items.
 * Rounds of merging then double the span of the row that a list stands for. */
#include "kernels/cpu/family.h"
#include "kernels/scalar.h"

#include <string.h>

enum {
    INPUT,
    VALUES,
    INDICES,
    SEGMENT = 1 << 14,
    /* Up to this many items are kept by insertion. */
    FEW = 48,
};

struct item {
    uint64_t key;
    int64_t index;
};

_Static_assert(sizeof(struct item) * 2 * SEGMENT <= WORKSPACE_BYTES, "a segment and its spare");

static int64_t kept_count(const struct step *step) {
    return step->kind == STEP_SORT ? step->order.length : step->order.k;
}

static int unsigned_dtype(size_t size) {
    return size == 1 ? GPUOPS_U8 : size == 2 ? GPUOPS_U16 : size == 4 ? GPUOPS_U32 : GPUOPS_U64;
}

static void load_items(const struct run *run, int64_t row, int64_t first, int64_t count,
                       struct item *items) {
    const struct order_step *order = &run->step->order;
    gpuops_dtype dtype = order->input.dtype;
    size_t size = dtype_size(dtype);
    uint64_t all = size == 8 ? UINT64_MAX : (1ULL << 8 * size) - 1, sign = all / 2 + 1;
    uint64_t flip = run->step->kind == STEP_TOPK && order->descending ? all : 0;
    uint64_t infinity = dtype_infinity_bits(dtype);
    for (int64_t i = 0; i < count; i++) {
        uint64_t key =
            scalar_load(unsigned_dtype(size), run->at[INPUT], row * order->length + first + i).u;
        uint64_t magnitude = key & ~sign, negative = 0 - (uint64_t)(key >= sign);
        if (dtype_is_float(dtype))
            key = magnitude > infinity ? all : sign + ((magnitude ^ negative) - negative);
        else if (dtype_is_signed(dtype))
            key ^= sign;
        else if (dtype == GPUOPS_BOOL)
            key = key != 0;
        items[i] = (struct item){key ^ flip, first + i};
    }
}

static void keep_first_by_insertion(struct item *items, int64_t count, int64_t kept) {
    for (int64_t i = 1; i < count; i++) {
        struct item item = items[i];
        if (i >= kept && item.key >= items[kept - 1].key)
            continue;
        int64_t at = MIN(i, kept - 1);
        for (; at > 0 && item.key < items[at - 1].key; at--)
            items[at] = items[at - 1];
        items[at] = item;
    }
}

/* Gives whichever of the two arrays ends up sorted. */
static struct item *radix_sort(struct item *items, struct item *spare, int64_t count,
                               size_t key_bytes) {
    for (size_t shift = 0; shift < 8 * key_bytes; shift += 8) {
        uint32_t next[256] = {0};
        for (int64_t i = 0; i < count; i++)
            next[items[i].key >> shift & 255]++;
        if (next[items[0].key >> shift & 255] == count)
            continue;
        for (uint32_t digit = 0, start = 0; digit < 256; digit++) {
            uint32_t taken = next[digit];
            next[digit] = start;
            start += taken;
        }
        for (int64_t i = 0; i < count; i++)
            spare[next[items[i].key >> shift & 255]++] = items[i];
        struct item *sorted = spare;
        spare = items;
        items = sorted;
    }
    return items;
}

/* Values come from the input again, because a key keeps neither a zero's sign nor a NaN's bits. */
static void write_items(const struct run *run, int64_t row, int64_t first, int64_t count,
                        const struct item *items) {
    const struct order_step *order = &run->step->order;
    gpuops_dtype dtype = order->input.dtype;
    int64_t out = row * kept_count(run->step) + first;
    int stored = dtype_is_float(dtype) ? unsigned_dtype(dtype_size(dtype)) : (int)dtype;
    for (int64_t i = 0; run->at[INDICES] && i < count; i++)
        ((int64_t *)run->at[INDICES])[out + i] = items[i].index;
    for (int64_t i = 0; run->at[VALUES] && i < count; i++)
        scalar_store(stored, run->at[VALUES], out + i,
                     scalar_load(stored, run->at[INPUT], row * order->length + items[i].index));
}

struct list {
    struct item *items;
    int64_t count;
};

/* What a row's lists take at most, after any round. */
static int64_t row_capacity(const struct step *step) {
    int64_t length = step->order.length;
    return MIN(length, piece_count(length, SEGMENT) * MIN(kept_count(step), SEGMENT));
}

/* List `number` of a row after `merges` rounds, which use each half of the scratch in turn. */
static struct list find_list(const struct run *run, int64_t merges, int64_t row, int64_t number) {
    const struct order_step *order = &run->step->order;
    int64_t span = (int64_t)SEGMENT << merges, kept = MIN(kept_count(run->step), span);
    if (number * span >= order->length)
        return (struct list){run->scratch, 0};
    int64_t start = (merges % 2 * order->rows + row) * row_capacity(run->step) + number * kept;
    return (struct list){(struct item *)run->scratch + start,
                         MIN(kept, piece_size(order->length, span, number))};
}

static void sort_segments(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct order_step *order = &run->step->order;
    int64_t segments = piece_count(order->length, SEGMENT);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t row = unit / segments, segment = unit % segments;
        int64_t count = piece_size(order->length, SEGMENT, segment);
        int64_t kept = MIN(count, kept_count(run->step));
        struct item *items = workspace;
        load_items(run, row, segment * SEGMENT, count, items);
        if (kept <= FEW)
            keep_first_by_insertion(items, count, kept);
        else
            items = radix_sort(items, items + SEGMENT, count, dtype_size(order->input.dtype));
        if (segments == 1)
            write_items(run, row, 0, kept, items);
        else
            memcpy(find_list(run, 0, row, segment).items, items, (size_t)kept * sizeof *items);
    }
}

/* How many of the first `count` merged items come from the left, which wins ties. */
static int64_t count_from_left(struct list left, struct list right, int64_t count) {
    int64_t low = MAX(0, count - right.count), high = MIN(count, left.count);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (left.items[middle].key <= right.items[count - middle - 1].key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void merge_piece(struct list left, struct list right, int64_t first, int64_t count,
                        struct item *merged) {
    int64_t l = count_from_left(left, right, first), r = first - l, i = 0;
    for (; i < count && l < left.count && r < right.count; i++) {
        bool from_left = left.items[l].key <= right.items[r].key;
        merged[i] = *(from_left ? &left.items[l] : &right.items[r]);
        l += from_left;
        r += !from_left;
    }
    for (; i < count && l < left.count; i++)
        merged[i] = left.items[l++];
    for (; i < count && r < right.count; i++)
        merged[i] = right.items[r++];
}

/* A unit is a segment's worth of a merged list, or nothing where that list is cut short at k. */
static void merge_lists(const struct run *run, int64_t first, int64_t end, void *workspace) {
    int64_t segments = piece_count(run->step->order.length, SEGMENT), pieces = 2LL << run->round;
    for (int64_t unit = first; unit < end; unit++) {
        int64_t row = unit / segments, number = unit % segments / pieces;
        int64_t start = unit % segments % pieces * SEGMENT;
        struct list merged = find_list(run, run->round + 1, row, number);
        int64_t count = MIN(SEGMENT, merged.count - start);
        if (count <= 0)
            continue;
        bool is_last_round = pieces >= segments;
        merge_piece(find_list(run, run->round, row, 2 * number),
                    find_list(run, run->round, row, 2 * number + 1), start, count,
                    is_last_round ? workspace : merged.items + start);
        if (is_last_round)
            write_items(run, row, start, count, workspace);
    }
}

struct recipe topk_recipe(const struct step *step) {
    const struct order_step *order = &step->order;
    struct recipe recipe = {0};
    int64_t segments = piece_count(order->length, SEGMENT), kept = MIN(kept_count(step), SEGMENT);
    double item_ns =
        kept <= FEW ? 3 + (double)kept / 4 : 4 + 3 * (double)dtype_size(order->input.dtype);
    add_phase(&recipe, sort_segments, order->rows * segments,
              item_ns * (double)MIN(order->length, SEGMENT) + 20);
    if (segments > 1) {
        add_rounds(&recipe, merge_lists, 64 - __builtin_clzll((uint64_t)segments - 1),
                   order->rows * segments, 6 * (double)kept + 20);
        recipe.scratch_bytes =
            2 * (uint64_t)(order->rows * row_capacity(step)) * sizeof(struct item);
    }
    return recipe;
}

struct recipe sort_recipe(const struct step *step) {
    return topk_recipe(step);
}
