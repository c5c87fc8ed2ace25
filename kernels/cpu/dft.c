/* Stockham's algorithm, with a stage for each prime factor. It is written here because Debian's C
 * libraries for FFTs of doubles are all under the GPL.
 *
 * A stage takes time in proportion to its factor. So a length with a large one is computed as a
 * convolution with a chirp, by transforms whose length is a power of 2 (Bluestein's algorithm). */
#include "kernels/cpu/dft.h"

#include "kernels/step.h"

#include <math.h>
#include <string.h>

enum {
    LARGEST_DIRECT_FACTOR = 37
};

int64_t dft_padded_length(int64_t length) {
    int64_t padded = 1;
    while (padded < 2 * length - 1)
        padded *= 2;
    return fft_has_factor_above(length, LARGEST_DIRECT_FACTOR) ? padded : length;
}

uint64_t dft_bytes(int64_t length) {
    int64_t padded = dft_padded_length(length);
    return (uint64_t)padded * sizeof(double complex) * (padded > length ? 5 : 3);
}

/* Turns `stride` interleaved transforms into `factor` times as many, each that much shorter. */
static void run_stage(const struct dft *dft, int64_t factor, int64_t stride,
                      const double complex *input, double complex *output) {
    int64_t part = dft->padded_length / factor;
    for (int64_t start = 0; start < part; start += stride)
        for (int64_t frequency = 0; frequency < factor; frequency++) {
            double complex *sums = output + start * factor + frequency * stride;
            memcpy(sums, input + start, (size_t)stride * sizeof *sums);
            for (int64_t term = 1, turn = frequency; term < factor; term++) {
                const double complex *terms = input + start + term * part;
                for (int64_t i = 0; i < stride; i++)
                    sums[i] += turn ? terms[i] * dft->twiddles[turn * part] : terms[i];
                turn += turn + frequency < factor ? frequency : frequency - factor;
            }
            for (int64_t i = 0; start && frequency && i < stride; i++)
                sums[i] *= dft->twiddles[start * frequency];
        }
}

/* Of the padded length. It overwrites `line`. */
static void transform(const struct dft *dft, double complex *result) {
    double complex *input = dft->line, *output = result;
    for (int64_t stride = 1, factor = 2; stride < dft->padded_length; stride *= factor) {
        while (dft->padded_length / stride % factor)
            factor++;
        run_stage(dft, factor, stride, input, output);
        double complex *used = input;
        input = output;
        output = used;
    }
    if (input != result)
        memcpy(result, input, (size_t)dft->padded_length * sizeof *result);
}

/* Exact at quarter turns, so that small transforms of whole numbers are too. */
static double complex root_of_unity(int64_t power, int64_t order) {
    static const double complex quarters[] = {1, -I, -1, I};
    double rest = (double)(4 * power % order) / (double)order;
    return quarters[4 * power / order] * cexp(-I * M_PI_2 * rest);
}

static void make_filter(const struct dft *dft) {
    int64_t length = dft->length, padded = dft->padded_length;
    memset(dft->line, 0, (size_t)padded * sizeof *dft->line);
    /* i * i is taken modulo the period first, since a large angle would lose its last digits. */
    for (int64_t i = 0, square = 0; i < length; square = (square + 2 * i + 1) % (2 * length), i++) {
        dft->chirp[i] = root_of_unity(square, 2 * length);
        dft->line[i] = dft->line[i ? padded - i : 0] = conj(dft->chirp[i]) / (double)padded;
    }
    transform(dft, dft->filter);
}

struct dft dft_make(int64_t length, void *memory) {
    int64_t padded = dft_padded_length(length);
    double complex *line = memory;
    struct dft dft = {length, padded, line, line + padded, .twiddles = line + 2 * padded};
    for (int64_t i = 0; i < padded; i++)
        dft.twiddles[i] = root_of_unity(i, padded);
    if (padded > length) {
        dft.chirp = line + 3 * padded;
        dft.filter = line + 4 * padded;
        make_filter(&dft);
    }
    return dft;
}

/* An inverse transform is the conjugate of that of the conjugate. */
static void convolve_with_chirp(const struct dft *dft) {
    for (int64_t i = 0; i < dft->padded_length; i++)
        dft->line[i] = i < dft->length ? dft->line[i] * dft->chirp[i] : 0;
    transform(dft, dft->spectrum);
    for (int64_t i = 0; i < dft->padded_length; i++)
        dft->line[i] = conj(dft->spectrum[i] * dft->filter[i]);
    transform(dft, dft->spectrum);
    for (int64_t i = 0; i < dft->length; i++)
        dft->spectrum[i] = conj(dft->spectrum[i]) * dft->chirp[i];
}

void dft_run(const struct dft *dft) {
    if (dft->chirp)
        convolve_with_chirp(dft);
    else
        transform(dft, dft->spectrum);
}
