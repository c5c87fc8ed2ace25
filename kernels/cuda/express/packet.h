/* A packet: a whole plan as one block runs it. It is a sequence of 16-byte words: a control word,
 * the loads, and then the stages, with a barrier after each.
 *
 * The block's shared memory holds the interpreter's registers and then the *locals*: the plan's
 * temporaries, a stage's scratch, and the loads' copies of inputs that are in host memory. */
#pragma once

#include "kernels/cuda/formula/words.h"

#define WORD_ALIGNED __attribute__((aligned(sizeof(struct word))))

enum {
    EXPRESS_THREADS = 256,
    PACKET_WORDS = EXPRESS_THREADS,
    /* A worker polls these, so the read that finds a short packet also fetches it. */
    POLLED_WORDS = 8,
    MAX_LOADS = POLLED_WORDS - 1,
    /* An address below this is an offset among the locals. */
    LOCAL_LIMIT = 96 << 10,
    REGISTER_FILE_BYTES = EXPRESS_THREADS * REGISTER_BYTES, /* of one register */
    STAGE_MAX_RANK = 4,
    /* The loads that a thread of a product has in flight. */
    PRODUCT_UNROLL = 8,
};

struct WORD_ALIGNED control {
    uint64_t top_bits; /* see express.h */
    uint16_t word_count;
    uint8_t load_count, register_count;
    uint16_t loads_begin, loads_end; /* among the locals, in words */
};

/* Loads lie end to end among the locals. They and the rest of the packet cross the bus together. */
struct WORD_ALIGNED load {
    uint64_t address;
    uint32_t begin; /* among the locals, in words */
};

enum stage_kind {
    STAGE_FLOAT_MAP, /* a map that float_map.cuh can run */
    STAGE_MAP,
    STAGE_FOLD,
    STAGE_SOFTMAX,
    STAGE_ORDER,
    STAGE_PRODUCT,
};

/* The first word of every stage. A map's formula follows it. If the map `has_axes`, there follow
 * `struct axes` for the shape, for the output's strides, and for each input's. */
struct WORD_ALIGNED stage {
    uint64_t output;
    uint16_t length, count; /* of a row; and of a map's elements, or another stage's rows */
    uint32_t kind : 3, word_count : 7, dtype : 4 /* of the output */;
    uint32_t formula_length : 7, second_input : 7, pack_length : 3, has_axes : 1;
};

/* The fastest axis comes first. */
struct WORD_ALIGNED axes {
    int32_t at[STAGE_MAX_RANK];
};

/* Reduces each row in the order that a reduce_work gives the stream's kernels. */
struct fold_stage {
    struct stage head;
    uint64_t input;
    uint16_t span, lanes; /* the threads that share a part of a row */
    uint8_t fold, input_dtype /* widened */, across;
};

struct softmax_stage {
    struct stage head;
    uint64_t input;
    uint32_t lanes; /* for each row */
};

/* A sort or a topk. Its values are the head's output. */
struct order_stage {
    struct stage head;
    uint64_t input, indices, scratch;
    uint16_t k, padded_length; /* a power of two */
    bool descending, has_values, has_indices;
};

/* In elements. */
struct factor {
    uint64_t address;
    int32_t batch_stride, line_stride /* between rows of a, or columns of b */, k_stride;
};

/* An item is neighbouring results in a row: PRODUCT_UNROLL of them if `along_k`, and else as many
 * as one load of b has. Neighbouring threads, `lanes` of them, share an item if `along_k`, and else
 * have one each. */
struct product_stage {
    struct stage head;
    struct factor a, b;
    uint32_t m, n, k, items, items_in_row;
    uint16_t lanes;
    bool along_k, has_vectors; /* b is loaded 16 bytes at a time */
};

/* A post adds this entry of the job's buffers, an address or a constant, to a half of a word. */
struct patch {
    uint16_t half, buffer;
};

/* The packet's halves of words, with zeroes up to POLLED_WORDS at least, and then its patches. */
struct express_plan {
    uint32_t shared_bytes;
    uint16_t half_count, patch_count;
    uint64_t halves[];
};
