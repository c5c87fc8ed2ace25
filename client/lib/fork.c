/* What happens to each connection at a fork. */
#include "client/lib/fork.h"

#include "client/lib/connection.h"
#include "client/lib/descriptors.h"

#include <pthread.h>

static struct link connections = {&connections, &connections};
static bool handlers_installed;

/* System calls only: the connection's next call tidies up the rest. */
static void disown(gpuops_connection *connection) {
    connection->forked = true;
    close_fd(&connection->channel.socket);
    close_fd(&connection->channel.outbox_descriptor);
    watch_close(&connection->watch);
    /* These were not inherited. Shared arrays were, and are registered again when a job uses them.
     */
    connection->channel.lane = connection->offered_lane = NULL;
    connection->staging.memory = connection->staging.offered = NULL;
}

static void in_child(void) {
    LIST_FOR_EACH (gpuops_connection, connection, &connections, link)
        disown(connection);
    descriptors_unlock();
}

static void install_handlers(void) {
    handlers_installed = !pthread_atfork(descriptors_lock, descriptors_unlock, in_child);
}

bool fork_watch(gpuops_connection *connection) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    if (!handlers_installed)
        return false;
    descriptors_lock();
    list_append(&connections, &connection->link);
    descriptors_unlock();
    return true;
}

void fork_forget(gpuops_connection *connection) {
    descriptors_lock();
    list_remove(&connection->link);
    descriptors_unlock();
}
