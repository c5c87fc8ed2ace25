/* Prepares the queries that start with a slice: each block sets up one query's state. */
#include "kernels/cuda/search/exact.cuh"
#include "kernels/cuda/search/sample.cuh"

namespace {

constexpr uint32_t JOIN_BATCH = 64;

struct newcomers {
    rows_layout rows;
    const query_state *earlier; /* of a query that has sampled the rows already, or null */
    search_query queries[JOIN_BATCH];
};

/* NaN wins. */
__device__ double greater(double a, double b) {
    return a > b || a != a ? a : b;
}

__device__ double greatest_over_block(double value) {
    return over_block(value, [](double a, double b) { return greater(a, b); });
}

/* Stores the value as the tensor cores will read it, and gives that back. */
__device__ float store_rounded(int format, void *array, int64_t index, float value) {
    if (format == GPUOPS_F32)
        return ((float *)array)[index] =
                   __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fff);
    if (format == GPUOPS_F16)
        return f16_to_float(((uint16_t *)array)[index] = f16_from_float(value));
    if (format == GPUOPS_BF16)
        return bf16_to_float(((uint16_t *)array)[index] = bf16_from_float(value));
    return ((int8_t *)array)[index] = (int8_t)__float2int_rn(value);
}

/* Reads the client's vector once, since it may change. Gives its greatest magnitude, or NaN. */
__device__ double copy_vector(const search_query &query, int64_t width, double *exact) {
    constexpr int IN_FLIGHT = 4;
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
        : query.dtype == GPUOPS_I8   ? load(GPUOPS_I8)
        : query.dtype == GPUOPS_U8   ? load(GPUOPS_U8)
                                     : load(GPUOPS_F64);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * JOIN_THREADS < width) {
                exact[first + i * JOIN_THREADS] = values[i];
                greatest = greater(greatest, fabs(values[i]));
            }
    }
    return greatest_over_block(greatest);
}

/* All the block's threads make each call together, and each keeps to its own columns. */
struct newcomer {
    const rows_layout &rows;
    query_state *state;
    double *exact;
    int metric;
    /* The tensor cores get the target: the query less `pull` times the center. */
    double pull = 0, greatest = 0;
    double square = 0; /* of the query, for cosine */
    bounding terms = {};

    template <typename Action> __device__ void for_own_columns(int64_t end, Action action) const {
#pragma unroll 1
        for (int64_t i = threadIdx.x; i < end; i += JOIN_THREADS)
            action(i);
    }

    __device__ int64_t padded_width() const {
        return rows.padded_bytes / (rows.has_bytes() ? 1 : rows.format == GPUOPS_F32 ? 4 : 2);
    }

    __device__ double target(int64_t i) const {
        return pull ? exact[i] - pull * search_element(rows.format, rows.center(state), i)
                    : exact[i];
    }

    __device__ void take_bits() {
        uint32_t ones = 0;
        for_own_columns(rows.padded_bytes, [&](int64_t i) {
            ones += __popc(((uint8_t *)rows.rounded(state))[i] = i < rows.width ? exact[i] : 0);
        });
        terms.offset = sum_over_block(ones);
    }

    /* By a power of two, so that the squared norm stays in range. */
    __device__ void scale_for_cosine() {
        int exponent = isfinite(greatest) && greatest > 0 ? ilogb(greatest) : 0;
        for_own_columns(rows.width, [&](int64_t i) {
            double scaled = exact[i] = scalbn(exact[i], -exponent);
            square += scaled * scaled;
        });
        square = sum_over_block(square);
        greatest = scalbn(greatest, -exponent);
    }

    /* With x a row and c the center, the pass multiplies x - c by the target. For dot, c times the
     * query is then to be added. For l2 the target is the query less c. For cosine it is the part
     * of the query at right angles to c. Gives the norm of c. */
    __device__ float take_center() {
        double along = 0, center_square = 0, own_square = 0;
        for_own_columns(padded_width(), [&](int64_t i) {
            float wanted = i >= rows.width            ? 0
                           : rows.format == GPUOPS_U8 ? -128
                                                      : sample_column(rows, i).mean;
            double center = store_rounded(rows.format, rows.center(state), i, wanted);
            /* As a u8, those bits are 128. */
            center = rows.format == GPUOPS_U8 ? -center : center;
            double own = i < rows.width ? exact[i] : 0;
            along += center * own;
            center_square += center * center;
            own_square += own * own;
        });
        along = sum_over_block(along);
        center_square = sum_over_block(center_square);
        double norms = sqrt(center_square * sum_over_block(own_square));
        if (metric == GPUOPS_DOT) {
            terms.offset = __double2float_ru(along + norms * (rows.width + 2) * 0x1p-50);
            return sqrt(center_square);
        }
        pull = metric == GPUOPS_L2 ? 1 : along / center_square;
        terms.offset = norms > 0 ? along / norms : 0;
        greatest = 0;
        for_own_columns(rows.width,
                        [&](int64_t i) { greatest = greater(greatest, fabs(target(i))); });
        greatest = greatest_over_block(greatest);
        return sqrt(center_square);
    }

    __device__ bool target_is_i8() const {
        bool fits = true;
        for_own_columns(rows.width, [&](int64_t i) {
            double value = target(i);
            fits &= value >= INT8_MIN && value <= INT8_MAX && value == rint(value);
        });
        return __syncthreads_and(fits);
    }

    /* Scales the target into the range of the rows' format. */
    __device__ void round_target(float error) {
        bool finite = isfinite(greatest);
        int exponent = 0;
        double gain = 1;
        if (finite && greatest > 0 && !(rows.has_bytes() && target_is_i8())) {
            exponent = ilogb(greatest) - (rows.has_bytes()            ? 6
                                          : rows.format == GPUOPS_F16 ? 14
                                                                      : 0);
            gain = rows.has_bytes() ? INT8_MAX / scalbn(greatest, -exponent) : 1;
        }
        double kept = 0, lost = 0;
        for_own_columns(padded_width(), [&](int64_t i) {
            double scaled = i < rows.width ? scalbn(target(i), -exponent) * gain : 0;
            double rest =
                scaled - store_rounded(rows.format, rows.rounded(state), i, finite ? scaled : 0);
            kept += scaled * scaled;
            lost += rest * rest;
        });
        kept = sum_over_block(kept);
        lost = sum_over_block(lost);
        double slack = sqrt(lost) + error * (sqrt(kept) + sqrt(lost));
        double unit = scalbn(1 / gain, exponent);
        terms.slack = finite && abs(exponent) < 126 ? __double2float_ru(slack) : NAN;
        terms.factor = metric == GPUOPS_DOT  ? unit
                       : metric == GPUOPS_L2 ? -2 * unit
                       : square > 0          ? unit * rsqrt(square)
                                             : 0;
        if (metric == GPUOPS_L2)
            terms.offset = __double2float_rd(kept * unit * unit);
    }

    /* Gives its merit in the first warp. */
    __device__ void take_repeated_row(uint32_t number) {
        for_own_columns(rows.padded_bytes, [&](int64_t i) {
            rows.repeated(state)[i] = i < rows.row_bytes ? rows.at(number)[i] : 0;
        });
        __syncthreads();
        if (threadIdx.x < 32)
            terms.repeated_merit = exact_merit(rows, number, exact, metric, square);
    }
};

/* With few enough registers that a block of `bound` can wait beside it. */
__global__ void __launch_bounds__(JOIN_THREADS, 3) join(const __grid_constant__ newcomers all) {
    const rows_layout &rows = all.rows;
    const search_query &query = all.queries[blockIdx.x];
    query_state *state = (query_state *)query.state;
    admit_next_kernel();
    /* No earlier kernel of this queue writes the rows, so this need not wait. */
    bool samples = is_worth_sampling(rows) && !all.earlier;
    uint32_t repeated = samples ? find_repeated_row(rows) : NO_ROW;
    bool is_centered =
        rows.format == GPUOPS_U8 || (samples && !rows.has_bytes() && are_far_from_origin(rows));
    wait_for_last_kernel();
    sample_findings known = all.earlier ? all.earlier->findings : sample_findings{};

    newcomer own = {rows, state, rows.exact(state), query.metric};
    own.greatest = copy_vector(query, rows.width, own.exact);
    if (all.earlier) {
        repeated = known.repeated_row;
        is_centered = known.center_norm > 0;
    }
    /* Every score of a query with a NaN is NaN. */
    own.terms.threshold = isnan(own.greatest) ? UINT64_MAX : 0;
    own.terms.bias = query.bias;
    own.terms.metric = query.metric;
    if (query.metric == GPUOPS_COSINE)
        own.scale_for_cosine();
    sample_findings findings = {.error = rows.error, .repeated_row = repeated};
    if (is_centered) {
        findings.center_norm = own.take_center();
        /* Subtracting the center rounds a row once more. */
        findings.error += rows.format == GPUOPS_F16    ? 0x1.1p-11F
                          : rows.format == GPUOPS_BF16 ? 0x1.1p-8F
                                                       : 0x1p-23F;
    }
    if (rows.format == PACKED_BITS)
        own.take_bits();
    else
        own.round_target(findings.error);
    if (repeated != NO_ROW)
        own.take_repeated_row(repeated);
    own.for_own_columns(query.k, [&](int64_t i) { rows.best(state)[i] = 0; });
    if (!threadIdx.x)
        *state = {.terms = own.terms, .findings = findings, .query = query, .square = own.square};
}

} // namespace

bool search_join_warm_up(error *error) {
    return load_kernels_beside((const void *)join, error);
}

bool search_join(cuda_backend *cuda, const search_slice *slice, const rows_layout &rows,
                 error *error) {
    newcomers all = {.rows = rows};
    for (uint32_t i = 0; i < slice->query_count && !all.earlier; i++)
        if (!slice->queries[i].first)
            all.earlier = (const query_state *)slice->queries[i].state;
    uint32_t count = 0;
    for (uint32_t i = 0; i < slice->query_count; i++) {
        if (slice->queries[i].first)
            all.queries[count++] = slice->queries[i];
        if (count == JOIN_BATCH || (count && i + 1 == slice->query_count)) {
            if (!search_launch(cuda, (const void *)join, count, JOIN_THREADS, 0, &all, error))
                return false;
            count = 0;
        }
    }
    return true;
}
