/* The host's side of express (see express.h): posting jobs, starting workers, collecting ends. */
#include "kernels/cuda/express/express.h"

#include <string.h>

enum {
    /* Launches take turns among them, so that a later one need not wait for an earlier. */
    STREAM_COUNT = 4,
    ALL_WORKERS = (1 << EXPRESS_WORKERS) - 1,
};

enum kernel_state {
    KERNEL_STOPPED,
    KERNEL_RESIDENT,
    KERNEL_STOPPING,
};

struct express {
    struct express_board *board;
    /* A bit for each worker: it has jobs whose cookies are not given back; it has not left. */
    uint32_t busy, running;
    enum kernel_state state;
    bool has_room_to_stay;
    uint32_t next_worker, next_stream, shared_limit;
    uint64_t last_launch_ns;
    struct ring_state {
        uint32_t posted, finished, returned;
        uint32_t shared_bytes; /* the most that a job has needed since the worker was idle */
    } ring_states[EXPRESS_WORKERS];
    void *cookies[EXPRESS_RING][EXPRESS_WORKERS];
    cudaFunction_t kernel;
    cudaStream_t streams[STREAM_COUNT];
};

#define FOR_EACH_WORKER(worker, set)                                                    \
    for (uint32_t rest = (set), worker; rest && ((worker) = __builtin_ctz(rest), true); \
         rest &= rest - 1)

static uint32_t following(uint32_t job) {
    return (job + 1) & EXPRESS_COUNT_MASK;
}

uint32_t express_shared_limit(const struct cuda_backend *cuda) {
    return cuda->express->shared_limit;
}

static bool claim_shared_memory(struct cuda_backend *cuda, const char *action,
                                struct error *error) {
    struct express *express = cuda->express;
    struct cudaFuncAttributes attributes;
    if (!runtime_ok(cudaFuncGetAttributes(&attributes, express_kernel()), action, error))
        return false;
    express->shared_limit =
        MIN(cuda->properties.sharedMemPerBlockOptin - attributes.sharedSizeBytes, LOCAL_LIMIT);
    return driver_ok(cuFuncSetAttribute(express->kernel,
                                        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        (int)express->shared_limit),
                     action, error);
}

bool express_open(struct cuda_backend *cuda, struct error *error) {
    const char *action = "set up the express kernel";
    struct express *express = cuda->express = calloc(1, sizeof *express);
    if (!express)
        return fail_no_memory(error);
    int fitting;
    if (!runtime_ok(
            cudaHostAlloc((void **)&express->board, sizeof *express->board, cudaHostAllocMapped),
            action, error) ||
        !load_kernels_beside(express_kernel(), error) ||
        !runtime_ok(cudaGetFuncBySymbol(&express->kernel, express_kernel()), action, error) ||
        !claim_shared_memory(cuda, action, error) ||
        !driver_ok(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                       &fitting, express->kernel, EXPRESS_THREADS, express->shared_limit),
                   action, error))
        return false;
    memset(express->board, 0, sizeof *express->board);
    /* A resident worker that found no room would wait for as long as the others have jobs. */
    express->has_room_to_stay =
        fitting * cuda->properties.multiProcessorCount >= 2 * EXPRESS_WORKERS;
    for (int i = 0; i < STREAM_COUNT; i++)
        if (!stream_create(URGENCY_EXPRESS, &express->streams[i], error))
            return false;
    return true;
}

void express_close(struct cuda_backend *cuda) {
    struct express *express = cuda->express;
    if (!express)
        return;
    express_stop(&cuda->base);
    for (int i = 0; i < STREAM_COUNT && express->streams[i]; i++) {
        cudaStreamSynchronize(express->streams[i]);
        cudaStreamDestroy(express->streams[i]);
    }
    cudaFreeHost(express->board);
    free(express);
}

/* An idle worker, or else the next one with room in its ring, or else -1. */
static int choose_worker(struct express *express) {
    if (express->busy != ALL_WORKERS)
        return __builtin_ctz(~express->busy);
    for (int tried = 0; tried < EXPRESS_WORKERS; tried++) {
        int worker = express->next_worker++ % EXPRESS_WORKERS;
        const struct ring_state *ring = &express->ring_states[worker];
        if (((ring->posted - ring->returned) & EXPRESS_COUNT_MASK) < EXPRESS_RING)
            return worker;
    }
    return -1;
}

/* Of the idle worker that choose_worker gives next. It polls these lines, so a store would wait. */
static void prefetch_next_slot(const struct express *express) {
    if (express->busy == ALL_WORKERS)
        return;
    int worker = __builtin_ctz(~express->busy);
    const uint64_t *slot =
        express->board->rings[worker][express->ring_states[worker].posted % EXPRESS_RING];
    prefetch_for_write(slot);
    prefetch_for_write(slot + POLLED_HALVES / 2);
}

static void write_packet(uint64_t *slot, const struct express_plan *plan, const uint64_t *buffers,
                         uint64_t lap) {
    uint64_t polled[POLLED_HALVES], top_bits = 0;
    memcpy(polled, plan->halves, sizeof polled);
    if (plan->half_count > POLLED_HALVES)
        memcpy(slot + POLLED_HALVES, plan->halves + POLLED_HALVES,
               (plan->half_count - POLLED_HALVES) * sizeof *slot);
    const struct patch *patches = (const struct patch *)(plan->halves + plan->half_count);
    for (const struct patch *patch = patches; patch < patches + plan->patch_count; patch++)
        (patch->half < POLLED_HALVES ? polled : slot)[patch->half] += buffers[patch->buffer];
    /* The laps come last, when all that they vouch for is in place. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
#pragma GCC unroll 16
    for (uint32_t i = POLLED_HALVES - 1; i > 0; i--) {
        top_bits = top_bits << 1 | polled[i] >> 63;
        __atomic_store_n(&slot[i], (polled[i] & ~LAP_BIT) | lap, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&slot[0], top_bits << 1 | lap, __ATOMIC_RELAXED);
}

bool express_post(struct backend *backend, const struct express_plan *plan, const uint64_t *buffers,
                  void *cookie) {
    struct express *express = cuda_of(backend)->express;
    int worker = choose_worker(express);
    if (worker < 0)
        return false;
    struct ring_state *ring = &express->ring_states[worker];
    uint32_t job = ring->posted;
    write_packet(express->board->rings[worker][job % EXPRESS_RING], plan, buffers, lap_of(job));
    ring->posted = following(job);
    ring->shared_bytes = MAX(job == ring->returned ? 0 : ring->shared_bytes, plan->shared_bytes);
    express->cookies[job % EXPRESS_RING][worker] = cookie;
    express->busy |= 1U << worker;
    prefetch_next_slot(express);
    return true;
}

static void set_stop_flags(struct express *express, bool leave) {
    for (int worker = 0; worker < EXPRESS_WORKERS; worker++)
        __atomic_store_n(&express->board->stop_flags[worker].leave, leave, __ATOMIC_RELAXED);
}

static void ask_to_leave(struct express *express) {
    if (express->state != KERNEL_RESIDENT)
        return;
    express->state = KERNEL_STOPPING;
    set_stop_flags(express, true);
}

static void read_statuses(struct express *express, uint32_t workers) {
    FOR_EACH_WORKER(worker, workers & express->running) {
        uint32_t status = __atomic_load_n(&express->board->status[worker], __ATOMIC_ACQUIRE);
        express->ring_states[worker].finished = status / 2;
        if (status % 2) {
            express->running &= ~(1U << worker);
            ask_to_leave(express);
        }
    }
    if (!express->running)
        express->state = KERNEL_STOPPED;
}

static void start_workers(struct cuda_backend *cuda, uint32_t workers, bool resident) {
    struct express *express = cuda->express;
    struct express_launch launch = {.board = express->board, .resident = resident};
    /* A block that asks for less finds room sooner beside others' kernels. */
    unsigned count = 0, shared_bytes = resident ? express->shared_limit : 0;
    FOR_EACH_WORKER(worker, workers) {
        const struct ring_state *ring = &express->ring_states[worker];
        shared_bytes = MAX(shared_bytes, ring->shared_bytes);
        express->board->status[worker] = 2 * ring->finished;
        launch.ranges[count].worker = worker;
        launch.ranges[count].first = ring->finished;
        launch.ranges[count++].end = ring->posted;
    }
    if (resident) {
        set_stop_flags(express, false);
        express->state = KERNEL_RESIDENT;
    }
    express->running |= workers;
    cudaStream_t stream = express->streams[express->next_stream++ % STREAM_COUNT];
    if (!cuda->lost)
        cuda->lost = cuLaunchKernel(express->kernel, count, 1, 1, EXPRESS_THREADS, 1, 1,
                                    shared_bytes, stream, (void *[]){&launch}, NULL);
}

/* Finds workers for jobs that have none. They stay if the last launch was only a moment ago. */
static void serve_waiting(struct cuda_backend *cuda, bool may_stay) {
    struct express *express = cuda->express;
    uint32_t waiting = 0;
    FOR_EACH_WORKER(worker, express->busy & ~express->running) {
        if (express->ring_states[worker].posted != express->ring_states[worker].finished)
            waiting |= 1U << worker;
    }
    if (!waiting)
        return;
    uint64_t now = now_ns();
    bool resident =
        may_stay && express->has_room_to_stay && now - express->last_launch_ns < EXPRESS_QUIET_NS;
    express->last_launch_ns = now;
    if (!resident)
        start_workers(cuda, waiting, false);
    else if (!express->running) /* Otherwise they leave within microseconds. */
        start_workers(cuda, ALL_WORKERS, true);
}

size_t express_poll(struct backend *backend, bool may_stay, void **cookies, size_t capacity) {
    struct cuda_backend *cuda = cuda_of(backend);
    struct express *express = cuda->express;
    if (!may_stay)
        ask_to_leave(express);
    if (express->state == KERNEL_RESIDENT)
        read_statuses(express, express->busy);
    if (express->state != KERNEL_RESIDENT) {
        read_statuses(express, ALL_WORKERS);
        serve_waiting(cuda, may_stay);
    }
    size_t count = 0;
    FOR_EACH_WORKER(worker, express->busy) {
        struct ring_state *ring = &express->ring_states[worker];
        for (; ring->returned != ring->finished && count < capacity;
             ring->returned = following(ring->returned))
            cookies[count++] = express->cookies[ring->returned % EXPRESS_RING][worker];
        if (ring->returned == ring->posted)
            express->busy &= ~(1U << worker);
    }
    if (count)
        prefetch_next_slot(express);
    return count;
}

bool express_stop(struct backend *backend) {
    struct express *express = cuda_of(backend)->express;
    if (!express)
        return true;
    ask_to_leave(express);
    read_statuses(express, ALL_WORKERS);
    return !express->running;
}
