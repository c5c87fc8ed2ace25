/* A buffer is counted memory that steps can reach, and an array is a typed part of one. */
#pragma once

#include "kernels/step.h"
#include "proto/shape.h"

struct buffer {
    uint32_t references;
    bool on_host; /* then the daemon can read it at its address */
    uint64_t address, size;
    struct span *span; /* where it lies; null for staging, which no sandbox may map */
    void (*destroy)(struct buffer *buffer);
};

static inline struct buffer *buffer_hold(struct buffer *buffer) {
    buffer->references++;
    return buffer;
}

static inline void buffer_drop(struct buffer *buffer) {
    if (buffer && !--buffer->references)
        buffer->destroy(buffer);
}

struct array {
    struct buffer *buffer;
    uint64_t offset;
    struct array_type type;
};

static inline uint64_t array_address(const struct array *array) {
    return array->buffer->address + array->offset;
}

static inline bool ranges_overlap(uint64_t a, uint64_t a_size, uint64_t b, uint64_t b_size) {
    return a_size && b_size && a < b + b_size && b < a + a_size;
}

/* For a job whose buffer number `index` is at array_address(array). */
static inline struct operand array_operand(const struct array *array, uint32_t index) {
    return (struct operand){index, array->type.dtype, 0, array->buffer->on_host};
}
