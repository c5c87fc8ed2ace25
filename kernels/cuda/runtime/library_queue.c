/* The thread that calls cuFFT and cuSOLVER, and its queue. */
#include "kernels/cuda/runtime/library_queue.h"

#include "proto/list.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

struct task {
    struct link link;
    const struct library_ops *library;
    struct library_call call;
    uint64_t mark; /* the last one placed right behind it, or 0 */
    _Atomic uint64_t *passed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct link tasks; /* the first stays here while it runs */
static pthread_t thread;
static bool has_thread, is_stopping;
static _Atomic CUresult stream_status;

/* After a fatal error it leaves its task in the queue, so no further mark is passed. */
static void *serve(void *argument) {
    const struct cuda_backend *cuda = argument;
    cudaSetDevice(cuda->device);
    pthread_mutex_lock(&lock);
    while (!is_stopping) {
        if (list_is_empty(&tasks)) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        struct task *task = LIST_FIRST(&tasks, struct task, link);
        pthread_mutex_unlock(&lock);
        task->library->run(&task->call);
        stream_status = cuStreamSynchronize(task->call.stream);
        if (stream_status)
            return NULL;
        pthread_mutex_lock(&lock);
        list_remove(&task->link);
        if (task->mark)
            atomic_store_explicit(task->passed, task->mark, memory_order_release);
        free(task);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* With every signal blocked: they are the main thread's to take. */
static bool start_thread(struct cuda_backend *cuda, struct error *error) {
    list_init(&tasks);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&thread, NULL, serve, cuda);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    has_thread = !failure;
    return has_thread ||
           fail(error, GPUOPS_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
}

bool library_queue_add(struct cuda_backend *cuda, const struct library_ops *library,
                       const struct library_call *call, struct error *error) {
    if (!has_thread && !start_thread(cuda, error))
        return false;
    struct task *task = malloc(sizeof *task);
    if (!task)
        return fail_no_memory(error);
    *task = (struct task){.library = library, .call = *call};
    pthread_mutex_lock(&lock);
    list_append(&tasks, &task->link);
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    return true;
}

void library_queue_mark(uint64_t mark, _Atomic uint64_t *passed) {
    pthread_mutex_lock(&lock);
    if (!has_thread || list_is_empty(&tasks)) {
        atomic_store_explicit(passed, mark, memory_order_release);
    } else {
        struct task *last = CONTAINER_OF(tasks.previous, struct task, link);
        last->mark = mark;
        last->passed = passed;
    }
    pthread_mutex_unlock(&lock);
}

CUresult library_queue_status(void) {
    return stream_status;
}

void library_queue_close(struct cuda_backend *cuda) {
    (void)cuda;
    if (!has_thread)
        return;
    pthread_mutex_lock(&lock);
    is_stopping = true;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
    LIST_FOR_EACH (struct task, task, &tasks, link)
        free(task);
    has_thread = is_stopping = false;
    stream_status = CUDA_SUCCESS;
}
