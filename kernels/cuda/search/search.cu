/* Search on the GPU: the length of a slice, its launches, and the kernel that prepares queries. */
#include "kernels/cuda/search/search.cuh"

namespace {

constexpr int JOIN_THREADS = 256;
/* As many as fit in a kernel's parameters. */
constexpr uint32_t JOIN_BATCH = 48;

/* One for the device, since its slices run one after another. */
struct workspace {
    float bounds[MAX_BOUNDS];
    uint32_t peaks[MAX_BOUNDS / SEARCH_GROUP];
    uint64_t lists[MAX_SPLIT_QUERIES * MAX_SPLIT_KEYS];
} * work;

bool launches_may_overlap;

struct newcomers {
    rows_layout rows;
    search_query queries[JOIN_BATCH];
};

template <typename Combine> __device__ double over_block(double value, Combine combine) {
    __shared__ double of_warp[JOIN_THREADS / 32];
    for (int distance = 16; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    __syncthreads();
    of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < JOIN_THREADS / 32; warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

/* Stores the value as the tensor cores will read it, and gives that back. */
__device__ float store_rounded(int dtype, void *array, int64_t index, float value) {
    if (dtype == GPUOPS_F32)
        return ((float *)array)[index] =
                   __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fff);
    ((uint16_t *)array)[index] =
        dtype == GPUOPS_F16 ? f16_from_float(value) : bf16_from_float(value);
    return scalar_load(dtype, array, index).f;
}

/* Reads the client's vector once, since it may change. Gives its greatest magnitude, or NaN. */
__device__ double copy_vector(const search_query &query, int64_t width, double *exact) {
    constexpr int IN_FLIGHT = 4;
    auto greater = [](double a, double b) { return a > b || a != a ? a : b; };
    double greatest = 0;
    for (int64_t first = threadIdx.x; first < width; first += IN_FLIGHT * JOIN_THREADS) {
        double values[IN_FLIGHT];
        auto load = [&](int dtype) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                values[i] =
                    search_element(dtype, query.vector, min(first + i * JOIN_THREADS, width - 1));
        };
        /* With the dtype a constant, the loads cross the bus together. */
        query.dtype == GPUOPS_F16    ? load(GPUOPS_F16)
        : query.dtype == GPUOPS_BF16 ? load(GPUOPS_BF16)
        : query.dtype == GPUOPS_F32  ? load(GPUOPS_F32)
                                     : load(GPUOPS_F64);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * JOIN_THREADS < width) {
                exact[first + i * JOIN_THREADS] = values[i];
                greatest = greater(greatest, fabs(values[i]));
            }
    }
    return over_block(greatest, greater);
}

__global__ void __launch_bounds__(JOIN_THREADS) join(const __grid_constant__ newcomers all) {
    const rows_layout &rows = all.rows;
    const search_query &query = all.queries[blockIdx.x];
    query_state *state = (query_state *)query.state;
    double *exact = rows.exact(state);
    wait_for_last_kernel();
    admit_next_kernel();

    /* A power of two brings the query into the range of the rows' dtype. */
    double greatest = copy_vector(query, rows.width, exact);
    bool finite = isfinite(greatest);
    int exponent =
        finite && greatest > 0 ? ilogb(greatest) - (rows.dtype == GPUOPS_F16 ? 14 : 0) : 0;
    double square = 0, lost = 0;
    int64_t padded_width = rows.padded_bytes / (rows.dtype == GPUOPS_F32 ? 4 : 2);
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < padded_width; i += JOIN_THREADS) {
        double scaled = i < rows.width ? scalbn(exact[i], -exponent) : 0;
        double rest =
            scaled - store_rounded(rows.dtype, rows.rounded(state), i, finite ? scaled : 0);
        square += scaled * scaled;
        lost += rest * rest;
        if (query.metric == GPUOPS_COSINE && i < rows.width)
            exact[i] = scaled;
    }
    auto add = [](double a, double b) { return a + b; };
    square = over_block(square, add);
    lost = over_block(lost, add);

#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < query.k; i += JOIN_THREADS)
        rows.best(state)[i] = 0;
    if (threadIdx.x)
        return;
    bool boundable = finite && (query.metric == GPUOPS_COSINE || abs(exponent) < 126);
    double slack = sqrt(lost) + rows.error * (sqrt(square) + sqrt(lost));
    float factor = query.metric == GPUOPS_DOT  ? scalbnf(1, exponent)
                   : query.metric == GPUOPS_L2 ? scalbnf(-2, exponent)
                   : square > 0                ? (float)rsqrt(square)
                                               : 0;
    *state = {.filter = {.mask = (const uint8_t *)query.bias,
                         /* Every score of a query with a NaN is NaN. */
                         .threshold = isnan(greatest) ? UINT64_MAX : 0,
                         .slack = boundable ? __double2float_ru(slack) : NAN,
                         .factor = factor,
                         .square = __double2float_rd(scalbn(square, 2 * exponent)),
                         .metric = query.metric},
              .scores = query.scores,
              .found = (int64_t *)query.found,
              .square = square,
              .k = query.k};
}

rows_layout layout_of(const search_rows *rows) {
    int64_t row_bytes = rows->width * (int64_t)dtype_size(rows->dtype);
    /* Tensor cores truncate each term of a sum to 24 bits, and an f32 operand to 11. This is about
     * twice the first loss, which leaves room for the f32 arithmetic on a bound. */
    float error = (float)(rows->width + 32) * 0x1p-22F + (rows->dtype == GPUOPS_F32 ? 0x1p-10F : 0);
    return {.data = (const char *)rows->data,
            .width = rows->width,
            .row_bytes = row_bytes,
            .padded_bytes = (int64_t)round_up(row_bytes, CHUNK_BYTES),
            .dtype = rows->dtype,
            .error = error};
}

uint64_t state_bytes(const search_rows *rows, uint32_t k) {
    return round_up(sizeof(query_state) + layout_of(rows).padded_bytes + (rows->width + k) * 8, 16);
}

uint32_t slice_rows(backend *backend, const search_rows *rows, uint32_t query_count, bool,
                    uint64_t *ns) {
    cuda_backend *cuda = cuda_of(backend);
    uint64_t wave = search_bound_wave(cuda), bytes = wave * layout_of(rows).padded_bytes;
    uint64_t wave_ns = estimate_ns(cuda, bytes, 0) - estimate_ns(cuda, 0, 0) + 1;
    uint64_t waves = (*ns + wave_ns / 2) / wave_ns, room = MAX_BOUNDS / query_count;
    /* Whole waves, unless the rows are so wide that one would hold up everybody. */
    uint64_t length = wave_ns > SLICE_NS ? wave * SLICE_NS / wave_ns : wave * MAX(waves, 1);
    if (length > room)
        length = room < wave ? room : room / wave * wave;
    length = MAX(length / SEARCH_GROUP, 1) * SEARCH_GROUP;
    *ns = length * wave_ns / wave;
    return (uint32_t)length;
}

bool join_newcomers(cuda_backend *cuda, const search_slice *slice, const rows_layout &rows,
                    error *error) {
    newcomers all = {.rows = rows};
    uint32_t count = 0;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        const search_query &query = slice->queries[i];
        if (query.bias || query.ids || slice->rows.stride != rows.width ||
            !dtype_is_float(slice->rows.dtype))
            return fail(error, GPUOPS_UNSUPPORTED, "the GPU has no kernel for this search");
        if (query.first) {
            all.queries[count] = query;
            if (query.filter != SEARCH_NO_FILTER)
                all.queries[count].bias =
                    (const float *)slice->filters[query.filter].tests[0].column;
            count++;
        }
        if (count == JOIN_BATCH || (count && i + 1 == slice->query_count)) {
            if (!search_launch(cuda, (const void *)join, count, JOIN_THREADS, 0, &all, error))
                return false;
            count = 0;
        }
    }
    return true;
}

bool launch_slice(backend *backend, const search_slice *slice, error *error) {
    cuda_backend *cuda = cuda_of(backend);
    pass pass = {.rows = layout_of(&slice->rows),
                 .begin = slice->begin,
                 .end = slice->end,
                 .groups = (uint32_t)divide_up(slice->end - slice->begin, SEARCH_GROUP),
                 .count = slice->query_count,
                 .peaks = work->peaks,
                 .bounds = work->bounds,
                 .lists = work->lists};
    uint32_t greatest_k = 1;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        const search_query &query = slice->queries[i];
        pass.states[i] = (query_state *)query.state;
        pass.ends[i] = query.end;
        pass.last[i] = query.last;
        greatest_k = MAX(greatest_k, query.k);
    }
    return join_newcomers(cuda, slice, pass.rows, error) && search_bound(cuda, pass, error) &&
           search_select(cuda, pass, greatest_k, error);
}

} // namespace

bool search_launch(cuda_backend *cuda, const void *kernel, dim3 grid, unsigned threads,
                   size_t shared_bytes, const void *parameter, error *error) {
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {
        grid, threads, shared_bytes, cuda->streams[QUEUE_SEARCH], &overlap, launches_may_overlap};
    return runtime_ok(cudaLaunchKernelExC(&config, kernel, (void **)&parameter), "launch a search",
                      error);
}

bool search_warm_up(cuda_backend *cuda, error *error) {
    cudaFuncAttributes compiled;
    if (!load_kernels_beside((const void *)join, error) || !search_bound_warm_up(cuda, error) ||
        !search_select_warm_up(error) ||
        !runtime_ok(cudaFuncGetAttributes(&compiled, join), "load the search kernels", error))
        return false;
    launches_may_overlap = compiled.ptxVersion >= 90;
    return work ||
           runtime_ok(cudaMalloc((void **)&work, sizeof *work), "make room for searches", error);
}

const search_ops cuda_search_ops = {.shared_slice_ns = 95 * MICROSECOND,
                                    .state_bytes = state_bytes,
                                    .slice_rows = slice_rows,
                                    .launch = launch_slice};
