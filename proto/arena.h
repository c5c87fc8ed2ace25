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

/* For the functions below. The first is for a size of 0, or one that the block has no room for. */
void *arena_alloc_block(struct arena *arena, size_t size);
void arena_free_blocks(struct arena *arena, const struct arena_block *kept);
void *arena_allocate_for_protobuf(void *arena, size_t size);
void arena_keep_for_protobuf(void *arena, void *pointer);

/* `allowance` bounds what is taken from the heap once the caller's `first` bytes are used up. */
static inline void arena_init(struct arena *arena, void *first, size_t first_size,
                              size_t allowance) {
    *arena =
        (struct arena){.allocator = {arena_allocate_for_protobuf, arena_keep_for_protobuf, arena},
                       .allowance = allowance};
    if (first_size >= ARENA_ALIGNMENT) {
        size_t skipped = -(uintptr_t)first & (ARENA_ALIGNMENT - 1);
        arena->next = (char *)first + skipped;
        arena->end = arena->next + (first_size - skipped) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    }
}

/* Frees what was taken since `earlier` was copied from it. */
static inline void arena_rewind(struct arena *arena, const struct arena *earlier) {
    arena_free_blocks(arena, earlier->blocks);
    *arena = *earlier;
}

/* It takes arena_init to use it again. */
static inline void arena_free(struct arena *arena) {
    if (arena->blocks)
        arena_free_blocks(arena, NULL);
}

/* Not zeroed. Null past the allowance. */
static inline void *arena_alloc(struct arena *arena, size_t size) {
    /* Both ends are aligned, so a size that fits still does when it is rounded up. A size of
     * 0 wraps around. */
    if (__builtin_expect(size - 1 >= (size_t)(arena->end - arena->next), false))
        return arena_alloc_block(arena, size);
    char *memory = arena->next;
    arena->next += (size + ARENA_ALIGNMENT - 1) & -(size_t)ARENA_ALIGNMENT;
    return memory;
}
