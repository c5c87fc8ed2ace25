/* Memory for one message. */
#include "proto/arena.h"

#include "proto/util.h"

enum {
    BLOCK_BYTES = 4096,
};

struct arena_block {
    struct arena_block *next;
    _Alignas(ARENA_ALIGNMENT) char bytes[];
};

void *arena_alloc_block(struct arena *arena, size_t size) {
    if (size > SIZE_MAX / 2)
        return NULL;
    size = round_up(MAX(size, 1), ARENA_ALIGNMENT);
    if (size > (size_t)(arena->end - arena->next)) {
        size_t bytes = MAX(size, (size_t)BLOCK_BYTES);
        struct arena_block *block = bytes > arena->allowance ? NULL : malloc(sizeof *block + bytes);
        if (!block) {
            arena->heap_ran_out |= bytes <= arena->allowance;
            return NULL;
        }
        arena->allowance -= bytes;
        block->next = arena->blocks;
        arena->blocks = block;
        arena->next = block->bytes;
        arena->end = block->bytes + bytes;
    }
    arena->next += size;
    return arena->next - size;
}

static void *allocate(void *arena, size_t size) {
    return arena_alloc(arena, size);
}

static void keep(void *arena, void *pointer) {
    (void)arena;
    (void)pointer;
}

void arena_init(struct arena *arena, void *first, size_t first_size, size_t allowance) {
    *arena = (struct arena){.allocator = {allocate, keep, arena}, .allowance = allowance};
    if (first_size >= ARENA_ALIGNMENT) {
        arena->next = (char *)first + (-(uintptr_t)first & (ARENA_ALIGNMENT - 1));
        arena->end = arena->next +
                     ((char *)first + first_size - arena->next) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    }
}

void arena_rewind(struct arena *arena, const struct arena *earlier) {
    while (arena->blocks != earlier->blocks) {
        struct arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
    *arena = *earlier;
}

void arena_free(struct arena *arena) {
    arena_rewind(arena, &(struct arena){.allocator = arena->allocator});
}
