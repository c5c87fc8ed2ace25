/* Search on the CPU: every row is scored directly, and each query keeps its best keys in a heap. */
#include "kernels/search.h"

#include "kernels/cpu/cpu.h"

#include <sched.h>
#include <stdatomic.h>

enum {
    /* A block of rows, as f64, stays in the L1 cache while every query passes over it. */
    BLOCK_ROWS = 8,
    BLOCK_COLUMNS = 384,
    SIMD_WIDTH = 16,
};

/* A query's state. After the heap comes the query: as f64, padded with zeroes to whole vectors,
 * or as its bits. */
struct query_state {
    atomic_flag busy;
    _Atomic uint64_t threshold;
    double square;
    uint64_t heap[]; /* the least key first */
};

struct task {
    struct search_slice slice;
    uint32_t part_rows;
};

struct block {
    double elements[BLOCK_ROWS][BLOCK_COLUMNS];
    double squares[BLOCK_ROWS];
    double sums[SEARCH_BATCH][BLOCK_ROWS];
    uint8_t taken[SEARCH_BATCH]; /* a bit for each row */
};

static double *vector_of(const struct search_query *query) {
    return (double *)(((struct query_state *)query->state)->heap + query->k);
}

static uint64_t state_bytes(const struct search_rows *rows, uint32_t k) {
    return round_up(sizeof(struct query_state) + (k + round_up(rows->width, SIMD_WIDTH)) * 8, 64);
}

/* Fills `to` up to a whole number of vectors. */
VECTORISED static void widen(int dtype, const void *from, int64_t first, int64_t count,
                             double *restrict to) {
#define WIDEN(constant)                     \
    if (dtype == (constant))                \
        for (int64_t i = 0; i < count; i++) \
            to[i] = search_element(constant, from, first + i);
    WIDEN(GPUOPS_I8)
    WIDEN(GPUOPS_U8)
    WIDEN(GPUOPS_F16)
    WIDEN(GPUOPS_BF16)
    WIDEN(GPUOPS_F32)
    WIDEN(GPUOPS_F64)
#undef WIDEN
    for (int64_t i = count; i % SIMD_WIDTH; i++)
        to[i] = 0;
}

/* Of products, or of squared differences. */
VECTORISED static double sum_over(const double *a, const double *b, int64_t count,
                                  bool differences) {
    typedef double four __attribute__((vector_size(32), aligned(8), may_alias));
    four sums[SIMD_WIDTH / 4] = {0};
    for (int64_t first = 0; first < count; first += SIMD_WIDTH)
        for (int i = 0; i < SIMD_WIDTH / 4; i++) {
            four x = ((const four *)(a + first))[i], y = ((const four *)(b + first))[i];
            sums[i] += differences ? (x - y) * (x - y) : x * y;
        }
    four sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

VECTORISED static int64_t count_unequal_bits(const uint8_t *a, const uint8_t *b, int64_t bytes) {
    int64_t count = 0, i = 0;
    for (uint64_t x, y; i + 8 <= bytes; i += 8) {
        memcpy(&x, a + i, sizeof x);
        memcpy(&y, b + i, sizeof y);
        count += __builtin_popcountll(x ^ y);
    }
    for (; i < bytes; i++)
        count += __builtin_popcount(a[i] ^ b[i]);
    return count;
}

/* Sets up the state of a query whose first slice this is. */
static void start_query(const void *arguments, uint64_t part, void *workspace) {
    (void)workspace;
    const struct search_slice *slice = &((const struct task *)arguments)->slice;
    const struct search_query *query = &slice->queries[part];
    if (!query->first)
        return;
    struct query_state *state = query->state;
    int64_t width = slice->rows.width;
    double *vector = vector_of(query);
    memset(state, 0, sizeof *state + query->k * sizeof *state->heap);
    if (slice->rows.are_bits)
        memcpy(vector, query->vector, (size_t)width);
    else
        widen(query->dtype, query->vector, 0, width, vector);
    if (query->metric != GPUOPS_COSINE)
        return;
    /* So that the squared norm of an f64 query stays in range. */
    double greatest = 0;
    for (int64_t i = 0; i < width; i++)
        greatest = fmax(greatest, fabs(vector[i]));
    int exponent = isfinite(greatest) && greatest > 0 ? ilogb(greatest) : 0;
    for (int64_t i = 0; i < width; i++)
        vector[i] = scalbn(vector[i], -exponent);
    state->square = sum_over(vector, vector, width, false);
}

static void replace_least(uint64_t *heap, uint32_t count, uint64_t key) {
    uint32_t hole = 0;
    for (uint32_t child = 1; child < count; hole = child, child = 2 * hole + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= key)
            break;
        heap[hole] = heap[child];
    }
    heap[hole] = key;
}

static void offer(struct query_state *state, uint32_t k, uint64_t key) {
    if (key <= atomic_load_explicit(&state->threshold, memory_order_relaxed))
        return;
    while (atomic_flag_test_and_set_explicit(&state->busy, memory_order_acquire))
        sched_yield();
    if (key > state->heap[0])
        replace_least(state->heap, k, key);
    atomic_store_explicit(&state->threshold, state->heap[0], memory_order_relaxed);
    atomic_flag_clear_explicit(&state->busy, memory_order_release);
}

static bool passes(const struct search_test *test, uint32_t row) {
    uint64_t key = key_load(test->dtype, test->column, row);
    bool is_in = test->has_set ? set_may_have(&test->set, (const uint32_t *)test->set.table, key) &&
                                     set_has(&test->set, key)
                               : key - test->range.low <= test->range.span;
    return is_in != test->is_inverted;
}

static uint8_t filter_block(const struct search_filter *filter, uint32_t first) {
    uint32_t outcomes[SEARCH_MAX_TESTS] = {0};
    for (unsigned i = 0; i < filter->test_count; i++)
        for (uint32_t row = 0; row < BLOCK_ROWS && first + row < filter->end; row++)
            outcomes[i] |= (uint32_t)passes(&filter->tests[i], first + row) << row;
    return (uint8_t)search_combine(filter->truth_table, outcomes);
}

static void compare_bits(const struct search_slice *slice, uint32_t first, struct block *block) {
    const struct search_rows *rows = &slice->rows;
    for (uint32_t i = 0; i < slice->query_count; i++)
        for (uint32_t row = 0; row < BLOCK_ROWS; row++)
            if (block->taken[i] >> row & 1)
                block->sums[i][row] = (double)count_unequal_bits(
                    (const uint8_t *)rows->data + (first + row) * rows->stride,
                    (const uint8_t *)vector_of(&slice->queries[i]), rows->width);
}

static void score_block(const struct search_slice *slice, uint32_t first, struct block *block) {
    const struct search_rows *rows = &slice->rows;
    uint8_t filtered[SEARCH_BATCH];
    for (uint32_t i = 0; i < slice->filter_count; i++)
        filtered[i] = filter_block(&slice->filters[i], first);
    unsigned needed = 0, need_norms = 0;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        const struct search_query *query = &slice->queries[i];
        unsigned taken = first < query->end ? (1U << MIN(query->end - first, BLOCK_ROWS)) - 1 : 0;
        if (query->filter != SEARCH_NO_FILTER)
            taken &= filtered[query->filter];
        block->taken[i] = taken;
        needed |= taken;
        need_norms |= query->metric == GPUOPS_COSINE ? taken : 0;
    }
    memset(block->squares, 0, sizeof block->squares);
    memset(block->sums, 0, slice->query_count * sizeof *block->sums);
    if (rows->are_bits) {
        compare_bits(slice, first, block);
        return;
    }
    for (int64_t column = 0; needed && column < rows->width; column += BLOCK_COLUMNS) {
        int64_t count = MIN(rows->width - column, BLOCK_COLUMNS);
        for (uint32_t row = 0; row < BLOCK_ROWS; row++) {
            double *elements = block->elements[row];
            if (needed >> row & 1)
                widen(rows->dtype, rows->data, (first + row) * rows->stride + column, count,
                      elements);
            if (need_norms >> row & 1)
                block->squares[row] += sum_over(elements, elements, count, false);
        }
        for (uint32_t i = 0; i < slice->query_count; i++) {
            const struct search_query *query = &slice->queries[i];
            for (uint32_t row = 0; row < BLOCK_ROWS; row++)
                if (block->taken[i] >> row & 1)
                    block->sums[i][row] += sum_over(block->elements[row], vector_of(query) + column,
                                                    count, query->metric == GPUOPS_L2);
        }
    }
}

static void search_part(const void *arguments, uint64_t part, void *workspace) {
    const struct task *task = arguments;
    const struct search_slice *slice = &task->slice;
    struct block *block = workspace;
    uint64_t begin = slice->begin + part * task->part_rows;
    uint64_t end = MIN(begin + task->part_rows, slice->end);
    for (uint32_t first = begin; first < end; first += BLOCK_ROWS) {
        score_block(slice, first, block);
        for (uint32_t i = 0; i < slice->query_count; i++) {
            const struct search_query *query = &slice->queries[i];
            struct query_state *state = query->state;
            for (uint32_t row = 0; row < BLOCK_ROWS; row++) {
                if (!(block->taken[i] >> row & 1))
                    continue;
                float merit = search_merit(query->metric, block->sums[i][row], block->squares[row],
                                           state->square);
                if (query->bias)
                    merit = search_add_bias(query->metric, merit, query->bias[first + row]);
                offer(state, query->k, search_key(search_rank(merit), first + row));
            }
        }
    }
}

/* Writes the results of a query whose last slice this is. */
static void finish_query(const void *arguments, uint64_t part, void *workspace) {
    (void)workspace;
    const struct search_query *query = &((const struct task *)arguments)->slice.queries[part];
    if (!query->last)
        return;
    uint64_t *heap = ((struct query_state *)query->state)->heap;
    for (uint32_t left = query->k; left--;) {
        search_write_result(query, left, heap[0]);
        replace_least(heap, left, heap[left]);
    }
}

/* One worker's time for a row, roughly. */
static uint64_t row_ns(const struct search_rows *rows, uint32_t query_count) {
    return (uint64_t)rows->width * (query_count + 4) / 8 + 10ULL * query_count;
}

static uint32_t slice_rows(struct backend *backend, const struct search_rows *rows,
                           uint32_t query_count, bool is_thorough, uint64_t *ns) {
    (void)is_thorough;
    uint64_t workers = cpu_worker_count(backend), each = row_ns(rows, query_count);
    uint64_t length = round_up(*ns * workers / each + 1, SEARCH_GROUP);
    *ns = length * each / workers;
    return (uint32_t)length;
}

static bool launch(struct backend *backend, const struct search_slice *slice, struct error *error) {
    struct task task = {
        *slice, round_up(PART_NS / row_ns(&slice->rows, slice->query_count) + 1, BLOCK_ROWS)};
    uint64_t parts = divide_up(slice->end - slice->begin, task.part_rows);
    bool any_first = false, any_last = false;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        any_first |= slice->queries[i].first;
        any_last |= slice->queries[i].last;
    }
    return (!any_first || cpu_submit(backend, QUEUE_SEARCH, start_query, slice->query_count, &task,
                                     sizeof task, error)) &&
           cpu_submit(backend, QUEUE_SEARCH, search_part, parts, &task, sizeof task, error) &&
           (!any_last || cpu_submit(backend, QUEUE_SEARCH, finish_query, slice->query_count, &task,
                                    sizeof task, error));
}

const struct search_ops cpu_search_ops = {.shared_slice_ns = SLICE_NS,
                                          .state_bytes = state_bytes,
                                          .slice_rows = slice_rows,
                                          .launch = launch};
