/* Preloaded into gpuopsd, for the files in $STATE_DIRECTORY. With $GPUOPS_FAULTY_DISK as a folder:
 *
 * - each change and each sync is added to the file `trace` there, for faulty_disk.py to replay;
 * - pwrite and fdatasync fail while there is a link with their name, whose target is "ERRNO TEXT",
 *   for the files that have TEXT in their path;
 * - the clock is a year behind while there is a file `clock`. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

enum event {
    CREATE,
    WRITE,
    TRUNCATE,
    RENAME,
    UNLINK,
    SYNC_BEGINS,
    SYNC_ENDS,
};

static pthread_mutex_t folder_lock = PTHREAD_MUTEX_INITIALIZER;

struct path {
    char text[PATH_MAX];
};

static struct path control(const char *name) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", getenv("GPUOPS_FAULTY_DISK"), name);
    return path;
}

static struct path path_of(int fd) {
    char link[32];
    struct path path = {""};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path.text, sizeof path.text - 1) < 0 ? (struct path){""} : path;
}

static bool is_watched(int fd) {
    const char *folder = getenv("STATE_DIRECTORY");
    return folder && !strncmp(path_of(fd).text, folder, strlen(folder));
}

/* The folder itself is inode 0. */
static void trace(enum event event, int fd, uint64_t number, const void *bytes, size_t size) {
    struct stat status = {0};
    fstat(fd, &status);
    uint64_t header[] = {event, S_ISDIR(status.st_mode) ? 0 : status.st_ino, number, size};
    int file = open(control("trace").text, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file >= 0 &&
        writev(file, (struct iovec[]){{header, sizeof header}, {(void *)bytes, size}}, 2) < 0)
        abort();
    close(file);
}

static bool is_failing(const char *call, int fd) {
    char target[64] = "", *text;
    if (readlink(control(call).text, target, sizeof target - 1) < 0)
        return false;
    int cause = (int)strtol(target, &text, 10);
    if (!strstr(path_of(fd).text, text + 1))
        return false;
    errno = cause;
    return true;
}

static int traced_sync(int fd, const char *call) {
    if (!is_watched(fd))
        return REAL(fsync)(fd);
    trace(SYNC_BEGINS, fd, (uint64_t)gettid(), NULL, 0);
    if (is_failing(call, fd))
        return -1;
    /* The trace stands for the disk, so nothing needs to reach the real one. */
    usleep(100);
    trace(SYNC_ENDS, fd, (uint64_t)gettid(), NULL, 0);
    return 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
EXPORTED int fsync(int fd) {
    return traced_sync(fd, "fsync");
}

EXPORTED int fdatasync(int fd) {
    return traced_sync(fd, "fdatasync");
}

EXPORTED ssize_t pwrite(int fd, const void *bytes, size_t size, off_t position) {
    bool watched = is_watched(fd);
    if (watched && is_failing("pwrite", fd))
        return -1;
    if (watched)
        trace(WRITE, fd, (uint64_t)position, bytes, size);
    return REAL(pwrite)(fd, bytes, size, position);
}

EXPORTED int ftruncate(int fd, off_t size) {
    if (is_watched(fd))
        trace(TRUNCATE, fd, (uint64_t)size, NULL, 0);
    return REAL(ftruncate)(fd, size);
}

EXPORTED int openat(int folder, const char *name, int flags, ...) {
    if (!(flags & O_CREAT) || !is_watched(folder))
        return REAL(openat)(folder, name, flags, 0600);
    pthread_mutex_lock(&folder_lock);
    bool is_new = faccessat(folder, name, F_OK, 0);
    int fd = REAL(openat)(folder, name, flags, 0600);
    if (fd >= 0 && (is_new || flags & O_TRUNC))
        trace(is_new ? CREATE : TRUNCATE, fd, 0, name, strlen(name));
    pthread_mutex_unlock(&folder_lock);
    return fd;
}

EXPORTED int renameat(int folder, const char *old, int to, const char *new) {
    char names[2 * NAME_MAX];
    if (is_watched(folder))
        trace(RENAME, folder, 0, names, (size_t)snprintf(names, sizeof names, "%s %s", old, new));
    return REAL(renameat)(folder, old, to, new);
}

EXPORTED int unlinkat(int folder, const char *name, int flags) {
    if (is_watched(folder))
        trace(UNLINK, folder, 0, name, strlen(name));
    return REAL(unlinkat)(folder, name, flags);
}

EXPORTED int clock_gettime(clockid_t clock, struct timespec *time) {
    static __typeof__(clock_gettime) *real;
    real = real ? real : REAL(clock_gettime);
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME && !access(control("clock").text, F_OK))
        time->tv_sec -= 365L * 24 * 3600;
    return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
