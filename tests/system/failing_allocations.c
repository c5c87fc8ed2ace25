/* Preloaded into a program: fails one chosen allocation of its main thread or of the daemon's
 * workers, of host memory or, on the CPU backend, of a slab. The file $GPUOPS_COUNTDOWN holds how
 * many to let through first, plus 1. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static _Atomic int64_t *countdown;
static _Thread_local bool is_main_thread __attribute__((tls_model("initial-exec")));

__attribute__((constructor)) static void map_countdown(void) {
    const char *path = getenv("GPUOPS_COUNTDOWN");
    int fd = path ? open(path, O_RDWR) : -1;
    void *mapped = mmap(NULL, sizeof *countdown, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        abort();
    close(fd);
    countdown = mapped;
    is_main_thread = true;
}

static bool is_worker(void) {
    char name[16];
    return !prctl(PR_GET_NAME, name) && !strncmp(name, "worker-", strlen("worker-"));
}

static bool must_fail(void) {
    int64_t left = countdown ? *countdown : 0;
    if (!left || !(is_main_thread || is_worker()))
        return false;
    while (left && !atomic_compare_exchange_weak(countdown, &left, left - 1))
        continue;
    if (left != 1)
        return false;
    errno = ENOMEM;
    return true;
}

#define FAILING(type, name, failure, parameters, arguments)       \
    __attribute__((visibility("default"))) type name parameters { \
        static __typeof__(name) *next;                            \
        if (!next)                                                \
            next = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);   \
        return must_fail() ? (failure) : next arguments;          \
    }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
FAILING(void *, malloc, NULL, (size_t size), (size))
FAILING(void *, calloc, NULL, (size_t count, size_t size), (count, size))
FAILING(void *, realloc, NULL, (void *old, size_t size), (old, size))
FAILING(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
FAILING(int, memfd_create, -1, (const char *name, unsigned flags), (name, flags))
FAILING(void *, mmap, MAP_FAILED,
        (void *at, size_t size, int access, int flags, int fd, off_t from),
        (at, size, access, flags, fd, from))
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
