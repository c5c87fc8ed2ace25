/* The memory of named arrays. */
#include "server/catalog/version.h"

#include "server/catalog/catalog.h"
#include "server/memory/pool.h"
#include "server/memory/reader_charge.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

enum {
    /* An array that grows gains this fraction of its size, or of its owner's free memory if that is
     * less. With 96 such slabs it can fill any device. */
    GROWTH_DIVISOR = 4,
    /* Addresses are reserved for this many times an array's size. */
    ROOM_TO_GROW = 16,
};

static uint64_t addresses_for(const struct catalog *catalog, uint64_t bytes) {
    uint64_t device = catalog->allocator->backend->device.memory_bytes;
    return round_up(MAX(MAX(bytes, 1), MIN(ROOM_TO_GROW * bytes, device)), SLAB_GRAIN);
}

void version_watch(struct version *version, struct wait_queue *readers_gone) {
    version->readers_gone = readers_gone;
    version->buffer.references--;
}

void version_unwatch(struct version *version) {
    version->buffer.references += version->readers_gone != NULL;
    version->readers_gone = NULL;
}

static void destroy(struct buffer *buffer) {
    struct version *version = CONTAINER_OF(buffer, struct version, buffer),
                   *next = version->successor;
    if (version->readers_gone) {
        wait_queue_wake(version->readers_gone);
        version_unwatch(version);
        return;
    }
    if (next)
        span_drop(buffer->span);
    else
        pool_retire(buffer->span);
    free(version);
    if (next)
        buffer_drop(&next->buffer);
}

/* Takes the reference on the span, also when it fails. */
static bool wrap_span(struct catalog *catalog, struct span *span, struct version **result,
                      struct error *error) {
    struct version *version = calloc(1, sizeof *version);
    if (!version) {
        span_drop(span);
        return fail_no_memory(error);
    }
    version->catalog = catalog;
    version->serial = ++catalog->last_serial;
    version->buffer = (struct buffer){.references = 1,
                                      .address = span->address,
                                      .size = span->size,
                                      .span = span,
                                      .destroy = destroy};
    *result = version;
    return true;
}

static bool send_slab(struct span *span, size_t slab, uint64_t id, struct error *error) {
    int fd;
    return span_export(span, slab, &fd, error) && descriptor_store_add(id, fd, error);
}

bool version_send(struct version *version, struct error *error) {
    if (!version || !version->is_unsent)
        return true;
    version->is_unsent = !send_slab(version->buffer.span, 0, version->ids[0], error);
    return !version->is_unsent;
}

/* Sends the descriptor store each slab that it does not have yet. */
static bool store_slabs(struct version *version, struct error *error) {
    struct catalog *catalog = version->catalog;
    struct span *span = version->buffer.span;
    for (size_t i = version->slabs_in_store; i < span->slab_count; i++) {
        if (version->ids[i])
            continue;
        if (!account_charge(span->owner, RESOURCE_STORED_SLABS, 1, error))
            return false;
        uint64_t id = ++catalog->file.image->last_slab_id;
        version->is_unsent = span->is_uncleared;
        if (!version->is_unsent && !send_slab(span, i, id, error)) {
            account_refund(span->owner, RESOURCE_STORED_SLABS, 1);
            return false;
        }
        version->ids[i] = id;
    }
    version->buffer.size = span->size;
    return true;
}

bool version_adopt(struct catalog *catalog, struct span *span, struct version **result,
                   struct error *error) {
    struct version *version;
    if (!wrap_span(catalog, span, &version, error))
        return false;
    if (!store_slabs(version, error)) {
        version_discard(version);
        return false;
    }
    *result = version;
    return true;
}

bool version_new(struct catalog *catalog, struct account *owner, uint64_t bytes,
                 struct version **version, struct error *error) {
    struct span *span;
    return pool_span(owner, PURPOSE_ARRAY, round_up(bytes, SLAB_GRAIN),
                     addresses_for(catalog, bytes), &span, error) &&
           version_adopt(catalog, span, version, error);
}

static bool copy_descriptor(int fd, int *copy, struct error *error) {
    return (*copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)) >= 0 ||
           fail(error, GPUOPS_NO_MEMORY, "no descriptor is left for a slab: %s", strerror(errno));
}

/* The span gets a copy of the descriptor, because the driver does not export what it imported. */
static bool import_slab(struct span *span, int fd, uint64_t size, struct error *error) {
    int copy;
    if (!copy_descriptor(fd, &copy, error))
        return false;
    if (!span_import(span, fd, size, error)) {
        close(copy);
        return false;
    }
    span->slabs[span->slab_count - 1].fd = copy;
    return true;
}

static bool import_all(struct catalog *catalog, struct account *owner, uint64_t reserved,
                       const struct slab_record *slabs, const int *fds, size_t count,
                       struct version **version, struct error *error) {
    struct span *span;
    if (!span_new(owner, reserved, &span, error))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!import_slab(span, fds[i], slabs[i].size, error)) {
            span_drop(span);
            return false;
        }
    if (!wrap_span(catalog, span, version, error))
        return false;
    for (size_t i = 0; i < count; i++)
        (*version)->ids[i] = slabs[i].id;
    return true;
}

bool version_import(struct catalog *catalog, struct account *owner, const struct slab_record *slabs,
                    const int *fds, size_t count, struct version **version, struct error *error) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += slabs[i].size;
    if (!import_all(catalog, owner, addresses_for(catalog, bytes), slabs, fds, count, version,
                    error))
        return false;
    (*version)->slabs_in_store = count;
    account_force(owner, RESOURCE_STORED_SLABS, (*version)->ids[0] ? count : 0);
    return true;
}

bool version_new_shared(struct catalog *catalog, struct account *owner, uint64_t bytes,
                        struct version **version, struct error *error) {
    uint64_t size = round_up(MAX(bytes, 1), SLAB_GRAIN);
    if (!account_charge(owner, RESOURCE_PINNED, size, error))
        return false;
    account_refund(owner, RESOURCE_PINNED, size);
    int fd = memfd_create("gpuops-shared", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)round_up(MAX(bytes, 1), (uint64_t)sysconf(_SC_PAGESIZE))) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        error_format(error, GPUOPS_NO_MEMORY, "cannot make shared memory: %s", strerror(errno));
        close_fd(&fd);
        return false;
    }
    struct span *span;
    return span_of_file(owner, fd, size, &span, error) &&
           version_adopt(catalog, span, version, error);
}

bool version_import_shared(struct catalog *catalog, struct account *owner, struct slab_record slab,
                           int fd, struct version **version, struct error *error) {
    struct span *span;
    int copy;
    if (!copy_descriptor(fd, &copy, error) || !span_of_file(owner, copy, slab.size, &span, error) ||
        !wrap_span(catalog, span, version, error))
        return false;
    (*version)->ids[0] = slab.id;
    (*version)->slabs_in_store = 1;
    account_force(owner, RESOURCE_STORED_SLABS, 1);
    return true;
}

/* Maps the slabs anew, with more addresses to grow into. */
static bool version_move(struct version **version, uint64_t reserved, struct error *error) {
    struct version *old = *version;
    struct span *span = old->buffer.span;
    struct slab_record slabs[MAX_VERSION_SLABS];
    int fds[MAX_VERSION_SLABS];
    for (size_t i = 0; i < span->slab_count; i++) {
        slabs[i] = (struct slab_record){old->ids[i], span->slabs[i].size};
        if (!span_export(span, i, &fds[i], error))
            return false;
    }
    if (!import_all(old->catalog, span->owner, reserved, slabs, fds, span->slab_count, version,
                    error))
        return false;
    if (!reader_charges_extend(span, (*version)->buffer.span)) {
        buffer_drop(&(*version)->buffer);
        *version = old;
        return fail_no_memory(error);
    }
    (*version)->slabs_in_store = old->slabs_in_store;
    (*version)->is_lent = old->is_lent;
    span->successor = span_hold((*version)->buffer.span);
    old->successor = *version;
    buffer_hold(&old->successor->buffer);
    account_refund(span->owner, RESOURCE_DEVICE, span->size);
    buffer_drop(&old->buffer);
    return true;
}

/* A slab cannot be given back in part, so spare room takes little of what is still free. */
static bool add_slab(struct version **version, uint64_t needed, struct error *error) {
    struct span *span = (*version)->buffer.span;
    if (span->slab_count == MAX_VERSION_SLABS)
        return fail(error, GPUOPS_LIMIT, "an array may have %d slabs: put it anew to make them one",
                    MAX_VERSION_SLABS);
    uint64_t growth = MIN(round_up(span->size / GROWTH_DIVISOR, SLAB_GRAIN),
                          account_device_room(span->owner) / GROWTH_DIVISOR);
    uint64_t wanted = MAX(needed, growth / SLAB_GRAIN * SLAB_GRAIN);
    if (span->size + wanted > span->reserved &&
        !version_move(version, addresses_for((*version)->catalog, span->size + wanted), error))
        return false;
    for (; wanted > needed; wanted = MAX(needed, wanted / 2 / SLAB_GRAIN * SLAB_GRAIN)) {
        struct error attempt;
        if (span_grow((*version)->buffer.span, wanted, &attempt))
            return true;
    }
    return span_grow((*version)->buffer.span, needed, error);
}

bool version_grow(struct version **version, uint64_t bytes, struct error *error) {
    uint64_t size = (*version)->buffer.span->size;
    return (bytes <= size || add_slab(version, round_up(bytes - size, SLAB_GRAIN), error)) &&
           store_slabs(*version, error);
}

void version_close(struct version *version) {
    if (!version)
        return;
    for (size_t i = 0; i < MAX_VERSION_SLABS && version->ids[i]; i++)
        account_refund(version->buffer.span->owner, RESOURCE_STORED_SLABS, 1);
    reader_charges_begin(version->buffer.span);
    buffer_drop(&version->buffer);
}

void version_discard(struct version *version) {
    for (size_t i = 0; version && !version->is_unsent && i < MAX_VERSION_SLABS && version->ids[i];
         i++)
        descriptor_store_remove(version->ids[i]);
    version_close(version);
}

/* Another uid's reference to a version. */
struct foreign_reference {
    struct buffer buffer;
    struct version *version;
    struct reader_charge *charge;
};

static void drop_foreign_reference(struct buffer *buffer) {
    struct foreign_reference *reference = CONTAINER_OF(buffer, struct foreign_reference, buffer);
    reader_charge_drop(reference->charge);
    buffer_drop(&reference->version->buffer);
    free(reference);
}

struct buffer *version_read(struct version *version, struct account *reader, bool lasts) {
    struct span *span = version->buffer.span;
    if (reader == span->owner)
        return buffer_hold(&version->buffer);
    struct foreign_reference *reference = malloc(sizeof *reference);
    struct reader_charge *charge = reference ? reader_charge_hold(span, reader, lasts) : NULL;
    if (!charge) {
        free(reference);
        return NULL;
    }
    *reference = (struct foreign_reference){*buffer_hold(&version->buffer), version, charge};
    reference->buffer.references = 1;
    reference->buffer.destroy = drop_foreign_reference;
    return &reference->buffer;
}
