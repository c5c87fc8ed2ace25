/* Packs connections into a socket: first a memfd with a SavedConnections, then their descriptors.
 */
#include "server/service/handover_connections.h"

#include "server/base/closer.h"
#include "server/base/log.h"
#include "server/process/io.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

enum {
    /* The most that Linux passes in one message. */
    BATCH_DESCRIPTORS = 253,
    /* Below the most that one read gives. */
    MAX_SAVED_BYTES = 2000 << 20,
};

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(BATCH_DESCRIPTORS * sizeof(int))];
};

static bool send_batch(int socket, const int *fds, size_t count) {
    union control control = {0};
    control.header = (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof *fds),
                                      .cmsg_level = SOL_SOCKET,
                                      .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), fds, count * sizeof *fds);
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_SPACE(count * sizeof *fds)};
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

/* Gives how many came, which are the first ones if the process runs out of descriptors. */
static size_t receive_batch(int socket, int fds[BATCH_DESCRIPTORS]) {
    union control control;
    char byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != 1 || !CMSG_FIRSTHDR(&message))
        return 0;
    size_t count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof *fds;
    memcpy(fds, CMSG_DATA(&control.header), count * sizeof *fds);
    return count;
}

static int compare_descriptors(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

/* Sorts them, and gives how many are left without repeats. */
static size_t sort_unique(int *fds, size_t count) {
    if (!count)
        return 0;
    qsort(fds, count, sizeof *fds, compare_descriptors);
    size_t unique = 1;
    for (size_t i = 1; i < count; i++)
        if (fds[i] != fds[unique - 1])
            fds[unique++] = fds[i];
    return unique;
}

static bool save_and_send(struct net *net, bool keeps_all, int file, int socket,
                          struct saving *saving) {
    struct backend *backend = net->server->backend;
    Gpuops__SavedConnections saved = GPUOPS__SAVED_CONNECTIONS__INIT;
    if (!net_save(net, keeps_all, saving, &saved))
        return false;
    saved.backend = (char *)backend->ops->name;
    saved.device = backend->device.uuid;
    saved.descriptors = saving->descriptors;
    saved.n_descriptors = sort_unique(saving->descriptors, saving->descriptor_count);
    if (gpuops__saved_connections__get_packed_size(&saved) > MAX_SAVED_BYTES)
        return fail(&saving->error, GPUOPS_LIMIT, "their messages and kernels take over %s",
                    size_text(MAX_SAVED_BYTES).text);
    bool sent = message_write(file, &saved.base) && send_batch(socket, &file, 1);
    for (size_t i = 0; sent && i < saved.n_descriptors; i += BATCH_DESCRIPTORS)
        sent = send_batch(socket, saved.descriptors + i,
                          MIN(saved.n_descriptors - i, BATCH_DESCRIPTORS));
    return sent || fail(&saving->error, GPUOPS_LIMIT, "%s", strerror(errno));
}

bool connections_pack(struct net *net, bool keeps_all, int *packed, struct error *error) {
    CLEANUP(close_fd) int file = memfd_create("gpuops-connections", MFD_CLOEXEC);
    int ends[2];
    if (file < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail(error, GPUOPS_LIMIT, "%s", strerror(errno));
    struct saving saving = {0};
    arena_init(&saving.arena, NULL, 0, SIZE_MAX);
    bool sent = save_and_send(net, keeps_all, file, ends[0], &saving);
    arena_free(&saving.arena);
    free(saving.descriptors);
    close(ends[0]);
    if (sent) {
        *packed = ends[1];
    } else {
        close(ends[1]);
        *error = saving.error;
    }
    return sent;
}

static void receive_descriptors(int packed, const Gpuops__SavedConnections *saved,
                                struct received_descriptor *descriptors) {
    int fds[BATCH_DESCRIPTORS];
    for (size_t i = 0, count = 0; i < saved->n_descriptors; i++) {
        size_t place = i % BATCH_DESCRIPTORS;
        if (!place)
            count = receive_batch(packed, fds);
        descriptors[i] = (struct received_descriptor){.number = saved->descriptors[i],
                                                      .fd = place < count ? fds[place] : -1};
    }
}

static bool restore_all(struct net *net, int packed, const Gpuops__SavedConnections *saved) {
    struct server *server = net->server;
    struct restoring restoring = {
        .descriptors = calloc(saved->n_descriptors + 1, sizeof *restoring.descriptors),
        .descriptor_count = saved->n_descriptors,
        .is_same_device = !strcmp(saved->backend, server->backend->ops->name) &&
                          !strcmp(saved->device, server->backend->device.uuid)};
    if (!restoring.descriptors)
        return false;
    receive_descriptors(packed, saved, restoring.descriptors);
    server->engine.now_ns = now_ns();
    server->allocator.ignores_quotas = true;
    for (size_t i = 0; i < saved->n_connections; i++)
        net_restore(net, saved->connections[i], &restoring);
    server->allocator.ignores_quotas = false;
    for (size_t i = 0; i < restoring.descriptor_count; i++)
        close_later(&restoring.descriptors[i].fd);
    free(restoring.descriptors);
    return true;
}

static Gpuops__SavedConnections *receive_message(int packed) {
    int fds[BATCH_DESCRIPTORS];
    if (!receive_batch(packed, fds))
        return NULL;
    size_t size;
    CLEANUP(free_pointer) char *bytes = read_all(fds[0], MAX_SAVED_BYTES, &size);
    close(fds[0]);
    return bytes ? gpuops__saved_connections__unpack(NULL, size, (uint8_t *)bytes) : NULL;
}

void connections_unpack(struct net *net, int packed) {
    Gpuops__SavedConnections *saved = receive_message(packed);
    if (!saved || !restore_all(net, packed, saved))
        log_message(LOG_WARNING, "the last daemon's connections cannot be read, and are closed");
    gpuops__saved_connections__free_unpacked(saved, NULL);
}
