/* A sandbox's mappings of the daemon's spans. */
#include "server/sandbox/program/mappings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <uthash.h>

struct mapping {
    uint64_t id;
    bool on_host;
    uint64_t address, reserved, size;
    uint64_t *slab_sizes;
    size_t slab_count;
    UT_hash_handle hh;
};

static struct mapping *mappings;

static struct mapping *find(uint64_t id) {
    struct mapping *mapping;
    HASH_FIND(hh, mappings, &id, sizeof id, mapping);
    return mapping;
}

uint64_t mapping_address(uint64_t id) {
    return find(id)->address;
}

static bool map_region(struct backend *backend, struct mapping *mapping, int fd,
                       struct error *error) {
    void *memory =
        mmap(NULL, mapping->reserved, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (memory == MAP_FAILED)
        return fail(error, GPUOPS_NO_MEMORY, "cannot map a shared array: %s", strerror(errno));
    if (!backend->ops->host_register(backend, memory, mapping->reserved, error)) {
        munmap(memory, mapping->reserved);
        return false;
    }
    mapping->address = (uintptr_t)memory;
    return true;
}

static bool map_slab(struct backend *backend, struct mapping *mapping,
                     const struct map_command *map, int fd, struct error *error) {
    uint64_t *sizes = reallocarray(mapping->slab_sizes, mapping->slab_count + 1, sizeof *sizes);
    if (!sizes)
        return fail_no_memory(error);
    mapping->slab_sizes = sizes;
    uint64_t slab;
    if ((!mapping->address &&
         !backend->ops->reserve(backend, mapping->reserved, &mapping->address, error)) ||
        !backend->ops->slab_import(backend, fd, &slab, error))
        return false;
    bool mapped = backend->ops->map(backend, mapping->address + mapping->size, map->size, slab,
                                    map->writable, error);
    /* The mapping keeps it alive, and with no handle it cannot be mapped again for writing. */
    backend->ops->slab_destroy(backend, slab);
    if (mapped) {
        sizes[mapping->slab_count++] = map->size;
        mapping->size += map->size;
    }
    return mapped;
}

bool mapping_extend(struct backend *backend, uint64_t id, const struct map_command *map, int fd,
                    struct error *error) {
    struct mapping *mapping = find(id);
    if (!mapping) {
        if (!(mapping = malloc(sizeof *mapping)))
            return fail_no_memory(error);
        *mapping = (struct mapping){.id = id, .on_host = map->on_host, .reserved = map->reserved};
        HASH_ADD(hh, mappings, id, sizeof id, mapping);
    }
    return map->on_host ? map_region(backend, mapping, fd, error)
                        : map_slab(backend, mapping, map, fd, error);
}

void mapping_remove(struct backend *backend, uint64_t id) {
    struct mapping *mapping = find(id);
    if (!mapping)
        return;
    for (uint64_t i = 0, at = mapping->address; i < mapping->slab_count; i++) {
        backend->ops->unmap(backend, at, mapping->slab_sizes[i]);
        at += mapping->slab_sizes[i];
    }
    if (mapping->address && mapping->on_host) {
        backend->ops->host_unregister(backend, (void *)(uintptr_t)mapping->address);
        munmap((void *)(uintptr_t)mapping->address, mapping->reserved);
    } else if (mapping->address) {
        backend->ops->unreserve(backend, mapping->address, mapping->reserved);
    }
    HASH_DEL(mappings, mapping);
    free(mapping->slab_sizes);
    free(mapping);
}
