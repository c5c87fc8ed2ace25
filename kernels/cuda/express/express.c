/* The host's side of express (see express.h): posting jobs, starting workers, collecting ends. */
#include "kernels/cuda/express/express.h"

#include <string.h>

enum {
    /* Launches take turns among them, so that a later one need not wait for an earlier. */
    STREAM_COUNT = 4,
    SHARED_BYTES = EXPRESS_REGISTERS * REGISTER_BYTES * EXPRESS_THREADS,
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
    uint32_t next_worker, next_stream;
    uint64_t last_launch_ns;
    struct tally {
        uint32_t posted, finished, returned;
    } tallies[EXPRESS_WORKERS];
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
        !driver_ok(cuOccupancyMaxActiveBlocksPerMultiprocessor(&fitting, express->kernel,
                                                               EXPRESS_THREADS, SHARED_BYTES),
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
        const struct tally *tally = &express->tallies[worker];
        if (((tally->posted - tally->returned) & EXPRESS_COUNT_MASK) < EXPRESS_RING)
            return worker;
    }
    return -1;
}

bool express_post(struct backend *backend, struct prepared *prepared, const uint64_t *buffers,
                  void *cookie) {
    struct express *express = cuda_of(backend)->express;
    int worker = choose_worker(express);
    if (worker < 0)
        return false;
    uint32_t job = express->tallies[worker].posted;
    express->tallies[worker].posted = following(job);
    express->cookies[job % EXPRESS_RING][worker] = cookie;
    express->busy |= 1U << worker;

    const struct packet *packet = ((struct cuda_prepared *)prepared)->packet;
    struct word *slot = express->board->rings[worker][job % EXPRESS_RING];
    for (uint32_t i = 0; i < packet->word_count; i++)
        slot[i] = packet->words[i];
    for (uint32_t i = 0; i < packet->patch_count; i++)
        slot[packet->patches[i].word].value += buffers[packet->patches[i].buffer];
    /* The laps come last, when all that they vouch for is in place. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    uint32_t lap = lap_of(job) << CODE_LAP;
    for (uint32_t i = 0; i < EXPRESS_POLLED_WORDS; i++)
        __atomic_store_n(&slot[i].code, (i < packet->word_count ? packet->words[i].code : 0) | lap,
                         __ATOMIC_RELAXED);
    return true;
}

static void set_stop_flags(struct express *express, bool leave) {
    for (int worker = 0; worker < EXPRESS_WORKERS; worker++)
        __atomic_store_n(&express->board->stop_flags[worker].leave.code, leave, __ATOMIC_RELAXED);
}

static void dismiss(struct express *express) {
    if (express->state != KERNEL_RESIDENT)
        return;
    express->state = KERNEL_STOPPING;
    set_stop_flags(express, true);
}

static void read_statuses(struct express *express, uint32_t workers) {
    FOR_EACH_WORKER(worker, workers & express->running) {
        uint32_t status = __atomic_load_n(&express->board->status[worker], __ATOMIC_ACQUIRE);
        express->tallies[worker].finished = status / 2;
        if (status % 2) {
            express->running &= ~(1U << worker);
            dismiss(express);
        }
    }
    if (!express->running)
        express->state = KERNEL_STOPPED;
}

static void start_workers(struct cuda_backend *cuda, uint32_t workers, bool resident) {
    struct express *express = cuda->express;
    struct express_launch launch = {.board = express->board, .resident = resident};
    unsigned count = 0;
    FOR_EACH_WORKER(worker, workers) {
        const struct tally *tally = &express->tallies[worker];
        express->board->status[worker] = 2 * tally->finished;
        launch.ranges[count].worker = worker;
        launch.ranges[count].first = tally->finished;
        launch.ranges[count++].end = tally->posted;
    }
    if (resident) {
        set_stop_flags(express, false);
        express->state = KERNEL_RESIDENT;
    }
    express->running |= workers;
    cudaStream_t stream = express->streams[express->next_stream++ % STREAM_COUNT];
    if (!cuda->lost)
        cuda->lost = cuLaunchKernel(express->kernel, count, 1, 1, EXPRESS_THREADS, 1, 1,
                                    SHARED_BYTES, stream, (void *[]){&launch}, NULL);
}

/* Finds workers for jobs that have none. They stay if the last launch was only a moment ago. */
static void serve_waiting(struct cuda_backend *cuda, bool may_stay) {
    struct express *express = cuda->express;
    uint32_t waiting = 0;
    FOR_EACH_WORKER(worker, express->busy & ~express->running) {
        if (express->tallies[worker].posted != express->tallies[worker].finished)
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
        dismiss(express);
    if (express->state == KERNEL_RESIDENT)
        read_statuses(express, express->busy);
    if (express->state != KERNEL_RESIDENT) {
        read_statuses(express, ALL_WORKERS);
        serve_waiting(cuda, may_stay);
    }
    size_t count = 0;
    FOR_EACH_WORKER(worker, express->busy) {
        struct tally *tally = &express->tallies[worker];
        for (; tally->returned != tally->finished && count < capacity;
             tally->returned = following(tally->returned))
            cookies[count++] = express->cookies[tally->returned % EXPRESS_RING][worker];
        if (tally->returned == tally->posted)
            express->busy &= ~(1U << worker);
    }
    return count;
}

bool express_stop(struct backend *backend) {
    struct express *express = cuda_of(backend)->express;
    if (!express)
        return true;
    dismiss(express);
    read_statuses(express, ALL_WORKERS);
    return !express->running;
}
