/* Memory for one message, freed at once, and capped because unpacking amplifies its input. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

enum {
    ARENA_ALIGNMENT = 16
};

struct arena {
    ProtobufCAllocator allocator; /* pass its address to the unpack functions */
    struct arena_block *blocks;
    char *next, *end;
    size_t allowance;
    bool heap_ran_out;
};

/* `allowance` bounds what is taken from the heap once the caller's `first` bytes are used up. */
void arena_init(struct arena *arena, void *first, size_t first_size, size_t allowance);
/* Frees what was taken since `earlier` was copied from it. */
void arena_rewind(struct arena *arena, const struct arena *earlier);
void arena_free(struct arena *arena);
/* For arena_alloc, when the size is 0 or the current block has no room. */
void *arena_alloc_block(struct arena *arena, size_t size);

/* Not zeroed. Null past the allowance. */
static inline void *arena_alloc(struct arena *arena, size_t size) {
    /* Both ends are aligned, so a size that fits still does when it is rounded up. */
    if (!size || size > (size_t)(arena->end - arena->next))
        return arena_alloc_block(arena, size);
    char *memory = arena->next;
    arena->next += (size + ARENA_ALIGNMENT - 1) & -(size_t)ARENA_ALIGNMENT;
    return memory;
}
