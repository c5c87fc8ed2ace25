/* Attention on tensor cores, with a running softmax, so that no matrix of scores is stored.
 *
 * A warp takes 16 queries, and keeps everything in registers. Four lanes share a row, and each
 * loads 16 bytes of it. That is not the order of columns that `mma` defines, but a dot product does
 * not mind the order, and the columns of the output come out in the order of the values'. */
#include "kernels/cuda/families/phases.cuh"

#include <cuda_fp16.h>
#include <float.h>

constexpr int LANES = 32, THREADS = 128, WARP_QUERIES = 16, TILE_KEYS = 8;
constexpr int CHUNK_COLUMNS = 4 * ATTENTION_GRAIN;

template <typename T> struct Matrices {
    T *start;
    int64_t batch_stride[GPUOPS_MAX_RANK], row_stride, column_stride;

    Matrices(const Phases &phases, const strided &it, uint32_t rank)
        : start(phases.pointer<T>(it.at)), row_stride(it.stride[rank]),
          column_stride(it.stride[rank + 1]) {
        memcpy(batch_stride, it.stride, sizeof batch_stride);
    }
};

struct Attention {
    Matrices<const __half> queries, keys, values;
    Matrices<const float> mask;
    Matrices<__half> output;
    int64_t shape[GPUOPS_MAX_RANK], query_count;
    uint64_t warps, warps_each; /* in all, and for one matrix of queries */
    int rank, key_count, key_width, value_width;
    float scale;
    bool is_causal;
};

/* A lane's eight columns of a row, as four pairs. */
struct alignas(16) Pairs {
    uint32_t at[4];
};

static __device__ __forceinline__ Pairs load_pairs(const __half *address, bool exists) {
    uint4 words = exists ? *(const uint4 *)address : uint4{};
    return {{words.x, words.y, words.z, words.w}};
}

static __device__ __forceinline__ uint32_t pair_of(float low, float high) {
    return __half_as_ushort(__float2half_rn(low)) |
           (uint32_t)__half_as_ushort(__float2half_rn(high)) << 16;
}

/* (16, 8) += (16, 8) @ (8, 8). A lane has two columns of row lane / 4, and of the row 8 below. */
static __device__ __forceinline__ void multiply_add(float (&sums)[4], uint32_t upper,
                                                    uint32_t lower, uint32_t right) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(upper), "r"(lower), "r"(right));
}

static __device__ __forceinline__ uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

template <int CHUNKS>
static __global__ void __launch_bounds__(THREADS)
    attend(uint64_t first_block, const __grid_constant__ Attention all) {
    constexpr int TILES = CHUNKS > 2 ? 2 : 4;
    uint64_t warp = (first_block + blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
    if (warp >= all.warps)
        return;
    const int group = threadIdx.x % LANES / 4, place = threadIdx.x % 4;
    const int column = place * ATTENTION_GRAIN;
    const __half *queries = all.queries.start + column, *keys = all.keys.start + column;
    const __half *values = all.values.start + column;
    const float *mask = all.mask.start;
    __half *output = all.output.start + column;
    uint64_t matrix = warp / all.warps_each;
    const int64_t top = (warp - matrix * all.warps_each) * WARP_QUERIES;
    for (int axis = all.rank; axis--;) {
        uint64_t rest = matrix / all.shape[axis];
        int64_t at = matrix - rest * all.shape[axis];
        matrix = rest;
        queries += at * all.queries.batch_stride[axis];
        keys += at * all.keys.batch_stride[axis];
        values += at * all.values.batch_stride[axis];
        mask += at * all.mask.batch_stride[axis];
        output += at * all.output.batch_stride[axis];
    }

    /* Rows past the end repeat the last, and are not stored. */
    int64_t row[2];
    Pairs query[2][CHUNKS];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        row[half] = min(top + group + 8 * half, all.query_count - 1);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++)
            query[half][chunk] =
                load_pairs(queries + row[half] * all.queries.row_stride + chunk * CHUNK_COLUMNS,
                           chunk * CHUNK_COLUMNS + column < all.key_width);
    }

    /* A peak is never minus infinity, so a masked key has a weight of 0, and not NaN. */
    float peak[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {}, sums[CHUNKS][4][4] = {};
    const int end = all.is_causal ? min(top + WARP_QUERIES, (int64_t)all.key_count) : all.key_count;
    for (int first = 0; first < end; first += TILES * TILE_KEYS) {
        Pairs key[TILES][CHUNKS], value[TILES][CHUNKS];
        float added[TILES][4], score[TILES][4] = {};
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            int loaded = first + tile * TILE_KEYS + group;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                int left = chunk * CHUNK_COLUMNS;
                key[tile][chunk] = load_pairs(keys + loaded * all.keys.row_stride + left,
                                              loaded < end && left + column < all.key_width);
                value[tile][chunk] = load_pairs(values + loaded * all.values.row_stride + left,
                                                loaded < end && left + column < all.value_width);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int scored = first + tile * TILE_KEYS + 2 * place + i % 2;
                added[tile][i] =
                    all.mask.start && scored < end
                        ? mask[row[i / 2] * all.mask.row_stride + scored * all.mask.column_stride]
                        : 0;
            }
        }

        float higher[2] = {peak[0], peak[1]};
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < CHUNKS * 4; i++)
                multiply_add(score[tile], query[0][i / 4].at[i % 4], query[1][i / 4].at[i % 4],
                             key[tile][i / 4].at[i % 4]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int scored = first + tile * TILE_KEYS + 2 * place + i % 2;
                bool is_seen = scored < end && (!all.is_causal || scored <= row[i / 2]);
                score[tile][i] = is_seen ? score[tile][i] * all.scale + added[tile][i] : -INFINITY;
                higher[i / 2] = fmaxf(higher[i / 2], score[tile][i]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            higher[half] = fmaxf(higher[half], __shfl_xor_sync(~0U, higher[half], 1));
            higher[half] = fmaxf(higher[half], __shfl_xor_sync(~0U, higher[half], 2));
            float decay = expf(peak[half] - higher[half]);
            peak[half] = higher[half];
            total[half] *= decay;
#pragma unroll
            for (int i = 0; i < CHUNKS * 8; i++)
                sums[i / 8][i / 2 % 4][2 * half + i % 2] *= decay;
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            uint32_t weights[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float even = expf(score[tile][2 * half] - peak[half]);
                float odd = expf(score[tile][2 * half + 1] - peak[half]);
                total[half] += even + odd;
                weights[half] = pair_of(even, odd);
            }
#pragma unroll
            for (int i = 0; i < CHUNKS * 4; i++)
                multiply_add(sums[i / 4][i % 4], weights[0], weights[1],
                             transposed(value[tile][i / 4].at[i % 4]));
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        total[half] += __shfl_xor_sync(~0U, total[half], 1);
        total[half] += __shfl_xor_sync(~0U, total[half], 2);
        float factor = total[half] == 0 ? 0 : 1 / total[half];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Pairs result;
#pragma unroll
            for (int i = 0; i < 4; i++)
                result.at[i] = pair_of(sums[chunk][i][2 * half] * factor,
                                       sums[chunk][i][2 * half + 1] * factor);
            if (top + group + 8 * half < all.query_count &&
                chunk * CHUNK_COLUMNS + column < all.value_width)
                *(Pairs *)(output + row[half] * all.output.row_stride + chunk * CHUNK_COLUMNS) =
                    result;
        }
    }
}

static void attention(const step &whole, Phases &phases) {
    const attention_step &step = whole.attention;
    Attention all = {.queries = {phases, step.queries, step.rank},
                     .keys = {phases, step.keys, step.rank},
                     .values = {phases, step.values, step.rank},
                     .mask = {phases, step.mask, step.rank},
                     .output = {phases, step.output, step.rank},
                     .query_count = step.query_count,
                     .warps_each = divide_up(step.query_count, WARP_QUERIES),
                     .rank = (int)step.rank,
                     .key_count = (int)step.key_count,
                     .key_width = (int)step.key_width,
                     .value_width = (int)step.value_width,
                     .scale = step.scale,
                     .is_causal = step.is_causal};
    all.warps = all.warps_each;
    for (uint32_t axis = 0; axis < step.rank; axis++)
        all.warps *= all.shape[axis] = step.shape[axis];
    int64_t width = MAX(step.key_width, step.value_width);
    /* Each warp reads all of its keys and values, mostly from the cache. */
    uint64_t ns = phases.device_ns(all.warps * (step.key_count + WARP_QUERIES) *
                                   (width + CHUNK_COLUMNS) * sizeof(__half));
    phases.kernel(width <= CHUNK_COLUMNS       ? attend<1>
                  : width <= 2 * CHUNK_COLUMNS ? attend<2>
                                               : attend<ATTENTION_MAX_WIDTH / CHUNK_COLUMNS>,
                  divide_up(all.warps, THREADS / LANES), THREADS, ns, all);
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)attend<1>, failure);
}

const family attention_family = phased_family<attention>(warm_up);
