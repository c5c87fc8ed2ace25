/* Finds the valid name that is nearest to a misspelt one, by edit distance. */
#pragma once

#include "proto/limits.h"

#include <stddef.h>

struct spelling {
    const char *name, *best;
    size_t length, best_length, distance;
};

struct spelling spelling_start(const char *name, size_t length);
/* The candidate must last until the hint is taken. */
void spelling_offer(struct spelling *spelling, const char *candidate);
void spelling_offer_part(struct spelling *spelling, const char *candidate, size_t length);

/* "; did you mean 'sum'?", or nothing if no candidate was near. Use: spelling_hint(&s).text */
struct spelling_hint {
    char text[MAX_NAME_LENGTH + 24];
};
struct spelling_hint spelling_hint(const struct spelling *spelling);
