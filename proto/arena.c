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

void *arena_allocate_for_protobuf(void *arena, size_t size) {
    return arena_alloc(arena, size);
}

void arena_keep_for_protobuf(void *arena, void *pointer) {
    (void)arena;
    (void)pointer;
}

void arena_free_blocks(struct arena *arena, const struct arena_block *kept) {
    while (arena->blocks != kept) {
        struct arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
}
