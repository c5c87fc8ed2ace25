/* Making shared memory, and taking room in the staging ring. */
#include "client/lib/staging.h"

#include "client/lib/descriptors.h"
#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

void *shared_memory_new(size_t size, int *memfd, struct error *error) {
    /* Touching more than the machine has would end in the OOM killer, not in an error. */
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (size > installed) {
        error_format(error, GPUOPS_NO_MEMORY, "cannot share %s: this machine has %s of memory",
                     size_text(size).text, size_text(installed).text);
        return NULL;
    }
    void *memory = MAP_FAILED;
    descriptors_begin();
    int descriptor = memfd_create("gpuops", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    descriptors_end();
    if (descriptor >= 0 && !ftruncate(descriptor, (off_t)size) &&
        !fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    if (memory == MAP_FAILED) {
        error_format(error, errno == EMFILE ? GPUOPS_LIMIT : GPUOPS_NO_MEMORY,
                     "cannot make %s of shared memory: %s", size_text(size).text, strerror(errno));
        close_fd(&descriptor);
        return NULL;
    }
    *memfd = descriptor;
    return memory;
}

bool staging_find(const struct staging *staging, size_t size, struct staging_block *block) {
    if (size > staging->size || staging->offered)
        return false;
    uint64_t start = staging->head;
    block->offset = start & (staging->size - 1);
    if (block->offset + size > staging->size) {
        start += staging->size - block->offset;
        block->offset = 0;
    }
    block->end = start + size;
    return block->end - staging->tail <= staging->size;
}

void staging_release(struct staging *staging, uint64_t end) {
    staging->tail = end;
    if (staging->tail == staging->head)
        staging->tail = staging->head = 0;
}

void staging_free(struct staging *staging) {
    if (staging->memory)
        munmap(staging->memory, staging->size);
    if (staging->offered)
        munmap(staging->offered, staging->offered_size);
    *staging = (struct staging){0};
}
