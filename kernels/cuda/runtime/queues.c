/* A stream for each queue, and marks: numbers that the stream itself writes to host memory. */
#include "kernels/cuda/runtime/core.h"
#include "kernels/cuda/runtime/library_queue.h"

#include <stdatomic.h>
#include <string.h>

struct marks {
    struct {
        _Alignas(64) _Atomic uint64_t passed;
        _Alignas(64) uint64_t made;
    } of[QUEUE_COUNT];
};

bool stream_create(enum urgency urgency, cudaStream_t *stream, struct error *error) {
    const char *action = "create a stream";
    int lowest, highest;
    if (!runtime_ok(cudaDeviceGetStreamPriorityRange(&lowest, &highest), action, error))
        return false;
    int priority = urgency == URGENCY_LOW ? lowest : MIN(highest + (int)urgency, lowest);
    return runtime_ok(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, priority), action,
                      error);
}

bool queues_open(struct cuda_backend *cuda, struct error *error) {
    if (!runtime_ok(cudaHostAlloc((void **)&cuda->marks, sizeof *cuda->marks, cudaHostAllocMapped),
                    "pin host memory", error))
        return false;
    memset(cuda->marks, 0, sizeof *cuda->marks);
    for (int queue = 0; queue < (cuda->bare ? QUEUE_BATCH : QUEUE_COUNT); queue++) {
        enum urgency urgency = queue == QUEUE_QUICK   ? URGENCY_QUICK
                               : queue >= QUEUE_BATCH ? URGENCY_BATCH
                                                      : URGENCY_LOW;
        if (!stream_create(urgency, &cuda->streams[queue], error))
            return false;
    }
    return stream_create(URGENCY_QUICK, &cuda->clearing, error);
}

/* So that a card without stream memory operations is refused at the start. */
bool queues_try_marks(struct cuda_backend *cuda, struct error *error) {
    return driver_ok(cuStreamWriteValue64(cuda->streams[0], (CUdeviceptr)&cuda->marks->of[0].passed,
                                          0, CU_STREAM_WRITE_VALUE_DEFAULT),
                     "use the GPU's 64-bit stream memory operations", error);
}

void queues_close(struct cuda_backend *cuda) {
    for (int queue = 0; queue < QUEUE_COUNT; queue++)
        if (cuda->streams[queue])
            cudaStreamDestroy(cuda->streams[queue]);
    if (cuda->clearing)
        cudaStreamDestroy(cuda->clearing);
    cudaFreeHost(cuda->marks);
}

uint64_t queues_mark(struct backend *backend, enum queue queue) {
    struct cuda_backend *cuda = cuda_of(backend);
    uint64_t mark = ++cuda->marks->of[queue].made;
    /* The default includes a fence, so the queue's writes arrive before the mark does. */
    if (queue == QUEUE_LIBRARY)
        library_queue_mark(mark, &cuda->marks->of[queue].passed);
    else if (!cuda->lost)
        cuda->lost =
            cuStreamWriteValue64(cuda->streams[queue], (CUdeviceptr)&cuda->marks->of[queue].passed,
                                 mark, CU_STREAM_WRITE_VALUE_DEFAULT);
    return mark;
}

uint64_t queues_passed(struct backend *backend, enum queue queue) {
    return atomic_load_explicit(&cuda_of(backend)->marks->of[queue].passed, memory_order_acquire);
}

bool queues_check(struct backend *backend, struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    for (int queue = 0; queue < QUEUE_COUNT && cuda->streams[queue] && !cuda->lost; queue++) {
        CUresult result =
            queue == QUEUE_LIBRARY ? library_queue_status() : cuStreamQuery(cuda->streams[queue]);
        if (result != CUDA_ERROR_NOT_READY)
            cuda->lost = result;
    }
    return driver_ok(cuda->lost, "go on using the GPU", error);
}
