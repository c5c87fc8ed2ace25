/* Slabs as memfds, and how much room the machine has for them. */
#include "kernels/cpu/memory.h"

#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum {
    RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
    /* Left to the rest of the daemon, which the kernel would kill rather than refuse. */
    HEADROOM_BYTES = 128 << 20,
    PIECE_BYTES = 16 << 20,
};

/* What follows `key` on the first line that starts with it. */
static bool read_line(const char *folder, const char *name, const char *key, char rest[PATH_MAX]) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = !strncmp(line, key, strlen(key));
    fclose(file);
    if (found)
        snprintf(rest, PATH_MAX, "%s", strchr(line, '\n') ? line + strlen(key) : "");
    return found;
}

static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t fallback) {
    char text[PATH_MAX], *end = text;
    uint64_t number = read_line(folder, name, key, text) ? strtoull(text, &end, 10) : 0;
    return end == text ? fallback : number;
}

/* The tightest limit of the cgroups around this process, less what cannot be reclaimed there. */
static uint64_t cgroup_room(bool less_used) {
    static const char root[] = "/sys/fs/cgroup";
    char folder[sizeof root + PATH_MAX];
    memcpy(folder, root, sizeof root);
    if (!read_line("/proc/self", "cgroup", "0::", folder + strlen(root)))
        return UINT64_MAX;
    folder[strcspn(folder, "\n")] = '\0';
    uint64_t room = UINT64_MAX;
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = '\0') {
        uint64_t limit = read_number(folder, "memory.max", "", UINT64_MAX), used = 0;
        if (less_used && limit != UINT64_MAX)
            used = read_number(folder, "memory.stat", "anon ", 0) +
                   read_number(folder, "memory.stat", "shmem ", 0);
        room = MIN(room, limit - MIN(limit, used));
    }
    return room;
}

uint64_t memory_total_bytes(void) {
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t cgroup = cgroup_room(false);
    return MIN(machine, cgroup);
}

uint64_t memory_free_bytes(struct backend *backend) {
    uint64_t machine =
        read_number("/proc", "meminfo", "MemAvailable:", backend->device.memory_bytes >> 10) << 10;
    uint64_t cgroup = cgroup_room(true), room = MIN(machine, cgroup);
    return room - MIN(room, HEADROOM_BYTES);
}

static bool fail_with_errno(struct error *error, const char *action, uint64_t size) {
    return fail(error, GPUOPS_NO_MEMORY, "cannot %s %s of memory: %s", action, size_text(size).text,
                strerror(errno));
}

bool memory_reserve(struct backend *backend, uint64_t size, uint64_t *address,
                    struct error *error) {
    (void)backend;
    char *start = mmap(NULL, size + SLAB_GRAIN, PROT_NONE, RESERVED, -1, 0);
    if (start == MAP_FAILED)
        return fail_with_errno(error, "reserve addresses for", size);
    *address = round_up((uintptr_t)start, SLAB_GRAIN);
    size_t before = *address - (uintptr_t)start;
    if (before)
        munmap(start, before);
    munmap(start + before + size, SLAB_GRAIN - before);
    return true;
}

void memory_unreserve(struct backend *backend, uint64_t address, uint64_t size) {
    (void)backend;
    munmap((void *)(uintptr_t)address, size);
}

static bool has_room(struct backend *backend, uint64_t size, struct error *error) {
    uint64_t room = memory_free_bytes(backend);
    return size <= room ||
           fail(error, GPUOPS_NO_MEMORY, "out of memory: %s needed, and the machine has %s free",
                size_text(size).text, size_text(room).text);
}

bool memory_slab_create(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error) {
    if (!has_room(backend, size, error))
        return false;
    int fd = memfd_create("gpuops-slab", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        fail_with_errno(error, "allocate", size);
        close_fd(&fd);
        return false;
    }
    *slab = (uint64_t)fd;
    return true;
}

/* A new memfd is zeroes already. Its pages are taken now, since a shortage at first touch would be
 * a signal and not an error. Other threads may be taking pages too. */
bool memory_clear(struct backend *backend, uint64_t slab, uint64_t address, uint64_t size,
                  struct error *error) {
    (void)address;
    for (uint64_t done = 0; done < size; done += PIECE_BYTES) {
        if (done && !has_room(backend, size - done, error))
            return false;
        while (fallocate((int)slab, 0, (off_t)done, (off_t)MIN(size - done, PIECE_BYTES)))
            if (errno != EINTR)
                return fail_with_errno(error, "allocate", size);
    }
    return true;
}

bool memory_slab_export(struct backend *backend, uint64_t slab, int *fd, struct error *error) {
    (void)backend;
    *fd = fcntl((int)slab, F_DUPFD_CLOEXEC, 0);
    return *fd >= 0 ||
           fail(error, GPUOPS_NO_MEMORY, "no descriptor is left for a slab: %s", strerror(errno));
}

bool memory_slab_import(struct backend *backend, int fd, uint64_t *slab, struct error *error) {
    int seals = fcntl(fd, F_GET_SEALS), copy;
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return fail(error, GPUOPS_INVALID, "the descriptor is not a slab of the CPU backend");
    if (!memory_slab_export(backend, (uint64_t)fd, &copy, error))
        return false;
    *slab = (uint64_t)copy;
    return true;
}

void memory_slab_destroy(struct backend *backend, uint64_t slab) {
    (void)backend;
    close((int)slab);
}

bool memory_map(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error) {
    (void)backend;
    struct stat status;
    if (fstat((int)slab, &status) || (uint64_t)status.st_size < size)
        return fail(error, GPUOPS_INVALID, "the slab is smaller than %s", size_text(size).text);
    if (mmap((void *)(uintptr_t)address, size, writable ? PROT_READ | PROT_WRITE : PROT_READ,
             MAP_SHARED | MAP_FIXED, (int)slab, 0) == MAP_FAILED)
        return fail_with_errno(error, "map", size);
    return true;
}

void memory_unmap(struct backend *backend, uint64_t address, uint64_t size) {
    (void)backend;
    /* Dropping the pages in one call would block every other thread's mmap meanwhile. */
    for (uint64_t done = 0; done < size; done += PIECE_BYTES)
        madvise((void *)(uintptr_t)(address + done), MIN(size - done, PIECE_BYTES), MADV_DONTNEED);
    /* Mapped over, and not unmapped: the addresses stay reserved. */
    (void)mmap((void *)(uintptr_t)address, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
}
