/* The pass over a slice: an upper bound on the merit of every row for every query.
 *
 * A block streams tiles of rows through shared memory, a chunk of columns at a time, beside the
 * same chunk of every query. Each warp multiplies one group of rows by all the queries, and by
 * itself for the norms. A thread ends up with 8 adjacent rows of every eighth query. */
#include "kernels/cuda/search.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, TILE_ROWS = WARPS * SEARCH_GROUP;
constexpr int MAX_STAGES = 4;
/* The tensor cores take 16 queries, or 16 rows, by 32 bytes at a time. */
constexpr int SIDE = 16, STEPS = CHUNK_BYTES / 32, QUERY_BLOCKS = SEARCH_BATCH / SIDE;
constexpr int OWN_ROWS = 8;

__host__ __device__ constexpr uint32_t stage_bytes(uint32_t query_count) {
    return (TILE_ROWS + (query_count + SIDE - 1) / SIDE * SIDE) * CHUNK_BYTES;
}

/* Where a line of a stage keeps a piece of 16 bytes, so that 8 lines hit all the banks. */
__device__ uint32_t swizzled(uint32_t line, uint32_t piece) {
    return line * CHUNK_BYTES + (piece ^ line % 8) * 16;
}

/* Copying to shared memory */

template <typename Word> __device__ void copy_or_zero(char *to, const char *from, bool present) {
#if __CUDA_ARCH__ >= 800
    uint32_t address = __cvta_generic_to_shared(to);
    if constexpr (sizeof(Word) == 16)
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address),
                     "l"(from), "r"(present ? 16 : 0));
    else if constexpr (sizeof(Word) == 4)
        asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(address),
                     "l"(from), "r"(present ? 4 : 0));
    else
#endif
        *(Word *)to = present ? __ldg((const Word *)from) : Word{};
}

/* Closes this thread's batch of copies, and waits until fewer than `stages` are unfinished. */
__device__ void close_batch([[maybe_unused]] int stages) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
    if (stages == 1)
        asm volatile("cp.async.wait_group 0;" ::: "memory");
    else if (stages == 2)
        asm volatile("cp.async.wait_group 1;" ::: "memory");
    else if (stages == 3)
        asm volatile("cp.async.wait_group 2;" ::: "memory");
    else
        asm volatile("cp.async.wait_group 3;" ::: "memory");
#endif
}

/* Lines of rows past `end` keep what they held, which reaches only their own products. */
template <typename Word>
__device__ void copy_rows(const rows_layout &rows, uint32_t tile, uint32_t end, int64_t column,
                          char *stage) {
    uint32_t line = threadIdx.x / 8, piece = threadIdx.x % 8;
    /* In this order the tensor cores hand each thread adjacent rows. */
    uint32_t row = tile + line % 8 / 2 * OWN_ROWS + line / 8 * 2 + line % 2;
    column += piece * 16;
#pragma unroll
    for (int group = 0; group < WARPS; group++, row += SEARCH_GROUP) {
        if (row >= end)
            break;
        const char *from = rows.data + row * rows.row_bytes;
        char *to = stage + group * SEARCH_GROUP * CHUNK_BYTES + swizzled(line, piece);
#pragma unroll
        for (int at = 0; at < 16; at += sizeof(Word)) {
            bool present = column + at < rows.row_bytes;
            copy_or_zero<Word>(to + at, from + (present ? column + at : 0), present);
        }
    }
}

/* The copies run some stages ahead of the products, across the ends of tiles. */
struct loader {
    uint32_t tile, end;
    int64_t column = 0;
    const char *queries[SEARCH_BATCH / 32];

    __device__ loader(const pass &pass, uint32_t begin, uint32_t end) : tile(begin), end(end) {
#pragma unroll
        for (int i = 0; i < SEARCH_BATCH / 32; i++) {
            uint32_t query = i * 32 + threadIdx.x / 8;
            queries[i] = query < pass.count
                             ? pass.rows.rounded(pass.riders[query]) + threadIdx.x % 8 * 16
                             : nullptr;
        }
    }

    __device__ void fill(const rows_layout &rows, char *stage) {
        if (tile >= end)
            return;
        uint64_t misalignment = (uintptr_t)rows.data | rows.row_bytes;
        if (misalignment % 16 == 0)
            copy_rows<uint4>(rows, tile, end, column, stage);
        else if (misalignment % 4 == 0)
            copy_rows<uint32_t>(rows, tile, end, column, stage);
        else
            copy_rows<uint16_t>(rows, tile, end, column, stage);
#pragma unroll
        for (int i = 0; i < SEARCH_BATCH / 32; i++)
            if (queries[i])
                copy_or_zero<uint4>(
                    stage + swizzled(TILE_ROWS + i * 32 + threadIdx.x / 8, threadIdx.x % 8),
                    queries[i] + column, true);
        column += CHUNK_BYTES;
        if (column == rows.padded_bytes) {
            column = 0;
            tile += TILE_ROWS;
        }
    }
};

/* Multiplying */

/* 16 lines by 32 bytes, spread over a warp. Words 0 and 2 are of the first 8 lines. */
struct fragment {
    uint32_t word[4];
};

__device__ fragment load_fragment(const char *stage, uint32_t first_line, int step) {
    uint32_t lane = threadIdx.x % 32;
    uint32_t address = __cvta_generic_to_shared(stage) + first_line * CHUNK_BYTES +
                       swizzled(lane % SIDE, step * 2 + lane / SIDE);
    fragment loaded;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.word[0]), "=r"(loaded.word[1]), "=r"(loaded.word[2]),
                   "=r"(loaded.word[3])
                 : "r"(address));
    return loaded;
}

#if __CUDA_ARCH__ >= 800
#define MMA(shape, type)                                                                     \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                      \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                         \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[half]), \
          "r"(b.word[half + 2]))

/* Adds the products of a's 16 lines with the first or second 8 of b's. */
template <int DTYPE>
__device__ void multiply(float (&sums)[4], const fragment &a, const fragment &b, int half) {
    if constexpr (DTYPE == GPUOPS_F16)
        MMA("m16n8k16", "f16");
    else if constexpr (DTYPE == GPUOPS_BF16)
        MMA("m16n8k16", "bf16");
    else
        MMA("m16n8k8", "tf32");
}
#else
/* Turing's tensor cores take only f16. For the others, the same product from shuffles. */
template <int DTYPE>
__device__ __noinline__ float4 emulate(float4 sums, uint32_t upper, uint32_t lower, uint32_t b) {
    auto add = [](float sum, uint32_t x, uint32_t y) {
        if (DTYPE == GPUOPS_F32)
            return fmaf(__uint_as_float(x), __uint_as_float(y), sum);
        sum = fmaf(bf16_to_float(x), bf16_to_float(y), sum);
        return fmaf(bf16_to_float(x >> 16), bf16_to_float(y >> 16), sum);
    };
    for (int i = 0; i < 4; i++) {
        uint32_t high = __shfl_sync(ALL_LANES, upper, i, 4),
                 low = __shfl_sync(ALL_LANES, lower, i, 4);
        uint32_t left = __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + i);
        uint32_t right = __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + 4 + i);
        sums = {add(sums.x, high, left), add(sums.y, high, right), add(sums.z, low, left),
                add(sums.w, low, right)};
    }
    return sums;
}

template <int DTYPE>
__device__ void multiply(float (&sums)[4], const fragment &a, const fragment &b, int half) {
#pragma unroll
    for (int i = 0; i < 4; i += 2)
        if constexpr (DTYPE == GPUOPS_F16) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(a.word[i]), "r"(a.word[i + 1]), "r"(b.word[half + i]));
        } else {
            float4 next = emulate<DTYPE>({sums[0], sums[1], sums[2], sums[3]}, a.word[i],
                                         a.word[i + 1], b.word[half + i]);
            sums[0] = next.x, sums[1] = next.y, sums[2] = next.z, sums[3] = next.w;
        }
}
#endif

/* A warp's sums over one tile. The group's rows are in 4 quarters of 8 lines. */
struct products {
    float with_queries[QUERY_BLOCKS][4][4];
    float with_rows[4][4];
    uint32_t bits[4]; /* tells a zero row from one whose squares underflow */
};

template <int DTYPE>
__device__ void accumulate(products &sums, const char *stage, uint32_t query_count) {
    fragment rows[STEPS][2];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            rows[step][i] = load_fragment(stage, threadIdx.x / 32 * SEARCH_GROUP + i * SIDE, step);
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const fragment &own = rows[step][quarter / 2];
            multiply<DTYPE>(sums.with_rows[quarter], own, own, quarter % 2);
            sums.bits[quarter] |= own.word[quarter % 2] | own.word[quarter % 2 + 2];
        }
#pragma unroll
    for (int block = 0; block < QUERY_BLOCKS; block++) {
        if (block * SIDE >= query_count)
            break;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            fragment queries = load_fragment(stage, TILE_ROWS + block * SIDE, step);
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++)
                multiply<DTYPE>(sums.with_queries[block][quarter], queries, rows[step][quarter / 2],
                                quarter % 2);
        }
    }
}

/* Bounding */

/* What is certain about a row's norm. All are 0 for a zero row. */
struct norm_range {
    float above, square_below, inverse_above, inverse_below;
};

template <int DTYPE>
__device__ norm_range range_of_norm(const rows_layout &rows, float square, bool zero) {
    if (zero)
        return {};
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
    asm("sqrt.approx.f32 %0, %1;" : "=f"(distance) : "f"(fmaxf(square, 0)));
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

template <int DTYPE>
__device__ void write_bounds(const pass &pass, const filter *filters, const products &sums,
                             uint32_t first_row) {
    uint32_t lane = threadIdx.x % 32, part = lane % 4,
             group = (first_row - pass.begin) / SEARCH_GROUP;
    uint32_t taken[SEARCH_BATCH / 32];
#pragma unroll
    for (int i = 0; i < SEARCH_BATCH / 32; i++) {
        uint32_t query = i * 32 + lane;
        taken[i] =
            query < pass.count ? rows_taken(filters[query].mask, first_row, pass.ends[query]) : 0;
    }

    norm_range norms[OWN_ROWS];
    uint32_t without_nan = 0;
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
        int quarter = row / 2, line = part * 2 + row % 2;
        float square = __shfl_sync(ALL_LANES, sums.with_rows[quarter][quarter % 2 * 2 + row % 2],
                                   line * 4 + part);
        uint32_t magnitudes = sums.bits[quarter] & (DTYPE == GPUOPS_F32 ? 0x7fffffff : 0x7fff7fff);
        bool zero = !(__ballot_sync(ALL_LANES, magnitudes) >> line * 4 & 0xf);
        norms[row] = range_of_norm<DTYPE>(pass.rows, square, zero);
        without_nan |= !isnan(square) << row;
    }

#pragma unroll
    for (int eighth = 0; eighth < SEARCH_BATCH / 8; eighth++) {
        if (eighth * 8 >= pass.count)
            break;
        uint32_t query = eighth * 8 + lane / 4;
        const filter filter = filters[min(query, pass.count - 1)];
        uint32_t own =
            __shfl_sync(ALL_LANES, taken[eighth / 4], query % 32) >> part * OWN_ROWS & without_nan;
        float bounds[OWN_ROWS], peak = NAN;
        auto bound_rows = [&]<int METRIC> {
#pragma unroll
            for (int row = 0; row < OWN_ROWS; row++)
                bounds[row] = bound_merit<METRIC>(
                    filter, norms[row],
                    sums.with_queries[eighth / 2][row / 2][eighth % 2 * 2 + row % 2]);
        };
        if (filter.metric == GPUOPS_DOT)
            bound_rows.template operator()<GPUOPS_DOT>();
        else if (filter.metric == GPUOPS_COSINE)
            bound_rows.template operator()<GPUOPS_COSINE>();
        else
            bound_rows.template operator()<GPUOPS_L2>();
#pragma unroll
        for (int row = 0; row < OWN_ROWS; row++) {
            /* fminf and fmaxf pass over a NaN. */
            bounds[row] = own >> row & 1 ? fminf(bounds[row], INFINITY) : NAN;
            peak = fmaxf(peak, bounds[row]);
        }
        peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
        uint32_t rank = search_rank(fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2)));
        if (query >= pass.count)
            continue;
        uint32_t place = query * pass.groups + group;
        if (part == 0)
            pass.peaks[place] = rank;
        if (rank && rank >= filter.threshold >> 32) {
            float4 *to = (float4 *)(pass.bounds + place * SEARCH_GROUP + part * OWN_ROWS);
            to[0] = {bounds[0], bounds[1], bounds[2], bounds[3]};
            to[1] = {bounds[4], bounds[5], bounds[6], bounds[7]};
        }
    }
}

template <int DTYPE>
__global__ void __launch_bounds__(THREADS, 1) bound(const __grid_constant__ pass pass) {
    extern __shared__ __align__(CHUNK_BYTES) char ring[];
    __shared__ filter filters[SEARCH_BATCH];
    uint32_t ring_bytes, each = stage_bytes(pass.count);
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(ring_bytes));
    int stages = ring_bytes / each;
    auto boundary = [&](uint64_t block) {
        return min(pass.begin + (uint32_t)(block * pass.groups / gridDim.x) * SEARCH_GROUP,
                   pass.end);
    };
    uint32_t begin = boundary(blockIdx.x), end = boundary(blockIdx.x + 1);
    loader loader(pass, begin, end);
    wait_for_last_kernel();

    uint32_t filling = 0, reading = 0;
    auto advance = [&](uint32_t &offset) {
        char *stage = ring + offset;
        offset = offset + each == ring_bytes ? 0 : offset + each;
        return stage;
    };
#pragma unroll 1
    for (int i = 1; i < stages; i++) {
        loader.fill(pass.rows, advance(filling));
        close_batch(stages);
    }
    if (threadIdx.x < pass.count)
        filters[threadIdx.x] = pass.riders[threadIdx.x]->filter;

    for (uint32_t tile = begin; tile < end; tile += TILE_ROWS) {
        uint32_t first_row = tile + threadIdx.x / 32 * SEARCH_GROUP;
        products sums = {};
#pragma unroll 1
        for (int64_t column = 0; column < pass.rows.padded_bytes; column += CHUNK_BYTES) {
            __syncthreads();
            loader.fill(pass.rows, advance(filling));
            close_batch(stages);
            __syncthreads();
            accumulate<DTYPE>(sums, advance(reading), pass.count);
        }
        if (tile + TILE_ROWS >= end)
            admit_next_kernel();
        if (first_row < end)
            write_bounds<DTYPE>(pass, filters, sums, first_row);
    }
}

const void *kernel_for(int dtype) {
    return dtype == GPUOPS_F16    ? (const void *)bound<GPUOPS_F16>
           : dtype == GPUOPS_BF16 ? (const void *)bound<GPUOPS_BF16>
                                  : (const void *)bound<GPUOPS_F32>;
}

uint32_t room_for_stages(const cuda_backend *cuda) {
    return cuda->properties.sharedMemPerBlockOptin - SEARCH_BATCH * sizeof(filter);
}

} // namespace

bool search_bound_warm_up(cuda_backend *cuda, error *error) {
    for (int dtype = GPUOPS_F16; dtype <= GPUOPS_F32; dtype++)
        if (!runtime_ok(cudaFuncSetAttribute(kernel_for(dtype),
                                             cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             room_for_stages(cuda)),
                        "load the search kernels", error))
            return false;
    return load_kernels_beside(kernel_for(GPUOPS_F16), error);
}

uint32_t search_bound_wave(const cuda_backend *cuda) {
    return search_blocks(cuda) * TILE_ROWS;
}

bool search_bound(cuda_backend *cuda, const pass &pass, error *error) {
    uint32_t each = stage_bytes(pass.count), stages = MIN(room_for_stages(cuda) / each, MAX_STAGES);
    uint32_t blocks = MIN(pass.groups, search_blocks(cuda));
    return search_launch(cuda, kernel_for(pass.rows.dtype), blocks, THREADS, stages * each, &pass,
                         error);
}
