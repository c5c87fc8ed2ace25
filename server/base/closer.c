/* Closes descriptors on another thread. */
#include "server/base/closer.h"

#include "proto/util.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

static int numbers[2] = {-1, -1};
static pthread_t thread;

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
static void close_without_lingering(int fd, timer_t interrupter) {
    const struct timespec patience = {.tv_nsec = MILLISECOND};
    timer_settime(interrupter, 0, &(struct itimerspec){patience, patience}, NULL);
    close(fd);
    timer_settime(interrupter, 0, &(struct itimerspec){0}, NULL);
}

static void *close_each(void *unused) {
    (void)unused;
    timer_t interrupter;
    bool can_interrupt = interrupter_new(&interrupter);
    for (int fd; read(numbers[0], &fd, sizeof fd) == sizeof fd;) {
        if (can_interrupt)
            close_without_lingering(fd, interrupter);
        else
            close(fd);
    }
    if (can_interrupt)
        timer_delete(interrupter);
    return NULL;
}

bool closer_start(void) {
    if (pipe2(numbers, O_CLOEXEC) || fcntl(numbers[1], F_SETFL, O_NONBLOCK))
        return false;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&thread, NULL, close_each, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure)
        close_fd(&numbers[1]);
    return !failure;
}

void closer_stop(void) {
    if (numbers[1] >= 0) {
        close_fd(&numbers[1]);
        pthread_join(thread, NULL);
    }
    close_fd(&numbers[0]);
}

void close_later(int *fd) {
    if (*fd >= 0 && write(numbers[1], fd, sizeof *fd) != sizeof *fd)
        close(*fd);
    *fd = -1;
}
