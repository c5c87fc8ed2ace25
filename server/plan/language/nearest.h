/* Finds the valid name that is nearest to a misspelt one, by edit distance. */
#pragma once

#include "proto/limits.h"

#include <stddef.h>

struct nearest {
    const char *name, *best;
    size_t length, best_length, distance;
};

struct nearest nearest_start(const char *name, size_t length);
/* The candidate must last until the hint is taken. */
void nearest_offer(struct nearest *nearest, const char *candidate);
void nearest_offer_part(struct nearest *nearest, const char *candidate, size_t length);

/* "; did you mean 'sum'?", or nothing if no candidate was near. Use: nearest_hint(&n).text */
struct nearest_hint {
    char text[MAX_NAME_LENGTH + 24];
};
struct nearest_hint nearest_hint(const struct nearest *nearest);
