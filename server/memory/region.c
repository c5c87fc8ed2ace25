/* Regions: mapping, registering and unregistering a client's memfd. */
#include "server/memory/region.h"

#include "server/base/closer.h"
#include "server/base/counters.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

enum {
    /* However small, each takes a descriptor and one of the 65,530 mappings of a process. */
    MAX_REGIONS_OF_A_UID = 16384
};

struct region {
    struct buffer buffer;
    struct span span;
    struct slab memfd;
};

bool sealed_memory_size(int fd, uint64_t *size, struct error *error) {
    const int needed = F_SEAL_SHRINK | F_SEAL_GROW;
    if (fd < 0)
        return fail(error, GPUOPS_PROTOCOL, "this request must come with a descriptor");
    /* Seals first: they are asked of no file system, which might never answer. */
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs file_system;
    struct stat status;
    /* With huge pages, a punched hole may not be fillable, and touching it would be SIGBUS. */
    if (seals < 0 || (seals & needed) != needed || fstatfs(fd, &file_system) ||
        file_system.f_type != TMPFS_MAGIC || fstat(fd, &status))
        return fail(error, GPUOPS_INVALID,
                    "shared memory must be a memfd of ordinary pages, sealed with F_SEAL_SHRINK "
                    "and F_SEAL_GROW");
    *size = (uint64_t)status.st_size;
    return true;
}

void *map_in_pieces(int fd, uint64_t size) {
    uint64_t padded = size + HOST_PIECE_BYTES;
    char *room = mmap(NULL, padded, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    char *start = room + (-(uintptr_t)room & (HOST_PIECE_BYTES - 1));
    int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    if (mmap(start, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
        int cause = errno;
        munmap(room, padded);
        errno = cause;
        return NULL;
    }
    if (start > room)
        munmap(room, (size_t)(start - room));
    munmap(start + size, (size_t)(room + padded - start) - size);
    return start;
}

static void drop_span(struct buffer *buffer) {
    span_drop(buffer->span);
}

bool region_open(struct account *owner, int *fd, struct buffer **buffer, struct error *error) {
    uint64_t size, page = (uint64_t)getpagesize();
    if (!sealed_memory_size(*fd, &size, error))
        return false;
    if (!size || size % page)
        return fail(error, GPUOPS_INVALID, "a region's size must be a positive multiple of %s",
                    size_text(page).text);
    if (owner->region_count == MAX_REGIONS_OF_A_UID)
        return fail(error, GPUOPS_LIMIT,
                    "uid %u may hold %d regions: free some shared arrays first", owner->uid,
                    MAX_REGIONS_OF_A_UID);
    if (!account_charge(owner, RESOURCE_PINNED, size, error))
        return false;
    if (!account_charge(owner, RESOURCE_DESCRIPTORS, 1, error)) {
        account_refund(owner, RESOURCE_PINNED, size);
        return false;
    }
    struct region *region = malloc(sizeof *region);
    uint64_t address = region ? (uintptr_t)map_in_pieces(*fd, size) : 0;
    if (!address) {
        error_format(error, errno == ENOMEM ? GPUOPS_NO_MEMORY : GPUOPS_INVALID,
                     "cannot map a region of %s for writing: %s", size_text(size).text,
                     strerror(errno));
        account_refund(owner, RESOURCE_PINNED, size);
        account_refund(owner, RESOURCE_DESCRIPTORS, 1);
        free(region);
        return false;
    }
    struct stat status = {0};
    fstat(*fd, &status);
    *region = (struct region){
        .buffer = {1, true, address, size, &region->span, drop_span},
        .span = {.owner = owner,
                 .id = ++owner->allocator->last_span_id,
                 .inode = status.st_ino,
                 .on_host = true,
                 .references = 1,
                 .address = address,
                 .reserved = size,
                 .slabs = &region->memfd,
                 .slab_count = 1},
        .memfd = {.size = size, .fd = *fd},
    };
    owner->region_count++;
    *fd = -1;
    *buffer = &region->buffer;
    return true;
}

static void *next_piece(const struct span *span, size_t *size) {
    *size = MIN(span->reserved - span->size, (uint64_t)HOST_PIECE_BYTES);
    return (void *)(uintptr_t)(span->address + span->size);
}

void region_touch_piece(struct buffer *buffer) {
    size_t size;
    void *piece = next_piece(buffer->span, &size);
    madvise(piece, size, MADV_POPULATE_READ);
}

bool region_register_piece(struct buffer *buffer, struct error *error) {
    struct span *span = buffer->span;
    struct backend *backend = span->owner->allocator->backend;
    size_t size;
    void *piece = next_piece(span, &size);
    if (!backend->ops->host_register(backend, piece, size, error))
        return false;
    counters.host_registrations++;
    span->size += size;
    return true;
}

void region_reclaim_piece(struct allocator *allocator) {
    struct region *region = LIST_FIRST(&allocator->dying_regions, struct region, span.link);
    struct span *span = &region->span;
    if (span->size) {
        span->size = (span->size - 1) / HOST_PIECE_BYTES * HOST_PIECE_BYTES;
        allocator->backend->ops->host_unregister(allocator->backend,
                                                 (void *)(uintptr_t)(span->address + span->size));
    }
    munmap((void *)(uintptr_t)(span->address + span->size), span->reserved - span->size);
    account_refund(span->owner, RESOURCE_PINNED, span->reserved - span->size);
    span->reserved = span->size;
    if (span->size)
        return;
    span->owner->returning--;
    wait_queue_wake(&allocator->memory_returned);
    span->owner->region_count--;
    account_refund(span->owner, RESOURCE_DESCRIPTORS, 1);
    list_remove(&span->link);
    close_later(&region->memfd.fd);
    free(region);
}
