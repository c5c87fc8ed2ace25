/* Listening sockets, and taking connections from them. */
#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/net/connection.h"
#include "server/net/identity.h"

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

struct listener {
    struct link link;
    struct net *net;
    struct event *event;
    bool is_for_tenant;
};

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

static bool refuse_second_daemon(const char *path, struct error *error) {
    return fail(error, GPUOPS_EXISTS,
                "another daemon is listening on %s: stop it, or give another --socket", path);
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
        return refuse_second_daemon(path, error);
    if (errno != ECONNREFUSED || unlink(path))
        return fail(error, GPUOPS_DENIED, "cannot replace %s: %s", path, strerror(errno));
    return true;
}

/* A tenant may be able to write the folder, and to put a link in the socket's place. */
bool listener_set_mode(const char *path, mode_t mode, struct error *error) {
    return !fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW) ||
           fail(error, GPUOPS_DENIED, "cannot set the mode of %s: %s", path, strerror(errno));
}

/* A client that waits for the socket tries it as soon as it is there, and must not be refused. */
static bool bind_for_others(int listener, const struct sockaddr_un *address, mode_t mode) {
    mode_t usual = umask(~mode & (S_IRWXG | S_IRWXO));
    bool is_bound = !bind(listener, (const struct sockaddr *)address, sizeof *address);
    umask(usual);
    return is_bound;
}

bool listener_create(const char *path, mode_t mode, int *fd, struct error *error) {
    struct sockaddr_un address = address_of(path);
    /* So that of two daemons that start together, one does not take the other's for stale. It is
     * not waited for, since a tenant could hold it for ever. */
    CLEANUP(close_fd)
    int lock =
        open(lock_path(path).text, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (lock < 0 || flock(lock, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK ? refuse_second_daemon(path, error)
                                    : fail(error, GPUOPS_DENIED, "cannot make the socket %s: %s",
                                           path, strerror(errno));
    if (!remove_stale(&address, error))
        return false;
    CLEANUP(close_fd) int listener = new_socket();
    if (listener < 0 || !bind_for_others(listener, &address, mode) ||
        !listener_set_mode(path, mode, error) || listen(listener, INT_MAX))
        return fail(error, GPUOPS_DENIED, "cannot listen on %s: %s", path, strerror(errno));
    *fd = listener;
    listener = -1; // NOLINT(clang-analyzer-deadcode.DeadStores): CLEANUP reads it
    return true;
}

/* A peer's pid is that of the process which called listen(), and a handover keeps the pid. */
bool listener_is_at(const char *path) {
    struct sockaddr_un address = address_of(path);
    struct ucred peer;
    CLEANUP(close_fd) int probe = new_socket();
    return !connect(probe, (struct sockaddr *)&address, sizeof address) &&
           !getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
           peer.pid == getpid();
}

void listener_remove(const char *path) {
    if (listener_is_at(path))
        unlink(path);
    if (access(path, F_OK))
        unlink(lock_path(path).text);
}

static void watch_listeners(struct net *net, bool watches) {
    LIST_FOR_EACH (struct listener, listener, &net->listeners, link)
        if (watches)
            event_add(listener->event, NULL);
        else
            event_del(listener->event);
}

static void take_connection(const struct listener *listener, int fd) {
    if (!listener->is_for_tenant || tenant_of(listener->net->server->settings, fd)) {
        net_adopt(listener->net, fd);
        return;
    }
    struct error why;
    error_format(&why, GPUOPS_DENIED, "the daemon's config has no [socket %s]",
                 socket_path(fd).text);
    text_make_plain(why.message, "");
    socket_refuse(fd, &why);
}

static void on_connection(evutil_socket_t socket, short what, void *context) {
    (void)what;
    const struct listener *listener = context;
    for (int i = 0; i < ACCEPTS_EACH_TURN; i++) {
        int fd = accept4(socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            take_connection(listener, fd);
        } else if (errno != ECONNABORTED && errno != EINTR) {
            if (errno == EAGAIN)
                return;
            /* The connection stays in the backlog, and would wake the loop again at once. */
            log_message(LOG_WARNING, "cannot take a connection: %s", strerror(errno));
            watch_listeners(listener->net, false);
            timer_set(listener->net->backoff, BACKOFF_NS);
            return;
        }
    }
}

static void listen_again(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct net *net = context;
    watch_listeners(net, !net->paused);
}

void net_pause(struct net *net, bool paused) {
    net->paused = paused;
    watch_listeners(net, !paused);
    LIST_FOR_EACH (struct connection, connection, &net->connections, link)
        connection_attend_soon(connection);
}

static void free_listener(struct listener *listener) {
    account_refund(&listener->net->server->allocator.own, RESOURCE_DESCRIPTORS,
                   listener->is_for_tenant);
    if (listener->event)
        event_free(listener->event);
    list_remove(&listener->link);
    free(listener);
}

bool net_add_listener(struct net *net, int fd, bool is_for_tenant, struct error *error) {
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return fail_no_memory(error);
    *listener = (struct listener){
        .net = net,
        .event = event_new(net->server->events, fd, EV_READ | EV_PERSIST, on_connection, listener),
        .is_for_tenant = is_for_tenant};
    list_append(&net->listeners, &listener->link);
    account_force(&net->server->allocator.own, RESOURCE_DESCRIPTORS, is_for_tenant);
    if (listener->event && !evutil_make_socket_nonblocking(fd) &&
        (net->paused || !event_add(listener->event, NULL)))
        return true;
    free_listener(listener);
    return fail(error, GPUOPS_NO_MEMORY, "out of host memory for a listening socket");
}

void net_remove_listener(struct net *net, int fd) {
    LIST_FOR_EACH (struct listener, listener, &net->listeners, link)
        if (event_get_fd(listener->event) == fd)
            free_listener(listener);
}

void net_replace_listener(struct net *net, int fd, int fresh) {
    watch_listeners(net, false);
    dup3(fresh, fd, O_CLOEXEC);
    watch_listeners(net, !net->paused);
}

bool net_open(struct net *net, struct server *server, int listener, struct error *error) {
    cpu_set_t cpus;
    *net = (struct net){.server = server,
                        .cores = sched_getaffinity(0, sizeof cpus, &cpus) ? CPU_SETSIZE
                                                                          : CPU_COUNT(&cpus)};
    list_init(&net->listeners);
    list_init(&net->connections);
    list_init(&net->active);
    list_init(&net->waking);
    if (!(net->backoff = evtimer_new(server->events, listen_again, net)))
        return fail_no_memory(error);
    return listener < 0 || net_add_listener(net, listener, false, error);
}

void net_close(struct net *net) {
    if (!net->backoff)
        return;
    LIST_FOR_EACH (struct listener, listener, &net->listeners, link)
        free_listener(listener);
    event_free(net->backoff);
}
