/* Closes descriptors on another thread. */
#include "server/base/closer.h"

#include "proto/util.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>

static int numbers[2] = {-1, -1};
static pthread_t thread;

static void *close_each(void *unused) {
    (void)unused;
    for (int fd; read(numbers[0], &fd, sizeof fd) == sizeof fd;)
        close(fd);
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
