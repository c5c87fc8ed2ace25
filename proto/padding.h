/* A collection's text fills its width with zeroes, since texts are compared over all of it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Follows the name of a column or a variable in a message. */
#define BADLY_PADDED "is given text with more bytes after its null: pad it with zeroes"

static inline bool texts_are_padded(const uint8_t *texts, size_t bytes, size_t width) {
    bool has_stray = false;
    for (const uint8_t *text = texts; text < texts + bytes; text += width)
        for (size_t i = 1; i < width; i++)
            has_stray |= !text[i - 1] & !!text[i];
    return !has_stray;
}
