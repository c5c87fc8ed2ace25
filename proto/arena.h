/* Memory for one message, freed at once, and capped because unpacking amplifies its input. */
#pragma once

#include <protobuf-c/protobuf-c.h>

struct arena {
    ProtobufCAllocator allocator; /* pass its address to the unpack functions */
    struct arena_block *blocks;
    char *next, *end;
    size_t allowance;
};

/* `allowance` bounds what is taken from the heap once the caller's `first` bytes are used up. */
void arena_init(struct arena *arena, void *first, size_t first_size, size_t allowance);
/* Not zeroed. Null past the allowance. */
void *arena_alloc(struct arena *arena, size_t size);
/* Frees what was taken since `earlier` was copied from it. */
void arena_rewind(struct arena *arena, const struct arena *earlier);
void arena_free(struct arena *arena);
