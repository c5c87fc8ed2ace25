/* Search on the GPU: the length of a slice, and its launches. */
#include "kernels/cuda/search/search.cuh"

namespace {

/* The least time for a slice of a thorough pass, if all its rows must be scored. */
constexpr uint64_t THOROUGH_SLICE_NS = 250 * MICROSECOND;
/* The kernels of two slices overlap, while the later one zeroes the counts of a third. */
constexpr unsigned COUNT_COPIES = 3;

/* One for the device, since its slices run one after another. */
struct workspace {
    float bounds[MAX_BOUNDS];
    uint32_t peaks[MAX_BOUNDS / SEARCH_GROUP], taken[MAX_BOUNDS / SEARCH_GROUP];
    uint64_t lists[MAX_SPLIT_QUERIES * MAX_SPLIT_KEYS];
    uint32_t counts[COUNT_COPIES][SEARCH_BATCH];
} * work;

unsigned counts_in_use;

rows_layout layout_of(const search_rows *rows) {
    int64_t size = (int64_t)dtype_size(rows->dtype), row_bytes = rows->width * size;
    /* Tensor cores truncate each term of a sum to 24 bits, and an f32 operand to 11. This is about
     * twice the first loss, which leaves room for the f32 arithmetic on a bound. Sums of bytes are
     * exact, and need that room alone. */
    float error =
        size == 1 ? 0x1p-18F : (float)(rows->width + 32) * 0x1p-22F + (size == 4 ? 0x1p-10F : 0);
    return {.data = (const char *)rows->data,
            .width = rows->width,
            .row_bytes = row_bytes,
            .stride_bytes = rows->stride * size,
            .padded_bytes = (int64_t)round_up(row_bytes, CHUNK_BYTES),
            .common = rows->common,
            .format = rows->are_bits ? PACKED_BITS : rows->dtype,
            .error = error};
}

uint64_t state_bytes(const search_rows *rows, uint32_t k) {
    return round_up(sizeof(query_state) + 3 * layout_of(rows).padded_bytes + (rows->width + k) * 8,
                    16);
}

/* To read a wave of rows, or if they are narrow, to write their bounds. */
uint64_t wave_ns(const cuda_backend *cuda, const rows_layout &rows, uint32_t query_count) {
    uint64_t bytes = search_bound_wave(cuda) * rows.padded_bytes;
    return MAX(estimate_ns(cuda, bytes, 0) - estimate_ns(cuda, 0, 0) + 1, 500 + 40 * query_count);
}

/* For a block of select to find a row and score it. */
uint64_t scoring_ns(const cuda_backend *cuda, const rows_layout &rows) {
    return 60 + rows.width * cuda->f64_cost / 48;
}

uint32_t slice_rows(backend *backend, const search_rows *given, uint32_t query_count,
                    bool is_thorough, uint64_t *ns) {
    cuda_backend *cuda = cuda_of(backend);
    rows_layout rows = layout_of(given);
    uint64_t wave = search_bound_wave(cuda), each_ns = wave_ns(cuda, rows, query_count);
    if (is_thorough) {
        wave = SEARCH_GROUP * search_select_shares(cuda, query_count);
        each_ns = SEARCH_GROUP * scoring_ns(cuda, rows);
        *ns = MAX(*ns, THOROUGH_SLICE_NS);
    }
    uint64_t waves = (*ns + each_ns / 2) / each_ns, room = MAX_BOUNDS / query_count;
    /* Whole waves, unless the rows are so wide that one would hold up everybody. */
    uint64_t length = each_ns > SLICE_NS ? wave * SLICE_NS / each_ns : wave * MAX(waves, 1);
    if (length > room)
        length = room < wave ? room : room / wave * wave;
    length = MAX(length / SEARCH_GROUP, 1) * SEARCH_GROUP;
    *ns = length * each_ns / wave;
    return (uint32_t)length;
}

bool launch_slice(backend *backend, const search_slice *slice, error *error) {
    cuda_backend *cuda = cuda_of(backend);
    counts_in_use = (counts_in_use + (slice->filter_count != 0)) % COUNT_COPIES;
    pass pass = {.rows = layout_of(&slice->rows),
                 .begin = slice->begin,
                 .end = slice->end,
                 .groups = (uint32_t)divide_up(slice->end - slice->begin, SEARCH_GROUP),
                 .count = slice->query_count,
                 .filter_count = slice->filter_count,
                 .taken = work->taken,
                 .counts = work->counts[counts_in_use],
                 .peaks = work->peaks,
                 .bounds = work->bounds,
                 .lists = work->lists};
    uint32_t greatest_k = 1;
    bool all_have_filters = true;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        const search_query &query = slice->queries[i];
        pass.states[i] = (query_state *)query.state;
        pass.ends[i] = query.end;
        pass.filters[i] = query.filter;
        pass.last[i] = query.last;
        pass.has_biases |= query.bias != nullptr;
        greatest_k = MAX(greatest_k, query.k);
        all_have_filters &= query.filter != SEARCH_NO_FILTER;
    }
    /* A block is worth its launch for many groups, or for one whose rows may all be scored. */
    uint32_t shares = MIN(search_select_shares(cuda, pass.count), MAX_SPLIT_KEYS / greatest_k);
    shares = MAX(MIN(shares, pass.groups / (slice->queries[0].report ? 64 : 1)), 1);
    if (all_have_filters) {
        uint64_t reading_ns = wave_ns(cuda, pass.rows, pass.count) * (pass.end - pass.begin) /
                              search_bound_wave(cuda);
        pass.sparse_limit = (uint32_t)(shares * reading_ns / 3 / scoring_ns(cuda, pass.rows));
    }
    return search_join(cuda, slice, pass.rows, error) &&
           search_filter_rows(cuda, pass, slice->filters,
                              work->counts[(counts_in_use + 1) % COUNT_COPIES], error) &&
           search_bound(cuda, pass, error) && search_select(cuda, pass, shares, error);
}

} // namespace

bool search_launch(cuda_backend *cuda, const void *kernel, dim3 grid, unsigned threads,
                   size_t shared_bytes, const void *parameter, error *error) {
    return launch_overlapping(cuda, {grid, threads, shared_bytes, cuda->streams[QUEUE_SEARCH]},
                              kernel, (void **)&parameter, error);
}

bool search_warm_up(cuda_backend *cuda, error *error) {
    if (!search_filter_warm_up(error) || !search_join_warm_up(error) ||
        !search_bound_warm_up(cuda, error) || !search_select_warm_up(error))
        return false;
    return (work || runtime_ok(cudaMalloc((void **)&work, sizeof *work), "make room for searches",
                               error)) &&
           runtime_ok(
               cudaMemsetAsync(work->counts, 0, sizeof work->counts, cuda->streams[QUEUE_SEARCH]),
               "clear device memory", error);
}

const search_ops cuda_search_ops = {.shared_slice_ns = 95 * MICROSECOND,
                                    .state_bytes = state_bytes,
                                    .slice_rows = slice_rows,
                                    .launch = launch_slice};
