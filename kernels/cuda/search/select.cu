/* After the pass over a slice: scores the rows whose bounds reach a query's best k, and keeps the
 * best. The likeliest rows go first, so that the threshold rises before the others are looked at.
 */
#include "kernels/cuda/search/exact.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / 32;
constexpr uint32_t LISTED_GROUPS = 8192;
constexpr uint32_t MAX_BLOCKS_FOR_A_QUERY = 32;
/* A query is given up once a block has scored more than this in a slice, and 8 more for each of k.
 * The narrow rows that one warp scores together count as one. */
constexpr uint32_t SCORING_BUDGET = 2048;

/* How many of the descending keys are greater than `key`. */
__device__ uint32_t count_above(const uint64_t *keys, uint32_t count, uint64_t key) {
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = (low + count) / 2;
        if (keys[middle] > key)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

/* A rank that a little over n of the threads' ranks reach; 1 if there are not that many. */
__device__ uint32_t cut_at(uint32_t rank, uint32_t n) {
    uint32_t cut = 0, reaching = __syncthreads_count(rank);
    for (uint32_t bit = 1U << 31; bit && reaching > n + n / 4; bit /= 2) {
        uint32_t count = __syncthreads_count(rank >= (cut | bit));
        if (count >= n) {
            cut |= bit;
            reaching = count;
        }
    }
    return max(cut, 1);
}

/* Keys on their way into a list. Each round of offers adds at most one for each thread. */
__shared__ uint64_t pending[2 * THREADS];
__shared__ uint32_t pending_count;
__shared__ uint16_t listed[LISTED_GROUPS];
__shared__ uint32_t listed_count;

/* One block's best k. All its threads make each call together. */
struct selection {
    const pass &slice;
    query_state *state;
    uint64_t *best;
    uint32_t k;
    uint64_t threshold;
    bool is_sparse;
    uint32_t scored = 0;

    /* The blocks of a query take the groups in turn, so that neighbors share the work. `i` counts
     * through this block's. */
    __device__ static uint32_t own_group(uint32_t i) {
        return i * gridDim.y + blockIdx.y;
    }

    /* No key beats this threshold, so the work ends. */
    __device__ void give_up(step_report *report) {
        threshold = UINT64_MAX;
        if (threadIdx.x == 0 && !report->length)
            report->index = 1;
    }

    /* True once the pending keys leave no room for another round. */
    __device__ bool offer(uint64_t key) {
        uint32_t count = 0;
        if (key > threshold) {
            count = atomicAdd(&pending_count, 1);
            pending[count++] = key;
        }
        return __syncthreads_or(count > THREADS);
    }

    /* Replaces the bound in each pending key by the row's merit, which for bits it is. */
    __device__ void score_pending() {
        const rows_layout &rows = slice.rows;
        uint32_t count = pending_count, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
        if (rows.format == PACKED_BITS && !is_sparse)
            return;
        uint32_t lanes = lanes_for_a_row(rows), together = 32 / lanes;
        scored += (count + together - 1) / together;
        if (scored > SCORING_BUDGET + 8 * k && !is_sparse && state->query.report)
            return give_up(state->query.report);
        const bounding &terms = state->terms;
        auto fetch = [&](uint32_t i) {
            if (uint32_t byte = (threadIdx.x & (lanes - 1)) * 64;
                i < count && byte < rows.row_bytes)
                prefetch(rows.at(~(uint32_t)pending[i]) + byte);
        };
        fetch(threadIdx.x / lanes);
        for (uint32_t first = warp * together; first < count; first += WARPS * together) {
            /* Spare lanes repeat the last row. */
            uint32_t i = min(first + threadIdx.x % 32 / lanes, count - 1);
            fetch(i + WARPS * together);
            uint32_t row = ~(uint32_t)pending[i];
            float bias = terms.bias ? terms.bias[row] : 0;
            float merit = search_add_bias(
                terms.metric,
                exact_merit(rows, row, rows.exact(state), terms.metric, state->square), bias);
            __syncwarp();
            if (!(threadIdx.x & (lanes - 1)))
                pending[i] = search_key(search_rank(merit), row);
        }
        __syncthreads();
    }

    /* A bitonic network whose comparisons all point one way, so any count will do. */
    __device__ static void sort_pending(uint32_t count) {
        for (uint32_t run = 1; run < count; run *= 2)
            for (uint32_t gap = run; gap; gap /= 2) {
                uint32_t low = threadIdx.x + (threadIdx.x & ~(gap - 1));
                uint32_t high = low ^ (gap == run ? 2 * gap - 1 : gap);
                if (high < count && pending[low] < pending[high]) {
                    uint64_t lesser = pending[low];
                    pending[low] = pending[high];
                    pending[high] = lesser;
                }
                __syncthreads();
            }
    }

    __device__ void merge_pending() {
        uint32_t count = pending_count, second = threadIdx.x + THREADS;
        bool gain = __syncthreads_or((threadIdx.x < count && pending[threadIdx.x] > threshold) ||
                                     (second < count && pending[second] > threshold));
        if (threadIdx.x == 0)
            pending_count = 0;
        if (gain) {
            sort_pending(count);
            count = min(count_above(pending, count, threshold), k);
            auto place_of = [&](uint32_t i) {
                return i < count ? i + count_above(best, k, pending[i]) : k;
            };
            uint32_t places[] = {place_of(threadIdx.x), place_of(second)};
            /* Old keys only move back, so in place they go from the back. */
#pragma unroll 1
            for (int first = (k - 1) / THREADS * THREADS; first >= 0; first -= THREADS) {
                uint32_t i = first + threadIdx.x;
                uint64_t key = i < k ? best[i] : 0;
                uint32_t place = i < k ? i + count_above(pending, count, key) : k;
                __syncthreads();
                if (place < k)
                    best[place] = key;
            }
            if (places[0] < k)
                best[places[0]] = pending[threadIdx.x];
            if (places[1] < k)
                best[places[1]] = pending[second];
        }
        __syncthreads();
        if (gain)
            threshold = max(threshold, best[k - 1]);
    }

    /* The group's peak, or 0 if none of its rows can win. Only then may its bounds be unwritten. */
    __device__ uint32_t live_peak(uint32_t group) const {
        uint32_t peak = slice.peaks[blockIdx.x * slice.groups + group];
        return search_key(peak, slice.begin + group * SEARCH_GROUP) > threshold ? peak : 0;
    }

    __device__ float bound_at(uint32_t offset) const {
        return slice.bounds[blockIdx.x * slice.groups * SEARCH_GROUP + offset];
    }

    /* Lists those of its groups that may have a winner of rank `low` or more. Gives their count. */
    __device__ uint32_t list_groups(uint32_t begin, uint32_t end, uint32_t low) const {
        if (threadIdx.x == 0)
            listed_count = 0;
        __syncthreads();
#pragma unroll 4
        for (uint32_t i = begin + threadIdx.x; i < end; i += THREADS)
            if (live_peak(own_group(i)) >= low)
                listed[atomicAdd(&listed_count, 1)] = i - begin;
        __syncthreads();
        uint32_t count = listed_count;
        __syncthreads();
        return count;
    }

    /* Takes in the rows of its groups whose bounds have a rank from `low` to `high`. */
    __device__ void sweep(uint32_t end, uint32_t low, uint32_t high) {
        bool expects_ties = is_sparse;
        for (uint32_t begin = 0, span = LISTED_GROUPS; begin < end;) {
            uint32_t count = list_groups(begin, min(begin + span, end), low);
            /* Ties go to the lower row, so the first few groups may rule out all the rest. */
            if (count > 2 * k + 64 && !expects_ties) {
                expects_ties = true;
                span = 4;
                continue;
            }
            auto offset_in = [&](uint32_t i) {
                return own_group(begin + listed[i]) * SEARCH_GROUP + threadIdx.x % 32;
            };
            auto bound_in = [&](uint32_t i) { return i < count ? bound_at(offset_in(i)) : NAN; };
            /* Each round's bounds are read during the round before. */
            float next = bound_in(threadIdx.x / 32);
            for (uint32_t first = 0; first < count; first += WARPS) {
                uint32_t i = first + threadIdx.x / 32, rank = search_rank(next);
                next = bound_in(i + WARPS);
                uint64_t key =
                    rank >= low && rank <= high ? search_key(rank, slice.begin + offset_in(i)) : 0;
                if (offer(key) || first + WARPS >= count) {
                    score_pending();
                    merge_pending();
                    if (threshold == UINT64_MAX)
                        return;
                }
            }
            begin += span;
            span = min(4 * span, LISTED_GROUPS);
        }
    }

    /* A rank that not many more than k bounds reach. Only the speed depends on it. */
    __device__ uint32_t likely_cut(uint32_t end) const {
        uint32_t peak = 0;
        const uint32_t *peaks = slice.peaks + blockIdx.x * slice.groups;
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < end; first += 16 * THREADS)
#pragma unroll
            for (uint32_t i = 0; i < 16 * THREADS; i += THREADS)
                peak = max(peak, first + i < end ? peaks[own_group(first + i)] : 0);
        /* A few spare candidates mostly save the second sweep. */
        uint32_t cut = cut_at(peak >= threshold >> 32 ? peak : 0, k + 3);
        if (k <= SEARCH_GROUP && end > 2 * (k + 3))
            return cut;
        /* The peaks are too few for this k, but a sample of the bounds will do. */
        uint32_t rows = end * SEARCH_GROUP, row = (uint64_t)threadIdx.x * rows / THREADS;
        uint32_t group = own_group(row / SEARCH_GROUP);
        uint32_t sample =
            live_peak(group) ? search_rank(bound_at(group * SEARCH_GROUP + row % SEARCH_GROUP)) : 0;
        return max(cut, cut_at(sample, (k + k / 8) * THREADS / rows + 4));
    }

    __device__ void take_groups() {
        uint32_t end = (slice.groups - blockIdx.y + gridDim.y - 1) / gridDim.y;
#pragma unroll 1
        for (uint32_t low = is_sparse ? 1 : likely_cut(end), high = UINT32_MAX;;
             high = low - 1, low = 1) {
            sweep(end, low, high);
            if (low <= max((uint32_t)(threshold >> 32), 1))
                break;
        }
    }

    /* Takes in other blocks' lists, the heads of all of them first. */
    __device__ void take_lists(const uint64_t *lists, uint32_t count) {
        for (uint32_t first = 0; first < count * k; first += THREADS) {
            uint32_t i = first + threadIdx.x;
            uint64_t key = i < count * k ? __ldcg(lists + i % count * k + i / count) : 0;
            if (offer(key) || first + THREADS >= count * k)
                merge_pending();
        }
    }
};

__device__ bool is_last_to_arrive(query_state *state) {
    __threadfence();
    __syncthreads();
    bool last = threadIdx.x == 0 && atomicInc(&state->arrivals, gridDim.y - 1) == gridDim.y - 1;
    __threadfence();
    return __syncthreads_or(last);
}

/* blockIdx.x is the query, and blockIdx.y its share of the slice. */
__global__ void __launch_bounds__(THREADS) select_best(const __grid_constant__ pass pass) {
    query_state *state = pass.states[blockIdx.x];
    /* The pass has pushed the state out of the cache. */
    if (const char *line = (const char *)state + threadIdx.x * 64;
        line <= (const char *)pass.rows.best(state))
        prefetch(line);
    wait_for_last_kernel();
    admit_next_kernel();
    uint32_t k = state->query.k;
    uint64_t threshold = state->terms.threshold, *best = pass.rows.best(state);
    uint64_t *lists = pass.lists + blockIdx.x * MAX_SPLIT_KEYS;
    bool split = gridDim.y > 1;
    selection selection = {pass, state,     split ? lists + blockIdx.y * k : best,
                           k,    threshold, is_sparse(pass)};
    if (threadIdx.x == 0)
        pending_count = 0;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; split && i < k; i += THREADS)
        selection.best[i] = 0;
    selection.take_groups();
    if (split) {
        if (!is_last_to_arrive(state))
            return;
        selection.best = best;
        /* This block's own kth key is still to be taken in. */
        selection.threshold = selection.threshold > threshold ? selection.threshold - 1 : threshold;
        selection.take_lists(lists, gridDim.y);
    }
    if (threadIdx.x == 0)
        state->terms.threshold = selection.threshold;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; pass.last[blockIdx.x] && i < k; i += THREADS)
        search_write_result(&state->query, i, best[i]);
}

} // namespace

bool search_select_warm_up(error *error) {
    return load_kernels_beside((const void *)select_best, error);
}

uint32_t search_select_shares(const cuda_backend *cuda, uint32_t query_count) {
    uint32_t shares = MIN(search_blocks(cuda) / query_count, MAX_BLOCKS_FOR_A_QUERY);
    return query_count > MAX_SPLIT_QUERIES ? 1 : MAX(shares, 1);
}

bool search_select(cuda_backend *cuda, const pass &pass, uint32_t shares, error *error) {
    return search_launch(cuda, (const void *)select_best, {pass.count, shares}, THREADS, 0, &pass,
                         error);
}
