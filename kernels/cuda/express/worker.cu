/* The express kernel: see express.h. */
#include "kernels/cuda/express/float_map.cuh"
#include "kernels/cuda/express/formula.cuh"
#include "kernels/cuda/express/product.cuh"
#include "kernels/cuda/express/rows.cuh"

#include "kernels/cuda/express/express.h"

namespace {

/* Counts jobs, so that workers without any stay for as long as the others do. */
__device__ uint32_t activity;

/* Reading the clock and the stop flag would lengthen every poll. */
constexpr uint32_t POLLS_PER_CHECK = 16;
constexpr int LOADS_IN_FLIGHT = 4;

DEVICE uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* When a resident worker leaves. The lane that reads the stop flag keeps this. */
struct Stay {
    uint64_t started_ns, active_ns;
    uint32_t activity;
};

DEVICE bool is_over(Stay &stay) {
    const uint64_t now = clock_ns();
    if (now - stay.active_ns > EXPRESS_QUIET_NS) {
        const uint32_t latest = __ldcv(&activity);
        if (latest == stay.activity)
            return true;
        stay.active_ns = now, stay.activity = latest;
    }
    return now - stay.started_ns > EXPRESS_LIFETIME_NS;
}

/* The first warp waits for the polled words of a packet, and copies them. False if the worker is to
 * leave. With no `stay`, the packet was posted before the launch. */
DEVICE bool await_packet(const uint64_t *slot, const uint64_t *stop_flag, uint64_t lap, Stay *stay,
                         uint32_t &polls, uint64_t *packet) {
    const uint32_t lane = threadIdx.x;
    const bool reads_slot = lane < POLLED_HALVES;
    for (;;) {
        const bool checks = stay && ++polls % POLLS_PER_CHECK == 0 && lane == POLLED_HALVES;
        uint64_t got = 0;
        if (reads_slot || checks)
            got = *(const volatile uint64_t *)(reads_slot ? slot + lane : stop_flag);
        if (__any_sync(~0U, checks && (is_over(*stay) || got)))
            return false;
        if (__any_sync(~0U, reads_slot && (got & LAP_BIT) != lap))
            continue;
        const uint64_t top_bits = __shfl_sync(~0U, (uint32_t)got, 0);
        if (reads_slot)
            packet[lane] = (got & ~LAP_BIT) | top_bits >> lane << 63;
        return true;
    }
}

/* The rest of the packet and the inputs in host memory, in one trip across the bus. */
DEVICE void fetch_rest(const control head, const uint64_t *slot, word *packet, uint4 *locals) {
    const bool has_word = threadIdx.x >= POLLED_WORDS && threadIdx.x < head.word_count;
    uint4 rest = {};
    if (has_word)
        rest = read<uint4, true>((uint64_t)(slot + 2 * threadIdx.x));
    const load *next = (const load *)(packet + 1), *end = next + head.load_count;
    load from = {};
#pragma unroll 1
    for (uint32_t first = head.loads_begin + threadIdx.x; first < head.loads_end;
         first += LOADS_IN_FLIGHT * EXPRESS_THREADS) {
        uint4 got[LOADS_IN_FLIGHT] = {};
#pragma unroll
        for (uint32_t i = 0, at = first; i < LOADS_IN_FLIGHT; i++, at += EXPRESS_THREADS) {
            while (next < end && next->begin <= at)
                from = *next++;
            if (at < head.loads_end)
                got[i] = read<uint4, true>(from.address + (at - from.begin) * sizeof(uint4));
        }
#pragma unroll
        for (uint32_t i = 0, at = first; i < LOADS_IN_FLIGHT; i++, at += EXPRESS_THREADS)
            if (at < head.loads_end)
                locals[at] = got[i];
    }
    if (has_word)
        *(uint4 *)(packet + threadIdx.x) = rest;
    __syncthreads();
}

DEVICE void run_packet(const uint64_t *slot, word *packet) {
    const control control = *(const struct control *)packet;
    uint4 *local_words =
        shared_memory() + control.register_count * (REGISTER_FILE_BYTES / sizeof(uint4));
    const Locals locals = {(uint64_t)local_words};
    if (control.load_count || control.word_count > POLLED_WORDS)
        fetch_rest(control, slot, packet, local_words);
#pragma unroll 1
    for (uint32_t at = 1 + control.load_count; at < control.word_count;) {
        const word *words = packet + at;
        const stage head = *(const stage *)words;
        at += head.word_count;
        if (head.kind == STAGE_FLOAT_MAP)
            run_float_map(head, words + 1, locals);
        else if (head.kind == STAGE_MAP)
            run_map(head, words + 1, locals);
        else if (head.kind == STAGE_FOLD)
            run_fold((const fold_stage *)words, locals);
        else if (head.kind == STAGE_SOFTMAX)
            run_softmax((const softmax_stage *)words, locals);
        else if (head.kind == STAGE_ORDER)
            run_order((const order_stage *)words, locals);
        else
            run_product((const product_stage *)words, locals);
        __syncthreads();
    }
}

DEVICE void publish(uint32_t *status, uint32_t value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(status), "r"(value) : "memory");
}

__global__ void __launch_bounds__(EXPRESS_THREADS, 3)
    work(const __grid_constant__ express_launch launch) {
    __shared__ word packet[PACKET_WORDS];
    __shared__ Stay stay;
    express_board &board = *launch.board;
    const auto &jobs = launch.ranges[blockIdx.x];
    /* Not of the first warp, which polls again while this one waits for the writes to land. */
    const bool reports = threadIdx.x == EXPRESS_THREADS - 1;
    if (threadIdx.x == POLLED_HALVES && launch.resident)
        stay = {clock_ns(), clock_ns(), __ldcv(&activity)};
    uint32_t job = jobs.first, polls = 0;
    for (;;) {
        const uint64_t *slot = board.rings[jobs.worker][job % EXPRESS_RING];
        const bool found =
            threadIdx.x < warpSize &&
            await_packet(slot, &board.stop_flags[jobs.worker].leave, lap_of(job),
                         launch.resident ? &stay : nullptr, polls, (uint64_t *)packet);
        if (!__syncthreads_or(found))
            break;
        run_packet(slot, packet);
        job = (job + 1) & EXPRESS_COUNT_MASK;
        if (!launch.resident && job == jobs.end)
            break;
        if (reports) {
            publish(&board.status[jobs.worker], 2 * job);
            atomicAdd(&activity, 1);
        }
    }
    if (reports)
        publish(&board.status[jobs.worker], 2 * job + 1);
}

} // namespace

const void *express_kernel(void) {
    return (const void *)work;
}
