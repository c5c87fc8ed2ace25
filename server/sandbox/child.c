/* A sandbox's process and channel, from the daemon's side. */
#include "server/sandbox/child.h"

#include "proto/frame.h"
#include "proto/util.h"
#include "server/base/log.h"
#include "server/process/io.h"
#include "server/process/process.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define TEXT_OFFSET ((off_t)offsetof(struct channel, text))

struct folders {
    char text[8192];
};

static int add_folder(struct dl_phdr_info *library, size_t size, void *context) {
    (void)size;
    struct folders *folders = context;
    char path[PATH_MAX];
    if (!realpath(library->dlpi_name, path))
        return 0;
    /* With a colon at each end, so that a part of another folder's name is not found. */
    char entry[PATH_MAX + 2];
    snprintf(entry, sizeof entry, ":%.*s:", (int)(strrchr(path, '/') - path), path);
    size_t used = strlen(folders->text);
    if (!strstr(folders->text, entry) && used + strlen(entry) < sizeof folders->text)
        memcpy(folders->text + used, entry + 1, strlen(entry));
    return 0;
}

static bool open_channel(struct child *child, struct error *error) {
    child->memfd = memfd_create("gpuops-channel", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *memory = MAP_FAILED;
    if (child->memfd >= 0 && !ftruncate(child->memfd, sizeof(struct channel)) &&
        !fcntl(child->memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) &&
        lseek(child->memfd, TEXT_OFFSET, SEEK_SET) == TEXT_OFFSET)
        memory =
            mmap(NULL, sizeof(struct channel), PROT_READ | PROT_WRITE, MAP_SHARED, child->memfd, 0);
    if (memory == MAP_FAILED)
        return fail(error, GPUOPS_NO_MEMORY, "cannot start a sandbox: %s", strerror(errno));
    child->channel = memory;
    child->channel->posted = child->posted = 1;
    return true;
}

static void release(struct child *child) {
    if (child->doorbell)
        event_free(child->doorbell);
    if (child->exited)
        event_free(child->exited);
    if (child->channel)
        munmap(child->channel, sizeof *child->channel);
    close_fd(&child->memfd);
    close_fd(&child->socket);
    close_fd(&child->pidfd);
    *child = (struct child){0};
}

bool child_start(struct child *child, const struct backend *backend, struct event_base *events,
                 event_callback_fn doorbell, event_callback_fn exited, void *context,
                 struct error *error) {
    *child = (struct child){.memfd = -1, .socket = -1, .pidfd = -1};
    /* The sandbox loads the same backend, wherever that and the driver are installed. */
    struct folders libraries = {":"};
    dl_iterate_phdr(add_folder, &libraries);
    const char *argv[] = {"gpuops-sandbox", backend->ops->name, backend->device.uuid,
                          libraries.text, NULL};
    if (!open_channel(child, error) ||
        !process_start(argv, child->memfd, &child->pid, &child->socket, error)) {
        release(child);
        return false;
    }
    child->pidfd = (int)syscall(SYS_pidfd_open, child->pid, 0);
    if (child->pidfd >= 0 &&
        (child->doorbell =
             event_new(events, child->socket, EV_READ | EV_PERSIST, doorbell, context)) &&
        (child->exited = event_new(events, child->pidfd, EV_READ, exited, context)) &&
        !event_add(child->doorbell, NULL) && !event_add(child->exited, NULL))
        return true;
    error_format(error, GPUOPS_LIMIT, "cannot watch a sandbox: %s", strerror(errno));
    kill(child->pid, SIGKILL);
    waitpid(child->pid, NULL, 0);
    release(child);
    return false;
}

void child_post(struct child *child, const struct command *command, int descriptor) {
    struct channel *channel = child->channel;
    bool reached = descriptor < 0 || descriptor_send(child->socket, descriptor);
    channel->command = *command;
    channel->posted = ++child->posted;
    if (reached && channel->sandbox_asleep) {
        struct frame_header doorbell = {.flags = FRAME_DOORBELL};
        reached = frame_send(child->socket, &doorbell, sizeof doorbell, -1) > 0;
    }
    if (!reached)
        child_kill(child);
}

void child_expect_doorbell(struct child *child) {
    child->doorbells_due++;
    child->channel->daemon_asleep = true;
}

void child_take_doorbell(struct child *child) {
    char byte;
    ssize_t size = recv(child->socket, &byte, sizeof byte, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN)
        return;
    if (size <= 0 || !child->doorbells_due--)
        child_kill(child);
}

bool child_succeeded(const struct child *child, struct error *error) {
    gpuops_status status = *(volatile gpuops_status *)&child->channel->error.status;
    if (status == GPUOPS_OK)
        return true;
    memcpy(error->message, child->channel->error.message, sizeof error->message);
    error->message[sizeof error->message - 1] = '\0';
    text_make_plain(error->message, "");
    bool expected = status == GPUOPS_INVALID || status == GPUOPS_NO_MEMORY ||
                    status == GPUOPS_UNSUPPORTED || status == GPUOPS_KERNEL_FAULT;
    error->status = expected ? status : GPUOPS_DEVICE_FAILED;
    return false;
}

static char *copy_text(const struct child *child, uint64_t printed) {
    static const char cut[] = "\n[the rest of the output is dropped]\n";
    size_t size = MIN(printed, (uint64_t)MAX_KERNEL_OUTPUT_BYTES);
    char *text = size ? calloc(size + sizeof cut, 1) : NULL;
    if (!text)
        return NULL;
    memcpy(text, child->channel->text, size);
    for (char *nul = text; (nul = memchr(nul, '\0', (size_t)(text + size - nul)));)
        *nul = '?';
    if (printed > size)
        memcpy(text + size, cut, sizeof cut);
    text_make_plain(text, "\n\r\t");
    return text;
}

char *child_output(const struct child *child) {
    return copy_text(child, child->channel->text_size);
}

void child_kill(struct child *child) {
    if (!child->pid || child->killed)
        return;
    child->killed = true;
    event_del(child->doorbell);
    kill(child->pid, SIGKILL);
}

void child_reap(struct child *child, struct error *how, char **output) {
    int status = 0;
    waitpid(child->pid, &status, 0);
    if (WIFSIGNALED(status))
        error_format(how, GPUOPS_KERNEL_FAULT, "the sandbox died: %s", strsignal(WTERMSIG(status)));
    else
        error_format(how, GPUOPS_KERNEL_FAULT, "the sandbox exited with status %d",
                     WEXITSTATUS(status));
    off_t end = lseek(child->memfd, 0, SEEK_CUR);
    *output = copy_text(child, end > TEXT_OFFSET ? (uint64_t)(end - TEXT_OFFSET) : 0);
    release(child);
}
