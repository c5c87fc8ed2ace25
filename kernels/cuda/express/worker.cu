/* The express kernel: see express.h. */
#include "kernels/cuda/formula/interpreter.cuh"

#include "kernels/cuda/express/express.h"

namespace {

/* Counts jobs, so that workers without any stay for as long as the others do. */
__device__ uint32_t activity;

struct PacketSource {
    static constexpr int THREADS = EXPRESS_THREADS;
    static constexpr bool FRESH = true;

    uint32_t width;

    DEVICE uint64_t constant(const word &op) const {
        return op.value;
    }

    DEVICE Spot spot(const word &input, uint32_t index, int count) const {
        Spot spot = {input.value, {}, count, false};
        uint32_t row = index < width ? 0 : index / width, column = index - row * width;
        int offset = (int)row * input.stride[1] + (int)column * input.stride[0];
        spot.set_line(offset, input.stride[0]);
        int leap = input.stride[1] - (int)width * input.stride[0];
        if (column + count <= width || leap == 0)
            return spot;
        spot.adjacent = false;
#pragma unroll
        for (int element = 1; element < PACK_LENGTH; element++) {
            offset += input.stride[0];
            if (++column == width)
                column = 0, offset += leap;
            spot.offset[element] = offset;
        }
        return spot;
    }
};

/* A read of the clock would lengthen every poll. */
constexpr uint32_t POLLS_PER_CLOCK_READ = 32;

DEVICE uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* A word is `code` last, so that is `w`. */
DEVICE uint4 fetch(const word *from) {
    uint4 got;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(got.x), "=r"(got.y), "=r"(got.z), "=r"(got.w)
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
    return got;
}

/* The first warp waits for the start of a packet, and copies it. False if the worker is to leave.
 */
DEVICE bool await_packet(const word *slot, const word *stop_flag, uint32_t lap, bool resident,
                         uint4 *packet) {
    const uint32_t lane = threadIdx.x;
    const bool reads_slot = lane < EXPRESS_POLLED_WORDS;
    const bool reads_stop_flag = resident && lane == EXPRESS_POLLED_WORDS;
    uint64_t since = clock_ns();
    uint32_t seen = __ldcv(&activity);
    for (uint32_t polls = 1;; polls++) {
        uint4 got = {};
        if (reads_slot || reads_stop_flag)
            got = fetch(reads_slot ? slot + lane : stop_flag);
        if (__any_sync(~0U, reads_stop_flag && got.w))
            return false;
        if (__all_sync(~0U, !reads_slot || got.w >> CODE_LAP == lap)) {
            if (reads_slot)
                packet[lane] = got;
            return true;
        }
        if (polls % POLLS_PER_CLOCK_READ == 0 &&
            __any_sync(~0U, clock_ns() - since > EXPRESS_QUIET_NS)) {
            uint32_t latest = __ldcv(&activity);
            if (__all_sync(~0U, latest == seen))
                return false;
            since = clock_ns(), seen = latest;
        }
    }
}

DEVICE void run_packet(const word *slot, word *packet) {
    const word header = packet[0];
    summary program;
    memcpy(&program, &header.code, sizeof program);
    if (program.length >= EXPRESS_POLLED_WORDS) {
        if (threadIdx.x >= EXPRESS_POLLED_WORDS && threadIdx.x <= program.length)
            *(uint4 *)(packet + threadIdx.x) = fetch(slot + threadIdx.x);
        __syncthreads();
    }
    const Interpreter<PacketSource> interpreter = {{header.shape[0]}, program, packet + 1};
    const uint32_t length = program.pack_length, end = header.shape[1];
#pragma unroll 1
    for (uint32_t index = threadIdx.x * length; index < end; index += EXPRESS_THREADS * length) {
        int count = min(end - index, length);
        scalar values[PACK_LENGTH];
        interpreter.evaluate(interpreter.load<false>(index, count), index, count, values);
        Spot output = {header.value, {}, count, false};
        output.set_line(index, 1);
        interpreter.store(output, values);
    }
}

DEVICE void publish(uint32_t *status, uint32_t value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(status), "r"(value) : "memory");
}

__global__ void __launch_bounds__(EXPRESS_THREADS, 3)
    work(const __grid_constant__ express_launch launch) {
    __shared__ word packet[EXPRESS_PACKET_WORDS];
    __shared__ bool has_job;
    express_board &board = *launch.board;
    const auto jobs = launch.ranges[blockIdx.x];
    /* Not of the first warp, which polls again while this one waits for the writes to land. */
    const bool reports = threadIdx.x == EXPRESS_THREADS - 1;
    uint32_t job = jobs.first;
    for (;;) {
        const word *slot = board.rings[jobs.worker][job % EXPRESS_RING];
        if (threadIdx.x < warpSize) {
            bool found = await_packet(slot, &board.stop_flags[jobs.worker].leave, lap_of(job),
                                      launch.resident, (uint4 *)packet);
            if (threadIdx.x == 0)
                has_job = found;
        }
        __syncthreads();
        if (!has_job)
            break;
        run_packet(slot, packet);
        __syncthreads();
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
