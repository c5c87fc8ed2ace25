/* The backend of a parked daemon. */
#include "server/service/parked_backend.h"

#include "proto/util.h"

#include <stdio.h>

struct parked_backend {
    struct backend base;
    struct backend_ops ops;
    struct backend_summary summary;
    uint64_t last_address;
};

static struct parked_backend *parked_of(struct backend *backend) {
    return CONTAINER_OF(backend, struct parked_backend, base);
}

static bool refuse(struct error *error) {
    return fail(error, GPUOPS_DEVICE_FAILED, "the daemon is parked");
}

static void parked_close(struct backend *backend) {
    free(parked_of(backend));
}

static uint64_t free_bytes(struct backend *backend) {
    return parked_of(backend)->summary.free_bytes;
}

/* Nothing is mapped there. Offsets in a slab are kept as differences of addresses. */
static bool reserve(struct backend *backend, uint64_t size, uint64_t *address,
                    struct error *error) {
    (void)error;
    *address = parked_of(backend)->last_address;
    parked_of(backend)->last_address += size;
    return true;
}

static void forget_range(struct backend *backend, uint64_t address, uint64_t size) {
    (void)backend, (void)address, (void)size;
}

static bool slab_create(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error) {
    (void)backend, (void)size;
    *slab = 0;
    return refuse(error);
}

static bool slab_import(struct backend *backend, int fd, uint64_t *slab, struct error *error) {
    (void)backend, (void)fd, (void)error;
    *slab = 0;
    return true;
}

static void slab_destroy(struct backend *backend, uint64_t slab) {
    (void)backend, (void)slab;
}

static bool map(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error) {
    (void)backend, (void)address, (void)size, (void)slab, (void)writable, (void)error;
    return true;
}

static bool host_register(struct backend *backend, void *memory, size_t size, struct error *error) {
    (void)backend, (void)memory, (void)size, (void)error;
    return true;
}

static void host_unregister(struct backend *backend, void *memory) {
    (void)backend, (void)memory;
}

static bool prepare(struct backend *backend, const struct step *step, struct prepared **prepared,
                    struct error *error) {
    (void)backend, (void)step, (void)prepared;
    return refuse(error);
}

static bool express_stop(struct backend *backend) {
    (void)backend;
    return true;
}

/* The rest take a prepared step, or a slab that this backend made. */
static const struct backend_ops parked_ops = {
    .close = parked_close,
    .free_bytes = free_bytes,
    .reserve = reserve,
    .unreserve = forget_range,
    .slab_create = slab_create,
    .slab_import = slab_import,
    .slab_destroy = slab_destroy,
    .map = map,
    .unmap = forget_range,
    .host_register = host_register,
    .host_unregister = host_unregister,
    .prepare = prepare,
    .express_stop = express_stop,
};

struct backend_summary backend_summarize(struct backend *backend) {
    struct backend_summary summary = {.device = backend->device,
                                      .free_bytes = backend->ops->free_bytes(backend)};
    snprintf(summary.name, sizeof summary.name, "%s", backend->ops->name);
    return summary;
}

bool parked_backend_open(const struct backend_summary *summary, struct backend **backend,
                         struct error *error) {
    struct parked_backend *parked = malloc(sizeof *parked);
    if (!parked)
        return fail_no_memory(error);
    *parked = (struct parked_backend){.base = {&parked->ops, summary->device},
                                      .ops = parked_ops,
                                      .summary = *summary,
                                      .last_address = SLAB_GRAIN};
    parked->ops.name = parked->summary.name;
    *backend = &parked->base;
    return true;
}
