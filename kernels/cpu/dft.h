/* The forward Fourier transform of one line of complex doubles, in memory that the caller gives. */
#pragma once

#include <complex.h>
#include <stdint.h>

struct dft {
    int64_t length, padded_length;
    double complex *line, *spectrum, *twiddles;
    double complex *chirp, *filter; /* only where it is padded */
};

/* More than the length if that has a large prime factor. */
int64_t dft_padded_length(int64_t length);
uint64_t dft_bytes(int64_t length);
struct dft dft_make(int64_t length, void *memory);
/* From `line`, which it overwrites, to `spectrum`. */
void dft_run(const struct dft *dft);
