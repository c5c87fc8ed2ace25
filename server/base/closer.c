/* Closes descriptors on a worker. */
#include "server/base/closer.h"

#include "server/base/workers.h"

#include <signal.h>

struct closing {
    struct task task;
    int fd;
};

static void interrupt_only(int number) {
    (void)number;
}

/* A timer that signals only this thread. */
static bool interrupter_new(timer_t *timer) {
    sigset_t urgent;
    sigemptyset(&urgent);
    sigaddset(&urgent, SIGURG);
    struct sigaction action = {.sa_handler = interrupt_only, .sa_flags = SA_RESTART};
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG, ._sigev_un._tid = gettid()};
    return !sigaction(SIGURG, &action, NULL) && !pthread_sigmask(SIG_UNBLOCK, &urgent, NULL) &&
           !timer_create(CLOCK_MONOTONIC, &event, timer);
}

/* A socket with SO_LINGER would hold up every later close, but a signal ends its wait. */
static void close_without_lingering(struct task *task) {
    const struct timespec interval = {.tv_nsec = MILLISECOND};
    timer_t interrupter;
    bool can_interrupt = interrupter_new(&interrupter);
    if (can_interrupt)
        timer_settime(interrupter, 0, &(struct itimerspec){interval, interval}, NULL);
    close(CONTAINER_OF(task, struct closing, task)->fd);
    if (can_interrupt)
        timer_delete(interrupter);
}

static void free_closing(struct task *task) {
    free(CONTAINER_OF(task, struct closing, task));
}

void close_later(int *fd) {
    struct closing *closing = *fd >= 0 ? malloc(sizeof *closing) : NULL;
    if (!closing) {
        close_fd(fd);
        return;
    }
    *closing = (struct closing){{.run = close_without_lingering, .destroy = free_closing}, *fd};
    *fd = -1;
    task_start(TASK_CLOSE, &closing->task);
    task_release(&closing->task);
}
