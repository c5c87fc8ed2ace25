/* The edit distance between names. */
#include "server/plan/language/spelling.h"

#include "proto/util.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

/* Ignores case, and counts a swap of neighbours as one edit. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    uint8_t edits[MAX_NAME_LENGTH + 1][MAX_NAME_LENGTH + 1];
    for (size_t i = 0; i <= a_length; i++)
        for (size_t j = 0; j <= b_length; j++) {
            int least = (int)(i + j);
            if (i && j) {
                int differs = tolower((uint8_t)a[i - 1]) != tolower((uint8_t)b[j - 1]);
                least = MIN(edits[i - 1][j], edits[i][j - 1]) + 1;
                least = MIN(least, edits[i - 1][j - 1] + differs);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                least = MIN(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = (uint8_t)least;
        }
    return edits[a_length][b_length];
}

struct spelling spelling_start(const char *name, size_t length) {
    return (struct spelling){.name = name, .length = length, .distance = length / 2 + 2};
}

void spelling_offer_part(struct spelling *spelling, const char *candidate, size_t length) {
    if (spelling->length > MAX_NAME_LENGTH || length > MAX_NAME_LENGTH)
        return;
    size_t distance = edit_distance(spelling->name, spelling->length, candidate, length);
    if (distance < spelling->distance) {
        spelling->distance = distance;
        spelling->best = candidate;
        spelling->best_length = length;
    }
}

void spelling_offer(struct spelling *spelling, const char *candidate) {
    spelling_offer_part(spelling, candidate, strlen(candidate));
}

struct spelling_hint spelling_hint(const struct spelling *spelling) {
    struct spelling_hint hint = {""};
    if (spelling->best)
        snprintf(hint.text, sizeof hint.text, "; did you mean '%.*s'?", (int)spelling->best_length,
                 spelling->best);
    return hint;
}
