/* The pool of workers. */
#include "server/base/workers.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

enum {
    MAX_WORKERS = 4
};

static const struct {
    const char *thread_name;
    size_t limit;
} kinds[TASK_KIND_COUNT] = {
    [TASK_CLOSE] = {"worker-close", 1},
    [TASK_NAMES] = {"worker-names", MAX_WORKERS},
    [TASK_MEMORY] = {"worker-memory", MAX_WORKERS},
    [TASK_PLAN] = {"worker-plan", MAX_WORKERS},
    [TASK_DISK] = {"worker-disk", MAX_WORKERS},
    [TASK_COMMIT] = {"worker-commit", 1},
    [TASK_FUNCTION] = {"worker-function", MAX_WORKERS},
    [TASK_HEADER] = {"worker-header", MAX_WORKERS},
    [TASK_KEYS] = {"worker-keys", MAX_WORKERS},
};

struct group {
    struct link queued;
    pthread_cond_t has_work;
    size_t unfinished, thread_count;
    pthread_t threads[MAX_WORKERS];
};

/* The lock guards these three. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct group groups[TASK_KIND_COUNT];
static struct link ended;
static bool is_closing;

static atomic_bool any_ended;
static int doorbell = -1;
static struct event *doorbell_event;
static size_t pending_counts[TASK_KIND_COUNT];

static void *work(void *context) {
    struct group *group = context;
    pthread_setname_np(pthread_self(), kinds[group - groups].thread_name);
    pthread_mutex_lock(&lock);
    while (!is_closing || !list_is_empty(&group->queued)) {
        if (list_is_empty(&group->queued)) {
            pthread_cond_wait(&group->has_work, &lock);
            continue;
        }
        struct task *task = LIST_FIRST(&group->queued, struct task, link);
        list_remove(&task->link);
        pthread_mutex_unlock(&lock);
        task->run(task);
        pthread_mutex_lock(&lock);
        group->unfinished--;
        list_append(&ended, &task->link);
        pthread_mutex_unlock(&lock);
        atomic_store(&any_ended, true);
        eventfd_write(doorbell, 1);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* It inherits a mask that leaves every signal to the loop. */
static void add_worker(struct group *group) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    group->thread_count += !pthread_create(&group->threads[group->thread_count], NULL, work, group);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool enqueue(enum task_kind kind, struct task *task) {
    struct group *group = &groups[kind];
    pthread_mutex_lock(&lock);
    if (group->unfinished >= group->thread_count && group->thread_count < kinds[kind].limit)
        add_worker(group);
    if (group->thread_count) {
        group->unfinished++;
        list_append(&group->queued, &task->link);
    }
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&group->has_work);
    return group->thread_count;
}

void task_start(enum task_kind kind, struct task *task) {
    task->kind = kind;
    task->is_pending = doorbell_event && enqueue(kind, task);
    pending_counts[kind] += task->is_pending;
    if (!task->is_pending)
        task->run(task);
}

void task_release(struct task *task) {
    task->is_released = true;
    if (!task->is_pending)
        task->destroy(task);
}

static struct task *take_ended(void) {
    pthread_mutex_lock(&lock);
    struct task *task = list_after(&ended, &ended, offsetof(struct task, link));
    if (task)
        list_remove(&task->link);
    pthread_mutex_unlock(&lock);
    return task;
}

bool workers_collect(void) {
    if (!atomic_load_explicit(&any_ended, memory_order_relaxed))
        return false;
    atomic_store(&any_ended, false);
    for (struct task *task; (task = take_ended());) {
        pending_counts[task->kind]--;
        task->is_pending = false;
        wait_queue_wake(&task->ended);
        if (task->is_released)
            task->destroy(task);
    }
    return true;
}

bool workers_have(enum task_kind kind) {
    return pending_counts[kind];
}

bool workers_are_busy(void) {
    for (int kind = 0; kind < TASK_KIND_COUNT; kind++)
        if (pending_counts[kind])
            return true;
    return false;
}

static void on_doorbell(evutil_socket_t fd, short what, void *context) {
    (void)what, (void)context;
    eventfd_t rings;
    eventfd_read(fd, &rings);
    workers_collect();
}

bool workers_open(struct event_base *events) {
    list_init(&ended);
    is_closing = false;
    for (struct group *group = groups; group < groups + TASK_KIND_COUNT; group++) {
        *group = (struct group){.has_work = PTHREAD_COND_INITIALIZER};
        list_init(&group->queued);
    }
    doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (doorbell >= 0)
        doorbell_event = event_new(events, doorbell, EV_READ | EV_PERSIST, on_doorbell, NULL);
    return doorbell_event && !event_add(doorbell_event, NULL);
}

void workers_close(void) {
    if (doorbell_event)
        event_free(doorbell_event);
    doorbell_event = NULL;
    pthread_mutex_lock(&lock);
    is_closing = true;
    pthread_mutex_unlock(&lock);
    for (struct group *group = groups; group < groups + TASK_KIND_COUNT; group++) {
        pthread_cond_broadcast(&group->has_work);
        while (group->thread_count)
            pthread_join(group->threads[--group->thread_count], NULL);
    }
    workers_collect();
    close_fd(&doorbell);
}
