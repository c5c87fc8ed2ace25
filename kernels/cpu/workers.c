/* The worker threads and the queues that they serve. */
#include "kernels/cpu/workers.h"

#include "proto/list.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

enum {
    /* OpenBLAS has buffers for a fixed number of callers. */
    MAX_WORKERS = 32
};

struct task {
    struct link link;
    part_function *function;
    uint64_t part_count, started, ended;
    uint64_t mark; /* the last one placed right behind it, or 0 */
    uint64_t arguments[];
};

struct task_queue {
    struct link tasks;
    uint64_t marks;
    _Atomic uint64_t passed;
};

struct worker {
    struct workers *workers;
    pthread_t thread;
    void *workspace;
};

struct workers {
    pthread_mutex_t lock;
    pthread_cond_t any_work, quick_work;
    struct task_queue queues[QUEUE_COUNT];
    enum queue last_served;
    bool stopping;
    uint32_t count;
    /* The first serves QUEUE_QUICK alone, so that it never waits for a part of another queue. */
    struct worker threads[1 + MAX_WORKERS];
};

static struct task *task_with_a_part_to_start(struct task_queue *queue) {
    if (list_is_empty(&queue->tasks))
        return NULL;
    struct task *task = LIST_FIRST(&queue->tasks, struct task, link);
    return task->started < task->part_count ? task : NULL;
}

/* The quick queue comes first for every worker, and the others take turns. */
static struct task *choose_task(struct workers *workers, bool quick_only, enum queue *queue) {
    *queue = QUEUE_QUICK;
    struct task *task = task_with_a_part_to_start(&workers->queues[QUEUE_QUICK]);
    for (int tried = 0; !task && !quick_only && tried < QUEUE_COUNT; tried++) {
        *queue = workers->last_served = (workers->last_served + 1) % QUEUE_COUNT;
        task = task_with_a_part_to_start(&workers->queues[*queue]);
    }
    return task;
}

static void wake_for_first_task(struct workers *workers, enum queue queue) {
    struct task *task = task_with_a_part_to_start(&workers->queues[queue]);
    if (!task)
        return;
    uint64_t wanted = MIN(task->part_count, workers->count);
    if (queue == QUEUE_QUICK) {
        pthread_cond_signal(&workers->quick_work);
        wanted--;
    }
    while (wanted--)
        pthread_cond_signal(&workers->any_work);
}

static void end_task(struct workers *workers, enum queue queue, struct task *task) {
    list_remove(&task->link);
    if (task->mark)
        atomic_store_explicit(&workers->queues[queue].passed, task->mark, memory_order_release);
    free(task);
    wake_for_first_task(workers, queue);
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    struct workers *workers = worker->workers;
    bool quick_only = worker == workers->threads;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        enum queue queue;
        struct task *task = choose_task(workers, quick_only, &queue);
        if (!task) {
            pthread_cond_wait(quick_only ? &workers->quick_work : &workers->any_work,
                              &workers->lock);
            continue;
        }
        uint64_t part = task->started++;
        pthread_mutex_unlock(&workers->lock);
        task->function(task->arguments, part, worker->workspace);
        pthread_mutex_lock(&workers->lock);
        if (++task->ended == task->part_count)
            end_task(workers, queue, task);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

/* With every signal blocked: they are the main thread's to take. */
static bool start_thread(struct worker *worker, struct error *error) {
    worker->workspace = aligned_alloc(64, WORKSPACE_BYTES);
    if (!worker->workspace)
        return fail_no_memory(error);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&worker->thread, NULL, serve, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        free(worker->workspace);
        worker->workspace = NULL;
        return fail(error, GPUOPS_NO_MEMORY, "cannot start a worker thread: %s", strerror(failure));
    }
    pthread_setname_np(worker->thread, "gpuops-worker");
    return true;
}

bool workers_start(struct workers **result, struct error *error) {
    struct workers *workers = calloc(1, sizeof *workers);
    if (!workers)
        return fail_no_memory(error);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->any_work, NULL);
    pthread_cond_init(&workers->quick_work, NULL);
    for (size_t queue = 0; queue < QUEUE_COUNT; queue++)
        list_init(&workers->queues[queue].tasks);
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_WORKERS : CPU_COUNT(&allowed);
    workers->count = (uint32_t)MIN(cores, MAX_WORKERS);
    for (uint32_t i = 0; i <= workers->count; i++) {
        workers->threads[i].workers = workers;
        if (!start_thread(&workers->threads[i], error)) {
            workers_stop(workers);
            return false;
        }
    }
    *result = workers;
    return true;
}

void workers_stop(struct workers *workers) {
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->any_work);
    pthread_cond_broadcast(&workers->quick_work);
    pthread_mutex_unlock(&workers->lock);
    for (uint32_t i = 0; i <= workers->count && workers->threads[i].workspace; i++) {
        pthread_join(workers->threads[i].thread, NULL);
        free(workers->threads[i].workspace);
    }
    for (size_t queue = 0; queue < QUEUE_COUNT; queue++)
        LIST_FOR_EACH (struct task, task, &workers->queues[queue].tasks, link)
            free(task);
    free(workers);
}

uint32_t workers_count(const struct workers *workers) {
    return workers->count;
}

bool workers_submit(struct workers *workers, enum queue queue, part_function *function,
                    uint64_t part_count, const void *arguments, size_t size, struct error *error) {
    struct task *task = malloc(sizeof *task + size);
    if (!task)
        return fail_no_memory(error);
    *task = (struct task){.function = function, .part_count = part_count};
    memcpy(task->arguments, arguments, size);
    pthread_mutex_lock(&workers->lock);
    bool is_first = list_is_empty(&workers->queues[queue].tasks);
    list_append(&workers->queues[queue].tasks, &task->link);
    if (is_first)
        wake_for_first_task(workers, queue);
    pthread_mutex_unlock(&workers->lock);
    return true;
}

bool workers_queue_is_empty(struct workers *workers, enum queue queue) {
    pthread_mutex_lock(&workers->lock);
    bool is_empty = list_is_empty(&workers->queues[queue].tasks);
    pthread_mutex_unlock(&workers->lock);
    return is_empty;
}

uint64_t workers_mark(struct workers *workers, enum queue which) {
    struct task_queue *queue = &workers->queues[which];
    pthread_mutex_lock(&workers->lock);
    uint64_t mark = ++queue->marks;
    if (list_is_empty(&queue->tasks))
        atomic_store_explicit(&queue->passed, mark, memory_order_release);
    else
        CONTAINER_OF(queue->tasks.previous, struct task, link)->mark = mark;
    pthread_mutex_unlock(&workers->lock);
    return mark;
}

uint64_t workers_passed(struct workers *workers, enum queue queue) {
    return atomic_load_explicit(&workers->queues[queue].passed, memory_order_acquire);
}
