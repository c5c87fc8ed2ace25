/* The listening socket, and taking connections from it. */
#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

enum {
    ACCEPTS_EACH_TURN = 8
};

static const uint64_t BACKOFF_NS = 50 * MILLISECOND;

struct lock_path {
    char text[sizeof(struct sockaddr_un) + 8];
};

static struct lock_path lock_path(const char *socket) {
    struct lock_path path;
    snprintf(path.text, sizeof path.text, "%s.lock", socket);
    return path;
}

static struct sockaddr_un address_of(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

static bool remove_stale(const struct sockaddr_un *address, struct error *error) {
    const char *path = address->sun_path;
    struct stat status;
    if (lstat(path, &status))
        return true;
    if (!S_ISSOCK(status.st_mode))
        return fail(error, GPUOPS_EXISTS, "%s exists and is not a socket", path);
    CLEANUP(close_fd) int probe = new_socket();
    if (!connect(probe, (const struct sockaddr *)address, sizeof *address) || errno == EAGAIN)
        return fail(error, GPUOPS_EXISTS,
                    "another daemon is listening on %s: stop it, or give another --socket", path);
    if (errno != ECONNREFUSED || unlink(path))
        return fail(error, GPUOPS_DENIED, "cannot replace %s: %s", path, strerror(errno));
    return true;
}

bool listener_create(const char *path, mode_t mode, int *fd, struct error *error) {
    struct sockaddr_un address = address_of(path);
    /* So that of two daemons that start together, one does not take the other's for stale. */
    CLEANUP(close_fd)
    int lock = open(lock_path(path).text, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (lock < 0 || flock(lock, LOCK_EX))
        return fail(error, GPUOPS_DENIED, "cannot make the socket %s: %s", path, strerror(errno));
    if (!remove_stale(&address, error))
        return false;
    CLEANUP(close_fd) int listener = new_socket();
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) ||
        chmod(path, mode) || listen(listener, INT_MAX))
        return fail(error, GPUOPS_DENIED, "cannot listen on %s: %s", path, strerror(errno));
    *fd = listener;
    listener = -1; // NOLINT(clang-analyzer-deadcode.DeadStores): CLEANUP reads it
    return true;
}

/* A peer's pid is that of the process which called listen(), and a handover keeps the pid. */
static bool leads_here(const char *path) {
    struct sockaddr_un address = address_of(path);
    struct ucred peer;
    CLEANUP(close_fd) int probe = new_socket();
    return !connect(probe, (struct sockaddr *)&address, sizeof address) &&
           !getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
           peer.pid == getpid();
}

void listener_remove(const char *path) {
    if (leads_here(path))
        unlink(path);
    if (access(path, F_OK))
        unlink(lock_path(path).text);
}

void listener_renew(struct net *net) {
    const char *path = net->server->socket;
    if (net->paused || leads_here(path))
        return;
    struct error error;
    CLEANUP(close_fd) int fresh = -1;
    if (!listener_create(path, (mode_t)net->server->settings->socket_mode, &fresh, &error)) {
        log_message(LOG_ERR, "the socket is lost: %s", error.message);
        return;
    }
    event_del(net->listening);
    dup3(fresh, event_get_fd(net->listening), O_CLOEXEC);
    event_add(net->listening, NULL);
    log_message(LOG_INFO, "made the socket %s again", path);
}

static void on_connection(evutil_socket_t listener, short what, void *context) {
    (void)what;
    struct net *net = context;
    for (int i = 0; i < ACCEPTS_EACH_TURN; i++) {
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            net_adopt(net, fd);
        } else if (errno != ECONNABORTED && errno != EINTR) {
            if (errno == EAGAIN)
                return;
            /* The connection stays in the backlog, and would wake the loop again at once. */
            log_message(LOG_WARNING, "cannot take a connection: %s", strerror(errno));
            event_del(net->listening);
            timer_set(net->backoff, BACKOFF_NS);
            return;
        }
    }
}

static void listen_again(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct net *net = context;
    if (!net->paused)
        event_add(net->listening, NULL);
}

bool net_open(struct net *net, struct server *server, int listener, struct error *error) {
    cpu_set_t cpus;
    *net = (struct net){.server = server,
                        .cores = sched_getaffinity(0, sizeof cpus, &cpus) ? CPU_SETSIZE
                                                                          : CPU_COUNT(&cpus)};
    list_init(&net->connections);
    list_init(&net->active);
    list_init(&net->waking);
    net->listening = event_new(server->events, listener, EV_READ | EV_PERSIST, on_connection, net);
    net->backoff = evtimer_new(server->events, listen_again, net);
    if (!net->listening || !net->backoff)
        return fail_no_memory(error);
    if (listener >= 0 &&
        (evutil_make_socket_nonblocking(listener) || event_add(net->listening, NULL)))
        return fail(error, GPUOPS_INVALID, "cannot watch the listening socket");
    return true;
}

void net_close(struct net *net) {
    if (net->listening)
        event_free(net->listening);
    if (net->backoff)
        event_free(net->backoff);
}
