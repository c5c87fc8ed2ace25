/* What happens to each connection at a fork. */
#include "client/lib/fork.h"

#include "client/lib/array.h"

#include <pthread.h>
#include <sys/mman.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct link connections = {&connections, &connections};
static bool handlers_installed;

void fork_lock(void) {
    pthread_mutex_lock(&mutex);
}

void fork_unlock(void) {
    pthread_mutex_unlock(&mutex);
}

void close_unforked(int *descriptor) {
    fork_lock();
    close_fd(descriptor);
    fork_unlock();
}

/* System calls only: the connection's next call tidies up the rest. */
static void disown(gpuops_connection *connection) {
    connection->forked = true;
    close_fd(&connection->channel.socket);
    close_fd(&connection->channel.outbox_descriptor);
    close_fd(&connection->watch.epoll);
    close_fd(&connection->watch.event);
    /* These were not inherited. */
    connection->channel.lane = connection->offered_lane = NULL;
    connection->staging.memory = connection->staging.offered = NULL;
    LIST_FOR_EACH (gpuops_array, array, &connection->shared_arrays, link) {
        if (array->memfd < 0)
            continue;
        close_fd(&array->memfd);
        /* Blank pages keep the address from being reused while pointers to it are about. */
        (void)mmap(array->data, array->mapped_bytes, PROT_READ | PROT_WRITE,
                   MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
}

static void in_child(void) {
    LIST_FOR_EACH (gpuops_connection, connection, &connections, link)
        disown(connection);
    fork_unlock();
}

static void install_handlers(void) {
    handlers_installed = !pthread_atfork(fork_lock, fork_unlock, in_child);
}

bool fork_watch(gpuops_connection *connection) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    if (!handlers_installed)
        return false;
    fork_lock();
    list_append(&connections, &connection->link);
    fork_unlock();
    return true;
}

void fork_forget(gpuops_connection *connection) {
    fork_lock();
    list_remove(&connection->link);
    fork_unlock();
}
