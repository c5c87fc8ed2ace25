/* Preloaded into gpuopsd: fails one chosen allocation of its main thread, of host memory or, on the
 * CPU backend, of a slab. The file $GPUOPS_COUNTDOWN holds how many to let through first, plus 1.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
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

static bool must_fail(void) {
    if (!is_main_thread || *countdown <= 0 || --*countdown)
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
