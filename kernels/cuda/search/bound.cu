/* The pass over a slice: an upper bound on the merit of every row for every query.
 *
 * A block streams tiles of rows through shared memory, a chunk of columns at a time, beside the
 * same chunk of every query. Each warp multiplies one group of rows by all the queries, and by
 * itself for the norms. A thread ends up with 8 adjacent rows of every eighth query. */
#include "kernels/cuda/search/ranges.cuh"
#include "kernels/cuda/search/tensor.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, TILE_ROWS = WARPS * SEARCH_GROUP;
constexpr int MAX_STAGES = 4;
constexpr int OWN_ROWS = 8;
/* A kernel for no more queries than this leaves registers for other kernels' blocks. */
constexpr int FEW_QUERIES = 64;

struct tables {
    bounding terms[SEARCH_BATCH];
    struct {
        norm_range norms[SEARCH_GROUP];
        cosine_range cosines[SEARCH_GROUP];
    } of_warp[WARPS];
};
__shared__ tables shared;

__host__ __device__ constexpr uint32_t line_bytes(uint32_t query_count) {
    return (TILE_ROWS + (query_count + SIDE - 1) / SIDE * SIDE) * CHUNK_BYTES;
}

/* After its lines, a tile's last stage has a word for each warp and query, with a bit for each row
 * that the query takes. They come with the stage, since a load would wait behind all the copies. */
__host__ __device__ constexpr uint32_t stage_bytes(uint32_t query_count) {
    return line_bytes(query_count) + WARPS * ((query_count + 31) / 32 * 32) * sizeof(uint32_t);
}

/* The shared address of this warp's words. */
__device__ uint32_t taken_words(uint32_t stage, uint32_t query_count) {
    return stage + line_bytes(query_count) +
           threadIdx.x / 32 * ((query_count + 31) / 32 * 32) * sizeof(uint32_t);
}

/* Copies one stage after another, across the ends of tiles. Eight threads share a line. */
template <int QUERIES, typename Narrowest> struct loader {
    uint32_t tile, end, column = 0;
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
            const char *from = rows.at(row) + (column + byte);
            int rows_left = column + byte < (uint32_t)rows.row_bytes ? end - row : 0;
#pragma unroll
            for (int group = 0; group < WARPS; group++, from += SEARCH_GROUP * rows.stride_bytes)
                copy_or_zero<Word>(stage + swizzled(line, byte) +
                                       group * SEARCH_GROUP * CHUNK_BYTES,
                                   from, group * SEARCH_GROUP < rows_left);
        }
    }

    __device__ void copy_filters(const pass &pass, uint32_t stage) const {
        uint32_t group = (tile - pass.begin) / SEARCH_GROUP + threadIdx.x / 32;
#pragma unroll 1
        for (uint32_t query = threadIdx.x % 32; query < pass.count; query += 32)
            if (uint32_t filter = pass.filters[query];
                filter != SEARCH_NO_FILTER && group < pass.groups)
                copy_or_zero<uint32_t>(taken_words(stage, pass.count) + query * sizeof(uint32_t),
                                       (const char *)(pass.taken + (filter * pass.groups + group)),
                                       true);
    }

    __device__ void fill(const pass &pass, uint32_t stage) {
        if (tile >= end)
            return;
        uint32_t alignment = pass.rows.alignment();
        if (alignment % 16 == 0)
            copy_rows<uint4>(pass.rows, stage);
        else if (alignment % 4 == 0)
            copy_rows<uint32_t>(pass.rows, stage);
        else
            copy_rows<Narrowest>(pass.rows, stage);
        if (pass.filter_count && column + CHUNK_BYTES == (uint32_t)pass.rows.padded_bytes)
            copy_filters(pass, stage);
        stage += swizzled(threadIdx.x / 8, threadIdx.x % 8 * 16);
#pragma unroll
        for (int i = 0; i < QUERIES / 32; i++)
            if (i * 32 + threadIdx.x / 8 < pass.count)
                copy_or_zero<uint4>(stage + (TILE_ROWS + i * 32) * CHUNK_BYTES, queries[i] + column,
                                    true);
        column += CHUNK_BYTES;
        if (column == (uint32_t)pass.rows.padded_bytes) {
            column = 0;
            tile += TILE_ROWS;
        }
    }
};

/* A warp's sums over one tile. The group's rows are in 4 quarters of 8 lines. */
template <int FORMAT, int QUERIES> struct products {
    Sum<FORMAT> with_queries[QUERIES / SIDE][4][4];
    Sum<FORMAT> with_rows[4][4];
    uint32_t bits[4]; /* tell a zero row from one whose squares underflow */
    /* These two are of the line that has the lane's number. */
    Sum<FORMAT> with_center;
    uint32_t unlike_repeated;
};

/* Compares a warp's lines of a stage with the repeated row, and subtracts the center in place. */
template <int FORMAT, int QUERIES>
__device__ void apply_findings(const pass &pass, products<FORMAT, QUERIES> &sums, uint32_t stage,
                               uint32_t chunk, bool has_center, bool has_repeated) {
    const char *center = pass.rows.center(pass.states[0]) + chunk * CHUNK_BYTES;
    const char *repeated = pass.rows.repeated(pass.states[0]) + chunk * CHUNK_BYTES;
#pragma unroll 4
    for (uint32_t byte = 0; byte < CHUNK_BYTES; byte += 16) {
        uint4 *place = (uint4 *)__cvta_shared_to_generic(stage + swizzled(threadIdx.x, byte));
        uint4 own = *place;
        if (has_repeated) {
            uint4 other = *(const uint4 *)(repeated + byte);
            sums.unlike_repeated |=
                (own.x ^ other.x) | (own.y ^ other.y) | (own.z ^ other.z) | (own.w ^ other.w);
        }
        if (has_center) {
            uint4 other = *(const uint4 *)(center + byte);
            auto shift = [&](uint32_t word, uint32_t by) {
                word = subtract<FORMAT>(word, by);
                sums.with_center = add_products<FORMAT>(sums.with_center, word, by);
                return word;
            };
            *place = {shift(own.x, other.x), shift(own.y, other.y), shift(own.z, other.z),
                      shift(own.w, other.w)};
        }
    }
    __syncwarp();
}

template <int FORMAT, int QUERIES>
__device__ void accumulate(products<FORMAT, QUERIES> &sums, uint32_t stage, uint32_t query_count) {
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
            multiply<FORMAT>(sums.with_rows[quarter], as_left(own), own, quarter % 2);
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
                multiply<FORMAT>(sums.with_queries[block][quarter], queries[step],
                                 rows[step][quarter / 2], quarter % 2);
            if (more)
                queries[step] =
                    load_left(stage + (TILE_ROWS + (block + 1) * SIDE) * CHUNK_BYTES, step);
        }
        if (!more)
            break;
    }
}

/* What is known of a group before any query is looked at. A bit for each row. */
struct group_facts {
    uint32_t without_nan, repeated;
};

/* Each lane sees to one row, and writes its ranges into the warp's table. */
template <int FORMAT, int QUERIES>
__device__ group_facts find_norms(const rows_layout &rows, const sample_findings &findings,
                                  const products<FORMAT, QUERIES> &sums) {
    constexpr uint32_t MAGNITUDES = FORMAT <= GPUOPS_U8    ? ALL_LANES
                                    : FORMAT == GPUOPS_F32 ? 0x7fffffff
                                                           : 0x7fff7fff;
    auto &table = shared.of_warp[threadIdx.x / 32];
    uint32_t lane = threadIdx.x % 32, line = lane / OWN_ROWS * 2 + lane % 2;
    uint32_t own_quarter = lane % OWN_ROWS / 2, nonzero = 0;
    float square = 0;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        const Sum<FORMAT> *held = sums.with_rows[quarter] + quarter % 2 * 2;
        float diagonal =
            __shfl_sync(ALL_LANES, lane / 4 % 2 ? held[1] : held[0], line * 4 + line / 2);
        square = quarter == own_quarter ? diagonal : square;
    }
    if constexpr (FORMAT == PACKED_BITS) {
        table.norms[lane] = {.square_below = square};
        return {ALL_LANES, 0};
    } else {
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint32_t holders = __ballot_sync(ALL_LANES, sums.bits[quarter] & MAGNITUDES);
            nonzero = quarter == own_quarter ? holders >> line * 4 & 0xf : nonzero;
        }
        norm_range norm = nonzero ? range_of_norm<FORMAT>(rows, findings, square) : norm_range{};
        if (findings.center_norm > 0) {
            float product = __shfl_sync(ALL_LANES, sums.with_center, own_quarter * 8 + line);
            /* As an i8, the 128 of a u8 center is -128. */
            table.cosines[lane] =
                range_beside_center(findings, FORMAT == GPUOPS_U8 ? -product : product, norm);
        }
        table.norms[lane] = norm;
        group_facts facts = {__ballot_sync(ALL_LANES, !isnan(square)), 0};
        if (findings.repeated_row != NO_ROW)
            facts.repeated = __ballot_sync(
                ALL_LANES, !__shfl_sync(ALL_LANES, sums.unlike_repeated, own_quarter * 8 + line));
        return facts;
    }
}

/* Device memory would be idle while the kernels before this one end. */
__device__ void prefetch_first_rows(const rows_layout &rows, uint32_t begin, uint32_t end) {
    if (uint32_t row = begin + threadIdx.x; row < end)
        for (uint32_t byte = 0; byte < 2 * CHUNK_BYTES && byte < rows.row_bytes;
             byte += CHUNK_BYTES)
            prefetch(rows.at(row) + byte);
}

/* Two threads for each query fetch the tile's biases. */
__device__ void prefetch_biases(const pass &pass, uint32_t tile) {
    uint32_t query = threadIdx.x / 2, half = threadIdx.x % 2;
    if (query >= pass.count)
        return;
    const bounding &terms = shared.terms[query];
    if (terms.bias && (!query || terms.bias != shared.terms[query - 1].bias))
#pragma unroll 1
        for (uint32_t row = tile + half * 16; row < min(tile + TILE_ROWS, terms.end); row += 32)
            prefetch(terms.bias + row);
}

/* Four adjacent threads bound a group for one query. `bounds` comes in holding the products. */
template <int FORMAT>
__device__ void bound_group(const pass &pass, const sample_findings &findings, uint32_t query,
                            uint32_t group, uint32_t taken, uint32_t repeated,
                            const norm_range (&norms)[OWN_ROWS], float (&bounds)[OWN_ROWS]) {
    const auto &table = shared.of_warp[threadIdx.x / 32];
    const bounding terms = shared.terms[min(query, pass.count - 1)];
    uint32_t part = threadIdx.x % 4;
    taken >>= part * OWN_ROWS;
    uint32_t first_row = pass.begin + group * SEARCH_GROUP;
    auto each = [&](auto change) {
#pragma unroll
        for (int row = 0; row < OWN_ROWS; row++)
            bounds[row] = change(row, bounds[row]);
    };
    auto apply = [&](auto bound) {
        each([&](int row, float product) { return bound(terms, norms[row], product); });
    };
    if constexpr (FORMAT == PACKED_BITS) {
        apply(bound_merit<GPUOPS_HAMMING>);
    } else {
        terms.metric == GPUOPS_DOT      ? apply(bound_merit<GPUOPS_DOT>)
        : terms.metric == GPUOPS_COSINE ? apply(bound_merit<GPUOPS_COSINE>)
                                        : apply(bound_merit<GPUOPS_L2>);
        if (findings.center_norm > 0 && terms.metric == GPUOPS_COSINE)
            each([&](int row, float bound) {
                const cosine_range &cosine = table.cosines[part * OWN_ROWS + row];
                return __fmaf_ru(terms.offset, terms.offset > 0 ? cosine.above : cosine.below,
                                 bound);
            });
        if (repeated)
            each([&](int row, float bound) {
                return repeated >> part * OWN_ROWS & 1 << row ? terms.repeated_merit : bound;
            });
    }
    /* Rounding keeps the order of sums, so a bound stays one, and an exact one stays exact. */
    if (terms.bias) {
        const float *bias = terms.bias + (first_row + part * OWN_ROWS);
        /* Otherwise the compiler keeps each row's offset in two registers for the whole tile. */
        asm("" : "+l"(bias));
        float sign = SEARCH_IS_DISTANCE(terms.metric) ? -1.0F : 1.0F;
        if ((uintptr_t)bias % 16 == 0 && first_row + SEARCH_GROUP <= terms.end) {
            float4 low = __ldg((const float4 *)bias), high = __ldg((const float4 *)bias + 1);
            float own[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            each([&](int row, float bound) { return fmaf(sign, own[row], bound); });
        } else {
            each([&](int row, float bound) {
                return fmaf(sign, taken & 1 << row ? __ldg(bias + row) : 0, bound);
            });
        }
    }
    float peak = NAN;
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
        /* fminf and fmaxf pass over a NaN. That of bits is a bias's, whose row never ranks. */
        float bound = FORMAT == PACKED_BITS ? bounds[row] : fminf(bounds[row], INFINITY);
        bounds[row] = taken & 1 << row ? bound : NAN;
        peak = fmaxf(peak, bounds[row]);
    }
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
    uint32_t rank = search_rank(fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2)));
    uint32_t place = query * pass.groups + group;
    if (query < pass.count && part == 0)
        pass.peaks[place] = rank;
    if (search_key(rank, first_row) > terms.threshold) {
        float4 *to = (float4 *)(pass.bounds + place * SEARCH_GROUP + part * OWN_ROWS);
        to[0] = {bounds[0], bounds[1], bounds[2], bounds[3]};
        to[1] = {bounds[4], bounds[5], bounds[6], bounds[7]};
    }
}

/* The loops stay rolled: run once for each tile, long code would wait for its instructions. */
template <int FORMAT, int QUERIES>
__device__ void write_bounds(const pass &pass, bool has_findings, products<FORMAT, QUERIES> &sums,
                             uint32_t first_row, uint32_t stage) {
    auto &table = shared.of_warp[threadIdx.x / 32];
    uint32_t lane = threadIdx.x % 32, group = (first_row - pass.begin) / SEARCH_GROUP;
    const sample_findings findings =
        has_findings ? pass.states[0]->findings : sample_findings{.error = pass.rows.error};
    group_facts facts = find_norms(pass.rows, findings, sums);
    uint32_t *taken = (uint32_t *)__cvta_shared_to_generic(taken_words(stage, pass.count));
#pragma unroll
    for (uint32_t first = 0; first < QUERIES && first < pass.count; first += 32) {
        uint32_t query = first + lane, rows = 0;
        if (const bounding &terms = shared.terms[query]; query < pass.count)
            rows = rows_below(first_row, terms.end) & facts.without_nan &
                   (terms.filter == SEARCH_NO_FILTER ? ALL_LANES : taken[query]);
        taken[query] = rows;
    }
    __syncwarp();
    norm_range norms[OWN_ROWS];
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++)
        norms[row] = table.norms[lane % 4 * OWN_ROWS + row];

#pragma unroll 1
    for (uint32_t first = 0; first < pass.count; first += SIDE) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float bounds[OWN_ROWS];
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++)
                bounds[row] = sums.with_queries[0][row / 2][half * 2 + row % 2];
            uint32_t query = first + half * 8 + lane / 4;
            bound_group<FORMAT>(pass, findings, query, group, taken[query], facts.repeated, norms,
                                bounds);
        }
        /* Registers have no index, so the next block moves to the front. */
#pragma unroll
        for (int i = 0; i < QUERIES - SIDE; i++)
            sums.with_queries[i / 16][i / 4 % 4][i % 4] =
                sums.with_queries[i / 16 + 1][i / 4 % 4][i % 4];
    }
}

/* Reads no row, and gives each that is taken an infinite bound. */
__device__ void write_sparse_bounds(const pass &pass) {
    for (uint32_t place = blockIdx.x * THREADS + threadIdx.x; place < pass.count * pass.groups;
         place += gridDim.x * THREADS) {
        uint32_t query = place / pass.groups;
        uint32_t group = place % pass.groups;
        uint32_t taken = rows_below(pass.begin + group * SEARCH_GROUP, pass.ends[query]) &
                         __ldcg(pass.taken + pass.filters[query] * pass.groups + group);
        pass.peaks[place] = taken ? search_rank(INFINITY) : 0;
        auto bound = [&](int row) { return taken >> row & 1 ? INFINITY : NAN; };
#pragma unroll 1
        for (int row = 0; taken && row < SEARCH_GROUP; row += 4)
            *(float4 *)(pass.bounds + place * SEARCH_GROUP +
                        row) = {bound(row), bound(row + 1), bound(row + 2), bound(row + 3)};
    }
}

/* Tells the compiler that the whole warp agrees, so that what follows needs fewer registers. */
__device__ bool uniform(bool condition) {
    return __any_sync(ALL_LANES, condition);
}

/* Its dynamic shared memory is a ring of stages. */
template <int FORMAT, int QUERIES>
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
    loader<QUERIES, std::conditional_t<FORMAT <= GPUOPS_U8, uint8_t, uint16_t>> loader(pass, tile,
                                                                                       end);
    prefetch_first_rows(pass.rows, tile, end);
    wait_for_last_kernel();
    if (uniform(is_sparse(pass))) {
        admit_next_kernel();
        write_sparse_bounds(pass);
        return;
    }

    /* Asked for before the rows, which it would otherwise wait behind. */
    const sample_findings findings = pass.states[0]->findings;
    bounding terms = {};
    if (threadIdx.x < pass.count)
        terms = pass.states[threadIdx.x]->terms;

    uint32_t filling = 0;
    auto oldest = [&] { return filling + each == ring_bytes ? 0 : filling + each; };
    auto fill = [&] {
        loader.fill(pass, ring + filling);
        close_batch_of_copies();
        filling = oldest();
    };
#pragma unroll 1
    for (int i = 0; i < ahead; i++)
        fill();
    bool has_center =
        FORMAT == GPUOPS_U8 || (FORMAT > GPUOPS_U8 && uniform(findings.center_norm > 0));
    bool has_repeated = FORMAT != PACKED_BITS && uniform(findings.repeated_row != NO_ROW);
    /* Half of the warps multiply while the others copy, if the ring is long enough. */
    bool fills_late = ahead > 1 && uniform(threadIdx.x >= THREADS / 2);
    if (threadIdx.x < pass.count) {
        terms.end = pass.ends[threadIdx.x];
        terms.filter = pass.filters[threadIdx.x];
        shared.terms[threadIdx.x] = terms;
    }

    for (; tile < end; tile += TILE_ROWS) {
        products<FORMAT, QUERIES> sums = {};
        uint32_t stage = 0;
#pragma unroll 1
        for (uint32_t chunk = 0; chunk < (uint32_t)pass.rows.padded_bytes / CHUNK_BYTES; chunk++) {
            wait_for_copies(ahead - 1);
            __syncthreads();
            stage = ring + oldest();
            if (!fills_late)
                fill();
            if (!ahead) {
                wait_for_copies(0);
                __syncthreads();
            }
            if (chunk == 0 && pass.has_biases)
                prefetch_biases(pass, tile);
            if (has_center || has_repeated)
                apply_findings(pass, sums, stage, chunk, has_center, has_repeated);
            accumulate(sums, stage, pass.count);
            if (fills_late)
                fill();
        }
        if (tile + TILE_ROWS >= end)
            admit_next_kernel();
        /* The shuffle tells the compiler that a warp stays together. */
        uint32_t first_row = __shfl_sync(ALL_LANES, tile + threadIdx.x / 32 * SEARCH_GROUP, 0);
        if (first_row < end)
            write_bounds(pass, has_center || has_repeated, sums, first_row, stage);
    }
}

constexpr int FORMATS[] = {PACKED_BITS, GPUOPS_I8, GPUOPS_U8, GPUOPS_F16, GPUOPS_BF16, GPUOPS_F32};

template <size_t I = 0> const void *kernel_for(int format, uint32_t query_count) {
    if constexpr (I + 1 < COUNT_OF(FORMATS))
        if (format != FORMATS[I])
            return kernel_for<I + 1>(format, query_count);
    return query_count <= FEW_QUERIES ? (const void *)bound<FORMATS[I], FEW_QUERIES>
                                      : (const void *)bound<FORMATS[I], SEARCH_BATCH>;
}

uint32_t room_for_stages(const cuda_backend *cuda) {
    return cuda->properties.sharedMemPerBlockOptin - round_up(sizeof(tables), CHUNK_BYTES);
}

} // namespace

bool search_bound_warm_up(cuda_backend *cuda, error *error) {
    for (int format : FORMATS)
        for (uint32_t count = FEW_QUERIES; count <= SEARCH_BATCH; count *= 2)
            if (!runtime_ok(cudaFuncSetAttribute(kernel_for(format, count),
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
    return search_launch(cuda, kernel_for(pass.rows.format, pass.count), blocks, THREADS,
                         stages * each, &pass, error);
}
