/* The CPU backend's memory functions: see backend.h. A slab is a memfd. */
#pragma once

#include "kernels/backend.h"

uint64_t memory_total_bytes(void);
uint64_t memory_free_bytes(struct backend *backend);
bool memory_reserve(struct backend *backend, uint64_t size, uint64_t *address, struct error *error);
void memory_unreserve(struct backend *backend, uint64_t address, uint64_t size);
bool memory_slab_create(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error);
bool memory_slab_export(struct backend *backend, uint64_t slab, int *fd, struct error *error);
bool memory_slab_import(struct backend *backend, int fd, uint64_t *slab, struct error *error);
void memory_slab_destroy(struct backend *backend, uint64_t slab);
bool memory_map(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error);
void memory_unmap(struct backend *backend, uint64_t address, uint64_t size);
bool memory_clear(struct backend *backend, uint64_t slab, uint64_t address, uint64_t size,
                  struct error *error);
