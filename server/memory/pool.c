/* The device pool. Small buffers share slabs of one grain; a large one has a slab to itself. */
#include "server/memory/pool.h"

#include "server/base/timer.h"
#include "server/memory/blocks.h"
#include "server/memory/span.h"

enum {
    SHARED_BLOCKS = SLAB_GRAIN / BLOCK_BYTES,
    LARGEST_SHARED_BYTES = SLAB_GRAIN / 2,
    /* Idle slabs may take this much, or twice the largest of them if that is more. */
    IDLE_BYTES = 256 << 20,
};

/* How long a slab may idle past that bound, so that a job which runs again finds all of its own. */
#define EXCESS_IDLE_NS (100 * MILLISECOND)

struct pool_slab {
    struct link in_account, in_idle;
    struct span *span;
    uint64_t idle_since_ns;
    uint64_t used_bytes;
    bool shared, detached, retired;
    uint64_t taken[SHARED_BLOCKS / 64];
};

struct pooled {
    struct buffer buffer;
    struct pool_slab *slab;
};

static size_t blocks_for(uint64_t size) {
    return divide_up(MAX(size, 1), BLOCK_BYTES);
}

static uint64_t idle_limit_ns(const struct allocator *allocator, bool is_excess) {
    uint64_t limit = allocator->settings->idle_slab_seconds * SECOND;
    return is_excess ? MIN(limit, EXCESS_IDLE_NS) : limit;
}

static void trim_within(struct allocator *allocator, uint64_t now, uint64_t delay) {
    if (allocator->next_trim_ns && allocator->next_trim_ns <= now + delay)
        return;
    allocator->next_trim_ns = now + delay;
    timer_set(allocator->trim_timer, delay);
}

static void stop_idling(struct allocator *allocator, struct pool_slab *slab) {
    if (list_is_empty(&slab->in_idle))
        return;
    allocator->idle_bytes -= slab->span->size;
    list_remove(&slab->in_idle);
    /* If it was the largest, the others may now be too much. */
    if (allocator->idle_bytes > IDLE_BYTES)
        trim_within(allocator, now_ns(), idle_limit_ns(allocator, true));
}

static void free_slab(struct allocator *allocator, struct pool_slab *slab) {
    stop_idling(allocator, slab);
    list_remove(&slab->in_account);
    span_drop(slab->span);
    free(slab);
}

static struct pool_slab *longest_idle(struct allocator *allocator) {
    return LIST_FIRST(&allocator->idle_slabs, struct pool_slab, in_idle);
}

static bool is_too_much_idle(struct allocator *allocator) {
    if (allocator->idle_bytes <= IDLE_BYTES)
        return false;
    LIST_FOR_EACH (struct pool_slab, slab, &allocator->idle_slabs, in_idle)
        if (allocator->idle_bytes <= 2 * slab->span->size)
            return false;
    return true;
}

/* One slab at a time, so that requests are served in between. */
static void trim_oldest(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct allocator *allocator = context;
    allocator->next_trim_ns = 0;
    if (list_is_empty(&allocator->idle_slabs))
        return;
    struct pool_slab *oldest = longest_idle(allocator);
    uint64_t due = oldest->idle_since_ns + idle_limit_ns(allocator, is_too_much_idle(allocator));
    uint64_t now = now_ns();
    if (now >= due)
        free_slab(allocator, oldest);
    trim_within(allocator, now, now >= due ? MILLISECOND : due - now);
}

static void start_idling(struct allocator *allocator, struct pool_slab *slab) {
    slab->idle_since_ns = now_ns();
    allocator->idle_bytes += slab->span->size;
    list_append(&allocator->idle_slabs, &slab->in_idle);
    trim_within(allocator, slab->idle_since_ns,
                idle_limit_ns(allocator, allocator->idle_bytes > IDLE_BYTES));
}

static void give_back(struct buffer *buffer) {
    struct pooled *pooled = CONTAINER_OF(buffer, struct pooled, buffer);
    struct pool_slab *slab = pooled->slab;
    struct allocator *allocator = slab->span->owner->allocator;
    size_t blocks = blocks_for(buffer->size);
    if (slab->shared)
        blocks_flip(slab->taken, (buffer->address - slab->span->address) / BLOCK_BYTES, blocks);
    slab->used_bytes -= blocks * BLOCK_BYTES;
    free(pooled);

    if (slab->detached || (!slab->used_bytes && (slab->span->is_uncleared || slab->span->was_lent)))
        free_slab(allocator, slab);
    else if (!slab->used_bytes)
        start_idling(allocator, slab);
}

/* Only the job that made an uncleared span waits for its clearing. */
static bool may_cut_from(const struct span *span) {
    struct link *own = span->owner->allocator->uncleared_spans;
    if (span->is_uncleared && own)
        LIST_FOR_EACH (const struct span, each, own, link)
            if (each == span)
                return true;
    return !span->is_uncleared && !span->was_lent;
}

static struct pool_slab *find_shared(struct link *slabs, size_t blocks, size_t *first) {
    LIST_FOR_EACH (struct pool_slab, slab, slabs, in_account)
        if (slab->shared && may_cut_from(slab->span) &&
            slab->used_bytes + blocks * BLOCK_BYTES <= SLAB_GRAIN &&
            blocks_find(slab->taken, SHARED_BLOCKS, blocks, first))
            return slab;
    return NULL;
}

/* An array may live long, so it does not take a slab that is much too large. */
static struct pool_slab *find_whole(struct link *slabs, enum purpose purpose, uint64_t size) {
    uint64_t largest = purpose == PURPOSE_ARRAY ? size + size / 8 : UINT64_MAX;
    struct pool_slab *best = NULL;
    LIST_FOR_EACH (struct pool_slab, slab, slabs, in_account)
        if (!slab->shared && !slab->used_bytes && slab->span->size >= size &&
            slab->span->size <= largest) {
            best = slab;
            largest = slab->span->size - 1;
        }
    return best;
}

static struct span *take_retired(struct account *owner, uint64_t size) {
    LIST_FOR_EACH (struct pool_slab, slab, &owner->allocator->idle_slabs, in_idle) {
        struct span *span = slab->span;
        if (slab->retired && span->owner == owner && span->size == size) {
            span_hold(span);
            free_slab(owner->allocator, slab);
            return span;
        }
    }
    return NULL;
}

bool pool_span(struct account *owner, enum purpose purpose, uint64_t size, uint64_t reserved,
               struct span **result, struct error *error) {
    struct span *span = take_retired(owner, size);
    if (!span) {
        while (is_too_much_idle(owner->allocator))
            pool_trim_one(owner->allocator, NULL);
        if (!span_new(owner, reserved, &span, error))
            return false;
        span->is_scratch = purpose == PURPOSE_SCRATCH;
        if (size && !span_grow(span, size, error)) {
            span_drop(span);
            return false;
        }
    }
    *result = span;
    return true;
}

static struct pool_slab *new_slab(struct account *owner, enum purpose purpose, uint64_t size,
                                  struct error *error) {
    struct pool_slab *slab = calloc(1, sizeof *slab);
    if (!slab) {
        (void)fail_no_memory(error);
        return NULL;
    }
    if (!pool_span(owner, purpose, size, size, &slab->span, error)) {
        free(slab);
        return NULL;
    }
    list_init(&slab->in_idle);
    /* At the front, where the next search for room starts. */
    list_append(owner->pooled[purpose].next, &slab->in_account);
    return slab;
}

static struct buffer *cut(struct pool_slab *slab, size_t first, uint64_t size,
                          struct pooled *pooled) {
    size_t blocks = blocks_for(size);
    stop_idling(slab->span->owner->allocator, slab);
    slab->shared = size <= LARGEST_SHARED_BYTES;
    slab->used_bytes += blocks * BLOCK_BYTES;
    if (slab->shared)
        blocks_flip(slab->taken, first, blocks);
    *pooled = (struct pooled){.buffer = {.references = 1,
                                         .address = slab->span->address + first * BLOCK_BYTES,
                                         .size = size,
                                         .span = slab->span,
                                         .destroy = give_back},
                              .slab = slab};
    return &pooled->buffer;
}

bool pool_alloc(struct account *owner, enum purpose purpose, uint64_t size, struct buffer **buffer,
                struct error *error) {
    struct pooled *pooled = malloc(sizeof *pooled);
    if (!pooled)
        return fail_no_memory(error);
    size_t first = 0;
    uint64_t slab_size = round_up(MAX(size, 1), SLAB_GRAIN);
    struct pool_slab *slab = size <= LARGEST_SHARED_BYTES
                                 ? find_shared(&owner->pooled[purpose], blocks_for(size), &first)
                                 : find_whole(&owner->pooled[purpose], purpose, slab_size);
    if (!slab && !(slab = new_slab(owner, purpose, slab_size, error))) {
        free(pooled);
        return false;
    }
    *buffer = cut(slab, first, size, pooled);
    return true;
}

bool pool_import(struct account *owner, int *fd, uint64_t size, struct pool_slab **result,
                 struct error *error) {
    struct pool_slab *slab = calloc(1, sizeof *slab);
    if (!slab)
        return fail_no_memory(error);
    if (!span_new(owner, size, &slab->span, error) || !span_import(slab->span, *fd, size, error)) {
        span_drop(slab->span);
        free(slab);
        return false;
    }
    /* The span keeps it, because the driver does not export what it imported. */
    slab->span->slabs[0].fd = *fd;
    *fd = -1;
    list_append(&owner->pooled[PURPOSE_ARRAY], &slab->in_account);
    start_idling(owner->allocator, slab);
    *result = slab;
    return true;
}

bool pool_cut(struct pool_slab *slab, uint64_t offset, uint64_t size, struct buffer **buffer,
              struct error *error) {
    struct pooled *pooled = malloc(sizeof *pooled);
    if (!pooled)
        return fail_no_memory(error);
    *buffer = cut(slab, offset / BLOCK_BYTES, size, pooled);
    return true;
}

bool pool_is_whole(const struct buffer *buffer) {
    return buffer->destroy == give_back && buffer->size > LARGEST_SHARED_BYTES;
}

void pool_detach(struct buffer *buffer) {
    CONTAINER_OF(buffer, struct pooled, buffer)->slab->detached = true;
}

void pool_retire(struct span *span) {
    bool is_reusable =
        span->references == 1 && span->slab_count == 1 && !span->exposed && !span->is_uncleared;
    struct pool_slab *slab = is_reusable ? calloc(1, sizeof *slab) : NULL;
    if (!slab) {
        span_drop(span);
        return;
    }
    /* It is in no account's list, so no buffer is cut from it. */
    slab->span = span;
    slab->retired = span->is_recycled = true;
    list_init(&slab->in_account);
    start_idling(span->owner->allocator, slab);
}

uint64_t pool_idle_bytes(const struct account *owner) {
    uint64_t bytes = 0;
    LIST_FOR_EACH (struct pool_slab, slab, &owner->allocator->idle_slabs, in_idle)
        bytes += slab->span->owner == owner ? slab->span->size : 0;
    return bytes;
}

bool pool_trim_one(struct allocator *allocator, const struct account *owner) {
    LIST_FOR_EACH (struct pool_slab, slab, &allocator->idle_slabs, in_idle)
        if (!owner || slab->span->owner == owner) {
            free_slab(allocator, slab);
            return true;
        }
    return false;
}

bool pool_open(struct allocator *allocator, struct event_base *events, struct error *error) {
    list_init(&allocator->idle_slabs);
    allocator->trim_timer = evtimer_new(events, trim_oldest, allocator);
    return allocator->trim_timer || fail_no_memory(error);
}

void pool_close(struct allocator *allocator) {
    LIST_FOR_EACH (struct pool_slab, slab, &allocator->idle_slabs, in_idle)
        free_slab(allocator, slab);
    if (allocator->trim_timer)
        event_free(allocator->trim_timer);
}
