/* Large arrays move in pieces, with a progress bar where standard error is a terminal. */
#pragma once

#include <stdint.h>

enum {
    PIECE_BYTES = 16 << 20
};

/* Draws nothing for an array of one piece. The bar's line ends when `done` is `total`. */
void progress_show(const char *label, uint64_t done, uint64_t total);
