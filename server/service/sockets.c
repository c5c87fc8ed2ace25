/* Which sockets the daemon listens on. */
#include "server/service/sockets.h"

#include "server/base/log.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SYSTEM_FOLDER "/run/gpuops"

static const struct {
    const char *pattern;
    enum socket_role role;
    bool is_own;
} names[] = {
    {"listener", SOCKET_MAIN, false},       {"own-listener", SOCKET_MAIN, true},
    {"tenant", SOCKET_TENANT, false},       {"own-tenant", SOCKET_TENANT, true},
    {"gpuopsd.socket", SOCKET_MAIN, false}, {"gpuopsd@*.socket", SOCKET_MAIN, false},
};

/* Takes `fd`, also when it fails. */
static struct listening_socket *add(struct sockets *sockets, int fd, enum socket_role role,
                                    bool is_own, struct error *error) {
    struct listening_socket *each = reallocarray(sockets->each, sockets->count + 1, sizeof *each);
    if (!each) {
        close(fd);
        (void)fail_no_memory(error);
        return NULL;
    }
    sockets->each = each;
    each[sockets->count] = (struct listening_socket){fd, role, is_own, socket_path(fd)};
    return &each[sockets->count++];
}

bool sockets_inherit(struct sockets *sockets, const char *name, int fd, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!fnmatch(names[i].pattern, name, 0))
            return add(sockets, fd, names[i].role, names[i].is_own, error);
    return add(sockets, fd, SOCKET_UNNAMED, false, error);
}

const char *sockets_name(const struct listening_socket *socket) {
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (names[i].role == socket->role && names[i].is_own == socket->is_own)
            return names[i].pattern;
    return "unnamed";
}

/* The main socket */

/* Where a client with the same flags and environment will look. */
static bool choose_path(const struct settings *settings, char *path, size_t size,
                        struct error *error) {
    const char *given = settings->socket[0] ? settings->socket : getenv("GPUOPS_SOCKET");
    const char *device = settings->device, *runtime = getenv("XDG_RUNTIME_DIR");
    bool numbered = *device && !device[strspn(device, "0123456789")];
    int length;
    if (given && *given) {
        length = snprintf(path, size, "%s", given);
    } else if (!geteuid() || !access(SYSTEM_FOLDER, W_OK)) {
        mkdir(SYSTEM_FOLDER, 0755);
        length = snprintf(path, size, SYSTEM_FOLDER "/%s.sock", numbered ? device : "gpuops");
    } else if (runtime) {
        length = snprintf(path, size, "%s/gpuops.sock", runtime);
    } else {
        return fail(error, GPUOPS_INVALID,
                    "cannot write to " SYSTEM_FOLDER ", and XDG_RUNTIME_DIR is not set: "
                    "give --socket PATH");
    }
    return (size_t)length < size ||
           fail(error, GPUOPS_LIMIT, "a socket's path may have %zu bytes, not %d", size - 1,
                length);
}

static struct listening_socket *main_socket(const struct sockets *sockets) {
    for (size_t i = 0; i < sockets->count; i++)
        if (sockets->each[i].role == SOCKET_MAIN)
            return &sockets->each[i];
    return NULL;
}

bool sockets_find_main(struct sockets *sockets, struct server *server, int *fd,
                       struct error *error) {
    const struct settings *settings = server->settings;
    struct listening_socket *found = main_socket(sockets);
    for (size_t i = 0; i < sockets->count; i++) {
        struct listening_socket *socket = &sockets->each[i];
        if (!found && socket->role == SOCKET_UNNAMED &&
            !settings_tenant(settings, socket->path.text))
            found = socket;
        socket->role = socket == found ? SOCKET_MAIN : SOCKET_TENANT;
    }
    if (!found && !(choose_path(settings, server->socket, sizeof server->socket, error) &&
                    listener_create(server->socket, (mode_t)settings->socket_mode, fd, error) &&
                    (found = add(sockets, *fd, SOCKET_MAIN, true, error))))
        return false;
    memcpy(server->socket, found->path.text, sizeof server->socket);
    *fd = found->fd;
    return true;
}

/* Under the same descriptor. */
static bool renew(const struct listening_socket *socket, uint64_t mode, struct net *net,
                  struct error *error) {
    CLEANUP(close_fd) int fresh = -1;
    if (!listener_create(socket->path.text, (mode_t)mode, &fresh, error))
        return false;
    net_replace_listener(net, socket->fd, fresh);
    log_message(LOG_INFO, "made the socket %s again", socket->path.text);
    return true;
}

void sockets_renew_main(struct sockets *sockets, struct net *net) {
    const struct listening_socket *socket = main_socket(sockets);
    struct error error;
    if (socket->is_own && !net->paused && !listener_is_at(socket->path.text) &&
        !renew(socket, net->server->settings->socket_mode, net, &error))
        log_message(LOG_ERR, "the socket is lost: %s", error.message);
}

/* Tenants' sockets */

bool sockets_watch_tenants(const struct sockets *sockets, struct net *net, struct error *error) {
    for (size_t i = 0; i < sockets->count; i++)
        if (sockets->each[i].role == SOCKET_TENANT &&
            !net_add_listener(net, sockets->each[i].fd, true, error))
            return false;
    return true;
}

static void drop(struct sockets *sockets, struct listening_socket *socket, struct net *net) {
    listener_remove(socket->path.text);
    net_remove_listener(net, socket->fd);
    close(socket->fd);
    *socket = sockets->each[--sockets->count];
}

/* The folder is never removed, since containers have it mounted. */
static void make_folder(const char *socket) {
    struct socket_path copy;
    snprintf(copy.text, sizeof copy.text, "%s", socket);
    const char *folder = dirname(copy.text);
    if (!mkdir(folder, 0755))
        fchmodat(AT_FDCWD, folder, 0755, AT_SYMLINK_NOFOLLOW);
}

static bool provide(struct sockets *sockets, const struct tenant *tenant, struct net *net,
                    struct error *error) {
    struct listening_socket *socket = NULL;
    for (size_t i = 0; i < sockets->count; i++)
        if (!strcmp(sockets->each[i].path.text, tenant->socket))
            socket = &sockets->each[i];
    if (socket && (!socket->is_own || socket->role == SOCKET_MAIN))
        return true;
    if (socket && listener_is_at(tenant->socket))
        return listener_set_mode(tenant->socket, (mode_t)tenant->socket_mode, error);
    if (listener_is_at(tenant->socket))
        return fail(error, GPUOPS_EXISTS, "%s is another path to one of this daemon's sockets",
                    tenant->socket);
    make_folder(tenant->socket);
    if (socket)
        return renew(socket, tenant->socket_mode, net, error);
    int fd;
    if (!listener_create(tenant->socket, (mode_t)tenant->socket_mode, &fd, error) ||
        !(socket = add(sockets, fd, SOCKET_TENANT, true, error)))
        return false;
    if (net_add_listener(net, fd, true, error))
        return true;
    drop(sockets, socket, net);
    return false;
}

void sockets_follow_config(struct sockets *sockets, struct net *net) {
    const struct settings *settings = net->server->settings;
    struct error *trouble = &net->server->socket_trouble, cause;
    for (size_t i = sockets->count; i--;) {
        struct listening_socket *socket = &sockets->each[i];
        if (socket->role == SOCKET_MAIN || settings_tenant(settings, socket->path.text))
            continue;
        if (socket->is_own)
            drop(sockets, socket, net);
        else
            log_message(LOG_WARNING, "%s refuses everyone: the config has no [socket] for it",
                        socket->path.text);
    }
    trouble->status = GPUOPS_OK;
    for (size_t i = 0; i < settings->tenant_count; i++)
        if (!provide(sockets, &settings->tenants[i], net, &cause)) {
            error_format(trouble, cause.status, "a tenant has no socket: %.400s", cause.message);
            log_message(LOG_ERR, "%s", trouble->message);
        }
}

void sockets_remove_files(const struct sockets *sockets) {
    for (size_t i = 0; i < sockets->count; i++)
        if (sockets->each[i].is_own)
            listener_remove(sockets->each[i].path.text);
}

void sockets_free(struct sockets *sockets) {
    for (size_t i = 0; i < sockets->count; i++)
        close(sockets->each[i].fd);
    free(sockets->each);
}
