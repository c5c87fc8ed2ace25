/* Descriptors on their way from one daemon to the next. */
#include "server/service/handover.h"

#include "server/base/log.h"
#include "server/service/handover_connections.h"
#include "server/service/startup_arrays.h"
#include "server/service/startup_saved.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

/* "NAME=FD NAME=FD ...". Unlike $LISTEN_FDS it lets descriptors stay where they are, so an `exec`
 * that fails has overwritten none. */
static const char VARIABLE[] = "GPUOPS_HANDOVER";
static const char CONFIG[] = "config";
static const char CONNECTIONS[] = "connections";
static const char PARKING[] = "parking";

struct inheritance {
    char program[PATH_MAX]; /* found at start: an upgrade puts the new daemon at this path */
    struct stored_fd *kept; /* until the catalog has taken them */
    size_t count;
};

static bool inherit(struct handover *handover, const char *name, int fd, struct error *error) {
    struct inheritance *inheritance = handover->inheritance;
    uint64_t id;
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    if (stored_fd_name_parse(name, &id)) {
        struct stored_fd *kept =
            reallocarray(inheritance->kept, inheritance->count + 1, sizeof *kept);
        if (!kept)
            return fail_no_memory(error);
        inheritance->kept = kept;
        kept[inheritance->count++] = (struct stored_fd){id, fd};
    } else if (handover->config < 0 && !strcmp(name, CONFIG)) {
        handover->config = fd;
    } else if (handover->connections < 0 && !strcmp(name, CONNECTIONS)) {
        handover->connections = fd;
    } else if (handover->parking < 0 && !strcmp(name, PARKING)) {
        handover->parking = fd;
    } else if (sd_is_socket_unix(fd, SOCK_STREAM, 1, NULL, 0) > 0) {
        return sockets_inherit(&handover->sockets, name, fd, error);
    } else {
        log_message(LOG_WARNING, "ignoring the descriptor '%s' that was passed in", name);
        close(fd);
    }
    return true;
}

static bool inherit_from_manager(struct handover *handover, struct error *error) {
    char **names = NULL;
    int count = sd_listen_fds_with_names(true, &names);
    bool inherited =
        count >= 0 || fail(error, GPUOPS_INVALID, "$LISTEN_FDS is unusable: %s", strerror(-count));
    for (int i = 0; i < count; i++) {
        inherited = inherited && inherit(handover, names[i], SD_LISTEN_FDS_START + i, error);
        free(names[i]);
    }
    free(names);
    return inherited;
}

static bool inherit_across_exec(struct handover *handover, struct error *error) {
    const char *next = getenv(VARIABLE);
    for (const char *equals; next && (equals = strchr(next, '='));) {
        char name[sizeof(struct stored_fd_name)], *end;
        snprintf(name, sizeof name, "%.*s", (int)(equals - next), next);
        if (!inherit(handover, name, (int)strtol(equals + 1, &end, 10), error))
            return false;
        next = end + (*end == ' ');
    }
    /* It stays, because adding it at a handover would move `environ` under the driver's threads. */
    return !setenv(VARIABLE, "", true) || fail_no_memory(error);
}

bool handover_receive(struct handover *handover, struct error *error) {
    *handover = (struct handover){.config = -1,
                                  .connections = -1,
                                  .parking = -1,
                                  .inheritance = calloc(1, sizeof(struct inheritance))};
    if (!handover->inheritance)
        return fail_no_memory(error);
    if (!realpath("/proc/self/exe", handover->inheritance->program))
        return fail(error, GPUOPS_INVALID, "cannot find this program's path: %s", strerror(errno));
    return inherit_from_manager(handover, error) && inherit_across_exec(handover, error);
}

bool handover_restore(struct handover *handover, struct server *server, bool loads_files,
                      struct error *error) {
    struct inheritance *inheritance = handover->inheritance;
    struct catalog *catalog = server->catalog;
    struct error disk_failure = {0};
    if (!open_state_folder(server, &disk_failure) && !inheritance->count)
        return fail(error, GPUOPS_EXISTS, "cannot use the state folder %.250s: %.200s",
                    catalog->disk.folder.path, disk_failure.message);
    /* Not a reason to exit: after an `exec`, nobody else may be holding the descriptors. */
    if (catalog->trouble.status ||
        !catalog_restore(catalog, inheritance->kept, inheritance->count)) {
        log_message(LOG_ERR, "%s", catalog->trouble.message);
        return true;
    }
    bool has_device = !server->parked.is_parked;
    if (has_device && !apply_redos(server, error))
        return false;
    if (catalog->entries)
        log_message(LOG_INFO, "restored %u named arrays, in %s", HASH_COUNT(catalog->entries),
                    size_text(server->allocator.used[RESOURCE_DEVICE]).text);
    inheritance->count = 0;
    if (!load_saved_names(server, &disk_failure, error))
        return false;
    if (has_device)
        open_collections(server);
    if (loads_files)
        load_listed_arrays(server);
    return true;
}

void handover_restore_connections(struct handover *handover, struct net *net) {
    if (handover->connections < 0)
        return;
    connections_unpack(net, handover->connections);
    close_fd(&handover->connections);
    sd_notifyf(false, "FDSTOREREMOVE=1\nFDNAME=%s", CONNECTIONS);
}

bool handover_pack_connections(struct handover *handover, struct net *net) {
    struct error error;
    if (connections_pack(net, false, &handover->connections, &error))
        return true;
    log_message(LOG_WARNING, "the handover cannot keep the connections: %s", error.message);
    return false;
}

bool handover_has_store(void) {
    return getenv("NOTIFY_SOCKET");
}

bool handover_store_connections(const struct handover *handover, struct error *error) {
    /* Polled, the socket reports that its other end is closed, and systemd would drop it. */
    char message[64];
    snprintf(message, sizeof message, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", CONNECTIONS);
    int result = sd_pid_notify_with_fds(0, false, message, &handover->connections, 1);
    /* systemd ignores a message whose sender it can no longer identify. */
    if (result >= 0)
        result = sd_notify_barrier(false, BARRIER_SECONDS * SECOND / MICROSECOND);
    return result >= 0 ||
           fail(error, GPUOPS_DEVICE_FAILED,
                "cannot leave the connections in the descriptor store: %s", strerror(-result));
}

void handover_keep_config(struct handover *handover, const char *path) {
    if (!path)
        return;
    /* Without blocking, since it may be a pipe that has been read already. */
    CLEANUP(close_fd) int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    close_fd(&handover->config);
    handover->config = memfd_create("gpuops-config", MFD_CLOEXEC);
    if (sendfile(handover->config, file, NULL, INT_MAX) < 0)
        close_fd(&handover->config);
}

static bool cannot_execute(const char *program, struct error *error) {
    return fail(error, GPUOPS_INVALID, "cannot execute %.300s: %s", program, strerror(errno));
}

bool handover_is_possible(const struct handover *handover, struct error *error) {
    const char *program = handover->inheritance->program;
    return !access(program, X_OK) || cannot_execute(program, error);
}

static bool list_in_environment(const struct handover *handover, const struct stored_fd *kept,
                                size_t count) {
    CLEANUP(free_pointer) char *text = NULL;
    size_t size;
    FILE *list = open_memstream(&text, &size);
    if (!list)
        return false;
    for (size_t i = 0; i < handover->sockets.count; i++)
        fprintf(list, "%s=%d ", sockets_name(&handover->sockets.each[i]),
                handover->sockets.each[i].fd);
    if (handover->config >= 0)
        fprintf(list, "%s=%d ", CONFIG, handover->config);
    if (handover->connections >= 0)
        fprintf(list, "%s=%d ", CONNECTIONS, handover->connections);
    if (handover->parking >= 0)
        fprintf(list, "%s=%d ", PARKING, handover->parking);
    for (size_t i = 0; i < count; i++)
        fprintf(list, "%s=%d ", stored_fd_name(kept[i].id).text, kept[i].fd);
    bool is_whole = !ferror(list);
    return !fclose(list) && is_whole && !setenv(VARIABLE, text, true);
}

static void set_descriptor_flags(const struct handover *handover, const struct stored_fd *kept,
                                 size_t count, int flags) {
    for (size_t i = 0; i < handover->sockets.count; i++)
        fcntl(handover->sockets.each[i].fd, F_SETFD, flags);
    fcntl(handover->config, F_SETFD, flags);
    fcntl(handover->connections, F_SETFD, flags);
    fcntl(handover->parking, F_SETFD, flags);
    for (size_t i = 0; i < count; i++)
        fcntl(kept[i].fd, F_SETFD, flags);
}

static void execute_with(const struct handover *handover, const struct stored_fd *kept,
                         size_t count, char **argv, struct error *error) {
    if (!list_in_environment(handover, kept, count)) {
        (void)fail_no_memory(error);
        return;
    }
    set_descriptor_flags(handover, kept, count, 0);
    execv(handover->inheritance->program, argv);
    cannot_execute(handover->inheritance->program, error);
    set_descriptor_flags(handover, kept, count, FD_CLOEXEC);
}

void handover_exec(struct handover *handover, const struct server *server, char **argv,
                   struct error *error) {
    /* What has not been restored is passed on as it came. */
    if (handover->inheritance->count || server->catalog->trouble.status) {
        execute_with(handover, handover->inheritance->kept, handover->inheritance->count, argv,
                     error);
        return;
    }
    size_t count;
    struct stored_fd *kept = catalog_descriptors(server->catalog, &count);
    if (kept)
        execute_with(handover, kept, count, argv, error);
    else
        (void)fail_no_memory(error);
    free(kept);
}

void handover_free(struct handover *handover) {
    struct inheritance *inheritance = handover->inheritance;
    if (!inheritance)
        return;
    sockets_free(&handover->sockets);
    close_fd(&handover->config);
    close_fd(&handover->connections);
    for (size_t i = 0; i < inheritance->count; i++)
        close_fd(&inheritance->kept[i].fd);
    free(inheritance->kept);
    free(inheritance);
    handover->inheritance = NULL;
}
