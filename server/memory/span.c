/* Spans of slabs, and the end of every span's life. */
#include "server/memory/span.h"

#include "server/base/closer.h"
#include "server/base/counters.h"
#include "server/memory/pool.h"

enum {
    PLENTY_BYTES = 256 << 20,
    /* Clearing or freeing this much is left to a worker. */
    LARGE_BYTES = 16 << 20,
};

static bool refuse_size(struct backend *backend, uint64_t size, struct error *error) {
    return fail(error, GPUOPS_NO_MEMORY,
                "out of device memory: %s was asked for, and %s of the device's %s is free",
                size_text(size).text, size_text(backend->ops->free_bytes(backend)).text,
                size_text(backend->device.memory_bytes).text);
}

bool span_new(struct account *owner, uint64_t reserved, struct span **span, struct error *error) {
    struct backend *backend = owner->allocator->backend;
    struct span *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error);
    *made = (struct span){.owner = owner,
                          .id = ++owner->allocator->last_span_id,
                          .references = 1,
                          .reserved = reserved};
    if (!backend->ops->reserve(backend, reserved, &made->address, error)) {
        free(made);
        return reserved > backend->device.memory_bytes && refuse_size(backend, reserved, error);
    }
    *span = made;
    return true;
}

static bool make_room_for_slab(struct span *span, struct error *error) {
    struct slab *slabs = reallocarray(span->slabs, span->slab_count + 1, sizeof *slabs);
    if (slabs)
        span->slabs = slabs;
    return slabs || fail_no_memory(error);
}

/* Takes the slab, also when it fails. */
static bool attach(struct span *span, uint64_t handle, uint64_t size, bool needs_clearing,
                   struct error *error) {
    struct backend *backend = span->owner->allocator->backend;
    uint64_t address = span->address + span->size;
    bool mapped = make_room_for_slab(span, error) &&
                  backend->ops->map(backend, address, size, handle, true, error);
    if (mapped && (!needs_clearing || backend->ops->clear(backend, handle, address, size, error))) {
        span->slabs[span->slab_count++] = (struct slab){handle, size, -1, false};
        span->size += size;
        return true;
    }
    if (mapped)
        backend->ops->unmap(backend, address, size);
    backend->ops->slab_destroy(backend, handle);
    return false;
}

static bool create_slab(struct allocator *allocator, uint64_t size, uint64_t *handle,
                        struct error *error) {
    struct backend *backend = allocator->backend;
    struct error attempt;
    if (size > backend->device.memory_bytes)
        return refuse_size(backend, size, error);
    while (!backend->ops->slab_create(backend, size, handle, &attempt)) {
        bool is_full = attempt.status == GPUOPS_NO_MEMORY;
        allocator->device_was_full = is_full;
        if (is_full && !allocator->freeing_bytes && pool_trim_one(allocator, NULL))
            continue;
        /* With plenty free, something else has run out, such as descriptors. */
        if (is_full && size + PLENTY_BYTES > backend->ops->free_bytes(backend))
            return refuse_size(backend, size, error);
        *error = attempt;
        return false;
    }
    counters.slabs_created++;
    return true;
}

static bool has_room(const struct span *span, uint64_t size, struct error *error) {
    return size <= span->reserved - span->size ||
           fail(error, GPUOPS_NO_MEMORY, "an array cannot grow past %s",
                size_text(span->reserved).text);
}

/* A backend's handle of a slab may be a descriptor. An array's slab is also exported, at the latest
 * by a handover, and the next daemon holds a third while it restores the slab. */
static uint64_t slab_descriptors(const struct span *span) {
    return span->is_scratch ? 1 : 3;
}

uint64_t span_descriptors(const struct span *span) {
    return span->slab_count * slab_descriptors(span);
}

static bool charge(struct span *span, enum resource resource, uint64_t amount,
                   struct error *error) {
    return (span->is_scratch ? account_charge_essential : account_charge)(span->owner, resource,
                                                                          amount, error);
}

/* The driver takes tens of milliseconds over a slab while it frees a large one, so the worker
 * that clears it also makes it. Near the end of the memory it is made at once, where it can be
 * refused. */
static bool add_slab(struct span *span, uint64_t size, bool stays_uncleared, struct error *error) {
    struct allocator *allocator = span->owner->allocator;
    struct backend *backend = allocator->backend;
    uint64_t handle = 0;
    if (!stays_uncleared ||
        allocator->promised_bytes + size + PLENTY_BYTES > backend->ops->free_bytes(backend))
        return create_slab(allocator, size, &handle, error) &&
               attach(span, handle, size, !stays_uncleared, error);
    if (!make_room_for_slab(span, error))
        return false;
    span->slabs[span->slab_count++] = (struct slab){.size = size, .fd = -1, .is_promised = true};
    span->size = span->promised_bytes = size;
    allocator->promised_bytes += size;
    counters.slabs_created++;
    return true;
}

static bool make_promised_slab(const struct span *span, struct error *error) {
    struct backend *backend = span->owner->allocator->backend;
    struct slab *slab = span->slabs;
    if (!slab->is_promised)
        return true;
    if (!backend->ops->slab_create(backend, slab->size, &slab->handle, error))
        return false;
    slab->is_promised =
        !backend->ops->map(backend, span->address, slab->size, slab->handle, true, error);
    if (slab->is_promised)
        backend->ops->slab_destroy(backend, slab->handle);
    return !slab->is_promised;
}

static void end_promise(struct span *span) {
    span->owner->allocator->promised_bytes -= span->promised_bytes;
    span->promised_bytes = 0;
}

/* The first slab after a large one was freed waits until the driver has cleared that. But a small
 * slab that a worker makes serves no other job meanwhile, which a uid must have room for. */
static bool needs_worker(const struct account *owner, uint64_t size) {
    return size >= LARGE_BYTES ||
           (owner->allocator->has_freed_large && account_device_room(owner) > PLENTY_BYTES);
}

bool span_grow(struct span *span, uint64_t size, struct error *error) {
    span->owner->allocator->device_was_full = false;
    if (!has_room(span, size, error) || !charge(span, RESOURCE_DEVICE, size, error))
        return false;
    struct allocator *allocator = span->owner->allocator;
    /* Others may read a span that has slabs already, so its next one is cleared at once. */
    bool stays_uncleared =
        allocator->uncleared_spans && !span->slab_count && needs_worker(span->owner, size);
    if (charge(span, RESOURCE_DESCRIPTORS, slab_descriptors(span), error)) {
        if (add_slab(span, size, stays_uncleared, error)) {
            span->is_uncleared = stays_uncleared;
            if (stays_uncleared)
                list_append(allocator->uncleared_spans, &span->link);
            return true;
        }
        account_refund(span->owner, RESOURCE_DESCRIPTORS, slab_descriptors(span));
    }
    account_refund(span->owner, RESOURCE_DEVICE, size);
    return false;
}

static void clear(struct task *task) {
    struct clearing *clearing = CONTAINER_OF(task, struct clearing, task);
    const struct span *span = clearing->span;
    struct backend *backend = span->owner->allocator->backend;
    backend_enter_thread(backend);
    if (make_promised_slab(span, &clearing->error))
        backend->ops->clear(backend, span->slabs[0].handle, span->address, span->size,
                            &clearing->error);
}

static void free_clearing(struct task *task) {
    struct clearing *clearing = CONTAINER_OF(task, struct clearing, task);
    span_return(clearing->span);
    free(clearing);
}

bool span_start_clearing(struct span *span, struct error *error) {
    if (!(span->clearing = malloc(sizeof *span->clearing)))
        return fail_no_memory(error);
    *span->clearing = (struct clearing){{.run = clear, .destroy = free_clearing}, .span = span};
    /* As a loan, so that the memory counts as on its way back if its job is stopped. */
    span->loans++;
    task_start(TASK_MEMORY, &span->clearing->task);
    return true;
}

static void release_clearing(struct span *span) {
    struct clearing *clearing = span->clearing;
    span->clearing = NULL;
    if (clearing)
        task_release(&clearing->task);
}

bool span_end_clearing(struct span *span, struct error *error) {
    end_promise(span);
    struct allocator *allocator = span->owner->allocator;
    allocator->has_freed_large = allocator->freeing_bytes != 0;
    span->is_uncleared = span->clearing->error.status;
    if (span->is_uncleared)
        *error = span->clearing->error;
    else
        list_remove(&span->link);
    release_clearing(span);
    return !span->is_uncleared;
}

bool span_import(struct span *span, int fd, uint64_t size, struct error *error) {
    struct backend *backend = span->owner->allocator->backend;
    uint64_t handle;
    if (!has_room(span, size, error) || !backend->ops->slab_import(backend, fd, &handle, error) ||
        !attach(span, handle, size, false, error))
        return false;
    account_force(span->owner, RESOURCE_DEVICE, size);
    account_force(span->owner, RESOURCE_DESCRIPTORS, slab_descriptors(span));
    span->exposed = true;
    return true;
}

bool span_of_file(struct account *owner, int fd, uint64_t size, struct span **span,
                  struct error *error) {
    struct span *made = malloc(sizeof *made + sizeof *made->slabs);
    if (!made) {
        close(fd);
        return fail_no_memory(error);
    }
    *made = (struct span){.owner = owner,
                          .id = ++owner->allocator->last_span_id,
                          .is_file = true,
                          .exposed = true,
                          .references = 1,
                          .size = size,
                          .slabs = (struct slab *)(made + 1),
                          .slab_count = 1};
    made->slabs[0] = (struct slab){.size = size, .fd = fd};
    account_force(owner, RESOURCE_PINNED, size);
    account_force(owner, RESOURCE_DESCRIPTORS, span_descriptors(made));
    *span = made;
    return true;
}

bool span_export(struct span *span, size_t slab, int *fd, struct error *error) {
    struct backend *backend = span->owner->allocator->backend;
    struct slab *wanted = &span->slabs[slab];
    if (wanted->fd < 0 && !backend->ops->slab_export(backend, wanted->handle, &wanted->fd, error))
        return false;
    *fd = wanted->fd;
    return true;
}

static void free_slabs(struct task *task) {
    const struct span *span = CONTAINER_OF(task, struct span, freeing);
    struct backend *backend = span->owner->allocator->backend;
    uint64_t address = span->address;
    backend_enter_thread(backend);
    for (size_t i = 0; i < span->slab_count && !span->slabs[i].is_promised; i++) {
        struct slab *slab = &span->slabs[i];
        backend->ops->unmap(backend, address, slab->size);
        backend->ops->slab_destroy(backend, slab->handle);
        close_fd(&slab->fd);
        address += slab->size;
    }
    backend->ops->unreserve(backend, span->address, span->reserved);
}

static void free_span(struct task *task) {
    struct span *span = CONTAINER_OF(task, struct span, freeing);
    struct allocator *allocator = span->owner->allocator;
    counters.slabs_destroyed += span->slab_count;
    allocator->freeing_bytes -= span->size;
    /* Not before the last, or a job that frees some itself whenever it starts over might never find
     * all of it back. */
    if (span->size >= LARGE_BYTES && !allocator->freeing_bytes)
        wait_queue_wake(&allocator->memory_returned);
    free(span->slabs);
    free(span);
}

/* The refund comes at once, so that trimming the pool makes room under a quota without a wait. */
static void destroy(struct span *span) {
    struct allocator *allocator = span->owner->allocator;
    if (span->on_host) {
        list_append(&allocator->dying_regions, &span->link);
        return;
    }
    if (span->successor)
        span_drop(span->successor);
    else
        account_refund(span->owner, span->is_file ? RESOURCE_PINNED : RESOURCE_DEVICE, span->size);
    account_refund(span->owner, RESOURCE_DESCRIPTORS, span_descriptors(span));
    span->owner->returning--;
    if (span->is_file) {
        close_later(&span->slabs[0].fd);
        free(span);
        return;
    }
    end_promise(span);
    allocator->freeing_bytes += span->size;
    span->freeing = (struct task){.run = free_slabs, .destroy = free_span};
    allocator->has_freed_large |= span->size >= LARGE_BYTES;
    if (span->size >= LARGE_BYTES)
        task_start(TASK_MEMORY, &span->freeing);
    else
        free_slabs(&span->freeing);
    task_release(&span->freeing);
}

void span_drop(struct span *span) {
    if (!span || --span->references)
        return;
    struct allocator *allocator = span->owner->allocator;
    if (span->is_uncleared)
        list_remove(&span->link);
    span->owner->returning++;
    if (!span->loans) {
        destroy(span);
        return;
    }
    /* The extra loan keeps the span alive while the real ones are returned. */
    span->loans++;
    if (span->is_uncleared)
        release_clearing(span);
    else
        allocator->recall(allocator->recall_context, span);
    span_return(span);
}

void span_return(struct span *span) {
    if (--span->loans || span->references)
        return;
    wait_queue_wake(&span->owner->allocator->memory_returned);
    destroy(span);
}
