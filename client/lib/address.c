/* Choosing the daemon's socket, connecting to it, and checking who answers. */
#include "client/lib/address.h"

#include "client/lib/descriptors.h"
#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#define SYSTEM_FOLDER "/run/gpuops"
#define SYSTEM_SOCKET SYSTEM_FOLDER "/gpuops.sock"
#define MAX_PATH_BYTES (sizeof((struct sockaddr_un){0}.sun_path) - 1)

enum {
    MAX_LINKS = 40, /* as many as Linux follows */
};

const char *setting(const char *given, const char *variable) {
    const char *value = given && given[0] ? given : secure_getenv(variable);
    return value && value[0] ? value : NULL;
}

/* The length of the UTF-8 character that the text starts with, or 0 if it is none. */
static size_t character_length(const unsigned char *text) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0x80)
        return 1;
    size_t length = text[0] < 0xc0 ? 0 : text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
    uint32_t code = text[0] & 0xffU >> (length + 1);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool valid = text[0] < 0xf8 && code >= least[length] && code <= 0x10ffff && code >> 11 != 0x1b;
    return valid ? length : 0;
}

/* A copy in which each byte that is not UTF-8 reads \xNN. */
static char *escaped(const char *path) {
    char *text = malloc(4 * strlen(path) + 1), *end = text;
    if (!text)
        return NULL;
    while (*path) {
        size_t length = character_length((const unsigned char *)path);
        if (length)
            end = mempcpy(end, path, length);
        else
            end += snprintf(end, sizeof "\\xff", "\\x%02x", (unsigned char)*path);
        path += MAX(length, 1);
    }
    *end = '\0';
    return text;
}

static bool address_set(struct address *address, const char *path, struct error *error) {
    if (strlen(path) > MAX_PATH_BYTES)
        return fail(error, GPUOPS_LIMIT,
                    "the socket's path has %zu bytes, over the limit of %zu: use a shorter one",
                    strlen(path), MAX_PATH_BYTES);
    char folder[PATH_MAX] = "", *whole;
    if (path[0] != '/' && !getcwd(folder, sizeof folder))
        return fail(error, GPUOPS_NO_DAEMON,
                    "the socket's path is relative, and the current folder is unknown: %s",
                    strerror(errno));
    if (asprintf(&whole, "%s%s%s", folder, folder[0] && folder[1] ? "/" : "", path) < 0)
        return fail_no_memory(error);
    if (!(address->text = escaped(whole))) {
        free(whole);
        return fail_no_memory(error);
    }
    address->path = whole;
    return true;
}

bool address_choose(struct address *address, const char *socket, const char *device,
                    struct error *error) {
    if ((socket = setting(socket, "GPUOPS_SOCKET")))
        return address_set(address, socket, error);
    device = setting(device, "GPUOPS_DEVICE");
    const char *folder = setting(NULL, "XDG_RUNTIME_DIR");
    char path[PATH_MAX] = SYSTEM_SOCKET;
    if (device && device[strspn(device, "0123456789")])
        return fail(error, GPUOPS_INVALID,
                    "the device must be a number in nvidia-smi's order, not '%s'", device);
    if (device)
        snprintf(path, sizeof path, SYSTEM_FOLDER "/%s.sock", device);
    else if (folder && access(SYSTEM_SOCKET, F_OK) != 0)
        snprintf(path, sizeof path, "%s/gpuops.sock", folder);
    return address_set(address, path, error);
}

void address_free(struct address *address) {
    free(address->path);
    free(address->text);
}

/* Trust */

static bool is_root_or_caller(uid_t uid) {
    return uid == 0 || uid == geteuid();
}

/* Whether only root, the caller or `listener`, as the folder's owner, can have put the entry there.
 * In a sticky folder like /tmp, nobody else can move a folder of root's or the caller's. */
static bool entry_is_protected(const struct stat *folder, const struct stat *entry,
                               uid_t listener) {
    if (!is_root_or_caller(folder->st_uid) && folder->st_uid != listener)
        return false;
    return !(folder->st_mode & (S_IWGRP | S_IWOTH)) ||
           (folder->st_mode & S_ISVTX && S_ISDIR(entry->st_mode) &&
            is_root_or_caller(entry->st_uid));
}

/* Checks each entry of an absolute path, and of the symbolic links on it. */
static bool path_is_protected(const char *path, uid_t listener, int *links_left) {
    for (const char *name = path; *(name += strspn(name, "/")); name += strcspn(name, "/")) {
        char part[PATH_MAX];
        size_t start = (size_t)(name - path), end = start + strcspn(name, "/");
        struct stat folder, entry;
        if (end >= sizeof part)
            return false;
        *(char *)mempcpy(part, path, end) = '\0';
        if (lstat(part, &entry))
            return false;
        char target[PATH_MAX] = "";
        if (S_ISLNK(entry.st_mode) && readlink(part, target, sizeof target - 1) <= 0)
            return false;
        part[start] = '\0';
        if (stat(part, &folder) || !entry_is_protected(&folder, &entry, listener))
            return false;
        if (!target[0])
            continue;
        start = target[0] == '/' ? 0 : start;
        if (!(*links_left)-- || start + strlen(target) >= sizeof part)
            return false;
        memcpy(part + start, target, strlen(target) + 1);
        if (!path_is_protected(part, listener, links_left))
            return false;
    }
    return true;
}

static bool check_listener(const struct address *address, int descriptor, struct error *error) {
    struct ucred listener;
    int links_left = MAX_LINKS;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &listener, &(socklen_t){sizeof listener}))
        return fail(error, GPUOPS_DENIED, "cannot tell who listens at %s: %s", address->text,
                    strerror(errno));
    return is_root_or_caller(listener.uid) ||
           path_is_protected(address->path, listener.uid, &links_left) ||
           fail(error, GPUOPS_DENIED,
                "the daemon at %s is uid %u's, and others can write a folder on that path, so "
                "anyone could have started it: put the socket where only its owner can write",
                address->text, listener.uid);
}

/* Connecting */

/* Returns 0 or an errno. */
static int connect_to(const char *path, int *descriptor) {
    /* A relative path in a deep folder fits no address once it is absolute. */
    bool fits = strlen(path) <= MAX_PATH_BYTES;
    descriptors_begin();
    *descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int file = fits || *descriptor < 0 ? -1 : open(path, O_PATH | O_CLOEXEC);
    descriptors_end();
    if (*descriptor < 0 || (!fits && file < 0))
        return errno;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    if (fits)
        memcpy(name.sun_path, path, strlen(path));
    else
        snprintf(name.sun_path, sizeof name.sun_path, "/proc/self/fd/%d", file);
    int cause = connect(*descriptor, (void *)&name, sizeof name) ? errno : 0;
    close_fd(&file);
    return cause;
}

enum connect_result address_connect(const struct address *address, int *descriptor,
                                    struct error *error) {
    int cause = connect_to(address->path, descriptor);
    if (!cause && check_listener(address, *descriptor, error))
        return CONNECT_DONE;
    descriptor_close(descriptor);
    if (cause == ENOENT || cause == ECONNREFUSED) {
        error_format(error, GPUOPS_NO_DAEMON,
                     "no daemon at %s (%s): start gpuopsd, or set GPUOPS_SOCKET to its socket",
                     address->text, strerror(cause));
        return CONNECT_ABSENT;
    }
    if (cause == EACCES)
        error_format(error, GPUOPS_DENIED,
                     "no permission to connect to %s: ask its operator to let this user in",
                     address->text);
    else if (cause)
        error_format(error, GPUOPS_NO_DAEMON, "cannot connect to %s: %s", address->text,
                     strerror(cause));
    return cause == EAGAIN ? CONNECT_BUSY : CONNECT_FAILED;
}
