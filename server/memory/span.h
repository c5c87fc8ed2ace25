/* A span: addresses backed by memory that descriptors can share, and that never changes uid. On the
 * device that is slabs, end to end; on the host it is one client's memfd (see region.h). */
#pragma once

#include "server/base/workers.h"
#include "server/memory/allocator.h"

struct slab {
    uint64_t handle; /* the backend's */
    uint64_t size;
    int fd;           /* -1 until exported */
    bool is_promised; /* charged, and made only when it is cleared */
};

struct clearing {
    struct task task;
    struct span *span;
    struct error error;
};

struct span {
    struct account *owner;
    uint64_t id;    /* never reused */
    uint64_t inode; /* of the memfd, on the host */
    bool on_host;
    bool exposed;      /* a sandbox may have had its slabs, and may have kept a descriptor */
    bool is_scratch;   /* set before it grows, and then it is never exported */
    bool is_recycled;  /* it may hold its owner's earlier bytes */
    bool is_uncleared; /* may hold other uids' bytes, so it ends with the job that made it */
    bool was_lent;     /* a client may have it mapped, so no buffer is cut from it again */
    bool is_file;      /* one memfd that only clients map */
    uint32_t references, loans;
    struct reader_charge *reader_charges;
    bool readers_pay;
    struct span *successor; /* held: has these slabs too, and is charged in this one's place */
    uint64_t address, reserved;
    uint64_t size;           /* of its slabs; on the host, how much is registered */
    uint64_t promised_bytes; /* its part of the allocator's */
    struct slab *slabs;
    size_t slab_count;
    struct link link; /* among the dying regions, or a job's uncleared spans */
    struct clearing *clearing;
    struct task freeing;
};

/* Sizes are multiples of SLAB_GRAIN. The span starts with no slab and one reference. */
bool span_new(struct account *owner, uint64_t reserved, struct span **span, struct error *error);
/* Adds a slab at the end, charged to the owner. It is zeroed, but see allocator.uncleared_spans. */
bool span_grow(struct span *span, uint64_t size, struct error *error);
/* Starts span->clearing, for an uncleared span. Once that task has ended, span_end_clearing says
 * whether it worked. The span may be dropped meanwhile. */
bool span_start_clearing(struct span *span, struct error *error);
bool span_end_clearing(struct span *span, struct error *error);
/* Adds an existing slab at the end, whatever the quota. Leaves `fd` open. */
bool span_import(struct span *span, int fd, uint64_t size, struct error *error);
/* A span that is only a memfd, charged as pinned memory. Takes `fd`, also when it fails. */
bool span_of_file(struct account *owner, int fd, uint64_t size, struct span **span,
                  struct error *error);
/* Of a span that is cleared. Gives a descriptor that the span keeps. */
bool span_export(struct span *span, size_t slab, int *fd, struct error *error);
/* What its slabs are charged as. */
uint64_t span_descriptors(const struct span *span);

static inline struct span *span_hold(struct span *span) {
    span->references++;
    return span;
}
void span_drop(struct span *span);

/* A loan is a mapping in another process. Once the last reference is gone the allocator recalls its
 * loans, and the memory stays charged until all are returned. */
static inline void span_lend(struct span *span) {
    span->loans++;
    span->exposed = true;
}
void span_return(struct span *span);
