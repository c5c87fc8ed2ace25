/* Preloaded into gpuopsd: makes calls slow. Each waits while the folder $GPUOPS_SLOW_CALLS has a
 * file with its name, and says so by adding the file NAME.waits. */
#include <dlfcn.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void wait_while_slow(const char *name) {
    char path[PATH_MAX], sign[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("GPUOPS_SLOW_CALLS"), name);
    snprintf(sign, sizeof sign, "%s/%s.waits", getenv("GPUOPS_SLOW_CALLS"), name);
    if (!access(path, F_OK))
        close(creat(sign, 0666));
    while (!access(path, F_OK))
        usleep(1000);
}

// NOLINTBEGIN(bugprone-macro-parentheses): `arguments` has its own
#define SLOW(name, parameters, arguments)                              \
    __attribute__((visibility("default"))) int name parameters {       \
        wait_while_slow(#name);                                        \
        return ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))arguments; \
    }
// NOLINTEND(bugprone-macro-parentheses)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
SLOW(getgrnam_r,
     (const char *name, struct group *record, char *text, size_t size, struct group **found),
     (name, record, text, size, found))
SLOW(getpwnam_r,
     (const char *name, struct passwd *record, char *text, size_t size, struct passwd **found),
     (name, record, text, size, found))
SLOW(getpwuid_r, (uid_t uid, struct passwd *record, char *text, size_t size, struct passwd **found),
     (uid, record, text, size, found))
/* The CPU backend clears and frees slabs with these. */
SLOW(fallocate, (int fd, int mode, off_t from, off_t size), (fd, mode, from, size))
SLOW(madvise, (void *at, size_t size, int advice), (at, size, advice))
/* Every commit to the state folder calls this. */
SLOW(fdatasync, (int fd), (fd))
/* Only a large save calls this. */
SLOW(sync_file_range, (int fd, off_t from, off_t size, unsigned flags), (fd, from, size, flags))
/* A new socket's mode is set with this. */
SLOW(fchmodat, (int fd, const char *path, mode_t mode, int flags), (fd, path, mode, flags))
/* The loop gives its core to clients with this. */
SLOW(sched_yield, (void), ())
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
