/* The pass over a slice: an upper bound on the merit of every row for every query.
 *
 * A block streams tiles of rows through shared memory, a chunk of columns at a time, beside the
 * same chunk of every query. Each warp multiplies one group of rows by all the queries, and by
 * itself for the norms. A thread ends up with 8 adjacent rows of every eighth query. */
#include "kernels/cuda/search/tensor.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, TILE_ROWS = WARPS * SEARCH_GROUP;
constexpr int MAX_STAGES = 4;
constexpr int OWN_ROWS = 8;
/* A kernel for no more queries than this leaves registers for other kernels' blocks. */
constexpr int FEW_QUERIES = 64;

/* What is certain about a row's norm. All are 0 for a zero row. */
struct alignas(16) norm_range {
    float above, square_below, inverse_above, inverse_below;
};

struct tables {
    filter filters[SEARCH_BATCH];
    uint32_t ends[SEARCH_BATCH];
    struct {
        norm_range norms[SEARCH_GROUP];
        uint32_t taken[SEARCH_BATCH]; /* a bit for each row that the query takes */
    } of_warp[WARPS];
};
__shared__ tables shared;

__host__ __device__ constexpr uint32_t stage_bytes(uint32_t query_count) {
    return (TILE_ROWS + (query_count + SIDE - 1) / SIDE * SIDE) * CHUNK_BYTES;
}

/* Copies one stage after another, across the ends of tiles. Eight threads share a line. */
template <int QUERIES> struct loader {
    uint32_t tile, end;
    int64_t column = 0;
    const char *queries[QUERIES / 32];

    __device__ loader(const pass &pass, uint32_t begin, uint32_t end) : tile(begin), end(end) {
#pragma unroll
        for (int i = 0; i < QUERIES / 32; i++)
            queries[i] =
                pass.rows.rounded(pass.states[min(i * 32 + threadIdx.x / 8, pass.count - 1)]) +
                threadIdx.x % 8 * 16;
    }

    template <typename Word>
    __device__ void copy_rows(const rows_layout &rows, uint32_t stage) const {
        /* In this order the tensor cores hand each thread adjacent rows. */
        uint32_t line = threadIdx.x / 8;
        uint32_t row = tile + line % 8 / 2 * OWN_ROWS + line / 8 * 2 + line % 2;
#pragma unroll 1
        for (uint32_t i = 0; i < 16 / sizeof(Word); i++) {
            uint32_t byte = (i * 8 + threadIdx.x % 8) * sizeof(Word);
            const char *from = rows.data + row * rows.row_bytes + column + byte;
            int rows_left = column + byte < rows.row_bytes ? end - row : 0;
#pragma unroll
            for (int group = 0; group < WARPS; group++, from += SEARCH_GROUP * rows.row_bytes)
                copy_or_zero<Word>(stage + swizzled(line, byte) +
                                       group * SEARCH_GROUP * CHUNK_BYTES,
                                   from, group * SEARCH_GROUP < rows_left);
        }
    }

    __device__ void fill(const pass &pass, uint32_t stage) {
        if (tile >= end)
            return;
        uint32_t alignment = (uintptr_t)pass.rows.data | pass.rows.row_bytes;
        if (alignment % 16 == 0)
            copy_rows<uint4>(pass.rows, stage);
        else if (alignment % 4 == 0)
            copy_rows<uint32_t>(pass.rows, stage);
        else
            copy_rows<uint16_t>(pass.rows, stage);
        stage += swizzled(threadIdx.x / 8, threadIdx.x % 8 * 16);
#pragma unroll
        for (int i = 0; i < QUERIES / 32; i++)
            if (i * 32 + threadIdx.x / 8 < pass.count)
                copy_or_zero<uint4>(stage + (TILE_ROWS + i * 32) * CHUNK_BYTES, queries[i] + column,
                                    true);
        column += CHUNK_BYTES;
        if (column == pass.rows.padded_bytes) {
            column = 0;
            tile += TILE_ROWS;
        }
    }
};

/* A warp's sums over one tile. The group's rows are in 4 quarters of 8 lines. */
template <int QUERIES> struct products {
    float with_queries[QUERIES / SIDE][4][4];
    float with_rows[4][4];
    uint32_t bits[4]; /* tell a zero row from one whose squares underflow */
};

template <int DTYPE, int QUERIES>
__device__ void accumulate(products<QUERIES> &sums, uint32_t stage, uint32_t query_count) {
    fragment rows[STEPS][2];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            rows[step][i] = load_right(
                stage + (threadIdx.x / 32 * SEARCH_GROUP + i * SIDE) * CHUNK_BYTES, step);
    /* Each block's queries are fetched while the one before is multiplied. */
    fragment queries[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        queries[step] = load_left(stage + TILE_ROWS * CHUNK_BYTES, step);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const fragment &own = rows[step][quarter / 2];
            multiply<DTYPE>(sums.with_rows[quarter], as_left(own), own, quarter % 2);
            sums.bits[quarter] |= own.word[quarter % 2 * 2] | own.word[quarter % 2 * 2 + 1];
        }
    }
#pragma unroll
    for (int block = 0; block < QUERIES / SIDE; block++) {
        bool more = block + 1 < QUERIES / SIDE && (block + 1) * SIDE < query_count;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++)
                multiply<DTYPE>(sums.with_queries[block][quarter], queries[step],
                                rows[step][quarter / 2], quarter % 2);
            if (more)
                queries[step] =
                    load_left(stage + (TILE_ROWS + (block + 1) * SIDE) * CHUNK_BYTES, step);
        }
        if (!more)
            break;
    }
}

template <int DTYPE> __device__ norm_range range_of_norm(const rows_layout &rows, float square) {
    /* Both operands are truncated here. Subnormal ones lose more, but only in absolute terms. */
    float kept = fmaxf(1 - 2 * rows.error, 0);
    float underflow = (float)rows.width * (DTYPE == GPUOPS_F16 ? 0x1p-48F : 0x1p-120F);
    bool overflow = square > 0x1p120F;
    float above = overflow ? INFINITY : __fdividef(square + underflow, kept);
    float below = overflow ? 0 : fmaxf(square * kept - underflow, 0);
    return {.above = __fdividef(1, rsqrtf(above)) + (DTYPE == GPUOPS_F16 ? 0x1p-14F : 0),
            .square_below = below,
            .inverse_above = rsqrtf(below),
            .inverse_below = rsqrtf(above)};
}

/* Each lane sees to one row. Gives a bit for each row that holds no NaN. */
template <int DTYPE, int QUERIES>
__device__ uint32_t find_norms(const rows_layout &rows, const products<QUERIES> &sums,
                               norm_range *norms) {
    uint32_t lane = threadIdx.x % 32, line = lane / OWN_ROWS * 2 + lane % 2, nonzero = 0;
    float square = 0;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        const float *held = sums.with_rows[quarter] + quarter % 2 * 2;
        float diagonal =
            __shfl_sync(ALL_LANES, lane / 4 % 2 ? held[1] : held[0], line * 4 + line / 2);
        uint32_t holders = __ballot_sync(
            ALL_LANES, sums.bits[quarter] & (DTYPE == GPUOPS_F32 ? 0x7fffffff : 0x7fff7fff));
        if (quarter == lane % OWN_ROWS / 2) {
            square = diagonal;
            nonzero = holders >> line * 4 & 0xf;
        }
    }
    norms[lane] = nonzero ? range_of_norm<DTYPE>(rows, square) : norm_range{};
    return __ballot_sync(ALL_LANES, !isnan(square));
}

/* NaN where nothing is known. */
template <int METRIC>
__device__ float bound_merit(const filter &filter, const norm_range &norm, float product) {
    float reach = fmaf(filter.slack, norm.above, product);
    if (METRIC == GPUOPS_DOT)
        return reach * filter.factor;
    if (METRIC == GPUOPS_COSINE)
        return reach * filter.factor * (reach > 0 ? norm.inverse_above : norm.inverse_below);
    float square = __fmaf_rd(filter.factor, reach, __fadd_rd(filter.square, norm.square_below));
    float distance;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(distance) : "f"(fmaxf(square, 0)));
    return distance * (0x1p-20F - 1);
}

/* A bit for each row of the group that the query takes. */
__device__ uint32_t rows_taken(const uint8_t *mask, uint32_t first, uint32_t end) {
    if (first >= end)
        return 0;
    uint32_t count = min(end - first, SEARCH_GROUP), taken = 0;
    if (!mask)
        return ALL_LANES >> (SEARCH_GROUP - count);
    mask += first;
    if (count < SEARCH_GROUP || (uintptr_t)mask % 16) {
#pragma unroll 1
        for (uint32_t i = 0; i < count; i++)
            taken |= (uint32_t)(mask[i] != 0) << i;
        return taken;
    }
    uint4 low = ((const uint4 *)mask)[0], high = ((const uint4 *)mask)[1];
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; i++)
        taken |= (__vsetne4(words[i], 0) * 0x01020408 >> 24) << i * 4;
    return taken;
}

__device__ void prefetch_masks(const pass &pass, uint32_t tile) {
    uint32_t query = threadIdx.x / 2, row = tile + threadIdx.x % 2 * (TILE_ROWS / 2);
    if (query < pass.count && shared.filters[query].mask && row < shared.ends[query])
        prefetch(shared.filters[query].mask + row);
}

/* Four adjacent threads bound a group for one query. `bounds` comes in holding the products. */
__device__ void bound_group(const pass &pass, uint32_t query, uint32_t group, uint32_t taken,
                            const norm_range (&norms)[OWN_ROWS], float (&bounds)[OWN_ROWS]) {
    const filter filter = shared.filters[min(query, pass.count - 1)];
    auto apply = [&](auto bound) {
#pragma unroll
        for (int row = 0; row < OWN_ROWS; row++)
            bounds[row] = bound(filter, norms[row], bounds[row]);
    };
    filter.metric == GPUOPS_DOT      ? apply(bound_merit<GPUOPS_DOT>)
    : filter.metric == GPUOPS_COSINE ? apply(bound_merit<GPUOPS_COSINE>)
                                     : apply(bound_merit<GPUOPS_L2>);
    uint32_t part = threadIdx.x % 4;
    float peak = NAN;
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
        /* fminf and fmaxf pass over a NaN. */
        bounds[row] = taken >> part * OWN_ROWS & 1 << row ? fminf(bounds[row], INFINITY) : NAN;
        peak = fmaxf(peak, bounds[row]);
    }
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
    uint32_t rank = search_rank(fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2)));
    uint32_t place = query * pass.groups + group;
    if (query < pass.count && part == 0)
        pass.peaks[place] = rank;
    if (rank && rank >= filter.threshold >> 32) {
        float4 *to = (float4 *)(pass.bounds + place * SEARCH_GROUP + part * OWN_ROWS);
        to[0] = {bounds[0], bounds[1], bounds[2], bounds[3]};
        to[1] = {bounds[4], bounds[5], bounds[6], bounds[7]};
    }
}

/* The loops stay rolled: run once for each tile, long code would wait for its instructions. */
template <int DTYPE, int QUERIES>
__device__ void write_bounds(const pass &pass, products<QUERIES> &sums, uint32_t first_row) {
    auto &table = shared.of_warp[threadIdx.x / 32];
    uint32_t lane = threadIdx.x % 32, group = (first_row - pass.begin) / SEARCH_GROUP;
    uint32_t without_nan = find_norms<DTYPE>(pass.rows, sums, table.norms);
#pragma unroll 1
    for (uint32_t query = lane; query < QUERIES; query += 32)
        table.taken[query] = query < pass.count ? rows_taken(shared.filters[query].mask, first_row,
                                                             shared.ends[query]) &
                                                      without_nan
                                                : 0;
    __syncwarp();
    norm_range norms[OWN_ROWS];
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++)
        norms[row] = table.norms[lane % 4 * OWN_ROWS + row];

#pragma unroll 1
    for (uint32_t first = 0; first < pass.count; first += SIDE) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t query = first + half * 8 + lane / 4;
            float bounds[OWN_ROWS];
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++)
                bounds[row] = sums.with_queries[0][row / 2][half * 2 + row % 2];
            bound_group(pass, query, group, table.taken[query], norms, bounds);
        }
        /* Registers have no index, so the next block moves to the front. */
#pragma unroll
        for (int i = 0; i < QUERIES - SIDE; i++)
            sums.with_queries[i / 16][i / 4 % 4][i % 4] =
                sums.with_queries[i / 16 + 1][i / 4 % 4][i % 4];
    }
}

/* Its dynamic shared memory is a ring of stages. */
template <int DTYPE, int QUERIES>
__global__ void __maxnreg__(QUERIES == FEW_QUERIES ? 168 : 255)
    bound(const __grid_constant__ pass pass) {
    extern __shared__ __align__(CHUNK_BYTES) char stages[];
    uint32_t ring = __cvta_generic_to_shared(stages), ring_bytes, each = stage_bytes(pass.count);
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(ring_bytes));
    int ahead = ring_bytes / each - 1;
    auto boundary = [&](uint32_t block) {
        return min(pass.begin + block * pass.groups / gridDim.x * SEARCH_GROUP, pass.end);
    };
    uint32_t tile = boundary(blockIdx.x), end = boundary(blockIdx.x + 1);
    loader<QUERIES> loader(pass, tile, end);
    if (threadIdx.x < pass.count)
        shared.ends[threadIdx.x] = pass.ends[threadIdx.x];
    const char *own_filter =
        (const char *)&pass.states[min(threadIdx.x / 2, pass.count - 1)]->filter;
    wait_for_last_kernel();
    static_assert(sizeof shared.filters == THREADS * 16);
    copy_or_zero<uint4>(__cvta_generic_to_shared(shared.filters) + threadIdx.x * 16,
                        own_filter + threadIdx.x % 2 * 16, true);

    /* Fills one stage, and gives the next: the oldest. */
    uint32_t filling = 0;
    auto fill = [&] {
        loader.fill(pass, ring + filling);
        close_batch_of_copies();
        filling = filling + each == ring_bytes ? 0 : filling + each;
        return ring + filling;
    };
#pragma unroll 1
    for (int i = 0; i < ahead; i++)
        fill();

    for (; tile < end; tile += TILE_ROWS) {
        products<QUERIES> sums = {};
#pragma unroll 1
        for (uint32_t chunk = 0; chunk < (uint32_t)(pass.rows.padded_bytes / CHUNK_BYTES);
             chunk++) {
            wait_for_copies(ahead - 1);
            __syncthreads();
            uint32_t stage = fill();
            if (!ahead) {
                wait_for_copies(0);
                __syncthreads();
            }
            if (chunk == 0)
                prefetch_masks(pass, tile);
            accumulate<DTYPE>(sums, stage, pass.count);
        }
        if (tile + TILE_ROWS >= end)
            admit_next_kernel();
        /* The shuffle tells the compiler that a warp stays together. */
        uint32_t first_row = __shfl_sync(ALL_LANES, tile + threadIdx.x / 32 * SEARCH_GROUP, 0);
        if (first_row < end)
            write_bounds<DTYPE>(pass, sums, first_row);
    }
}

template <int QUERIES> const void *kernel_of(int dtype) {
    return dtype == GPUOPS_F16    ? (const void *)bound<GPUOPS_F16, QUERIES>
           : dtype == GPUOPS_BF16 ? (const void *)bound<GPUOPS_BF16, QUERIES>
                                  : (const void *)bound<GPUOPS_F32, QUERIES>;
}

const void *kernel_for(int dtype, uint32_t query_count) {
    return query_count <= FEW_QUERIES ? kernel_of<FEW_QUERIES>(dtype)
                                      : kernel_of<SEARCH_BATCH>(dtype);
}

uint32_t room_for_stages(const cuda_backend *cuda) {
    return cuda->properties.sharedMemPerBlockOptin - round_up(sizeof(tables), CHUNK_BYTES);
}

} // namespace

bool search_bound_warm_up(cuda_backend *cuda, error *error) {
    for (int dtype = GPUOPS_F16; dtype <= GPUOPS_F32; dtype++)
        for (uint32_t count = FEW_QUERIES; count <= SEARCH_BATCH; count *= 2)
            if (!runtime_ok(cudaFuncSetAttribute(kernel_for(dtype, count),
                                                 cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                 room_for_stages(cuda)),
                            "load the search kernels", error))
                return false;
    return load_kernels_beside(kernel_for(GPUOPS_F16, 1), error);
}

uint32_t search_bound_wave(const cuda_backend *cuda) {
    return search_blocks(cuda) * TILE_ROWS;
}

bool search_bound(cuda_backend *cuda, const pass &pass, error *error) {
    uint32_t each = stage_bytes(pass.count), stages = MIN(room_for_stages(cuda) / each, MAX_STAGES);
    uint32_t blocks = MIN(pass.groups, search_blocks(cuda));
    return search_launch(cuda, kernel_for(pass.rows.dtype, pass.count), blocks, THREADS,
                         stages * each, &pass, error);
}
