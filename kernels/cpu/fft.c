/* Fourier transforms, in doubles. Each axis is a phase, and a unit is some of its lines. */
#include "kernels/cpu/dft.h"
#include "kernels/cpu/family.h"
#include "kernels/scalar.h"

enum {
    INPUT,
    OUTPUT,
    /* A unit first computes twiddle factors, which cost as much as a few transforms. So it takes
     * as many lines as have about this many values. */
    UNIT_VALUES = 1 << 15,
};

/* The lines along one axis of (lines / stride, length, stride). */
struct pass {
    int64_t length, stride, lines, lines_per_unit;
    int64_t padded_length;
    bool is_first;
};

/* The first pass is along the last axis, from the input to the output. The others are in place. */
static struct pass find_pass(const struct fft_step *fft, uint32_t number) {
    uint32_t axis = fft->rank - 1 - number;
    struct pass pass = {
        .length = fft->lengths[axis], .stride = fft_count(fft, true), .is_first = !number};
    for (uint32_t outer = 0; outer <= axis; outer++)
        pass.stride = number ? pass.stride / fft->lengths[outer] : 1;
    pass.lines = fft->batch * (fft_count(fft, number) / pass.length);
    pass.padded_length = dft_padded_length(pass.length);
    pass.lines_per_unit = MIN(MAX(UNIT_VALUES / pass.padded_length, 1), pass.lines);
    return pass;
}

static double load(gpuops_dtype dtype, const void *array, int64_t index) {
    return dtype == GPUOPS_F32 ? ((const float *)array)[index] : ((const double *)array)[index];
}

static void store(gpuops_dtype dtype, void *array, int64_t index, double value) {
    if (dtype == GPUOPS_F32)
        ((float *)array)[index] = (float)value;
    else
        ((double *)array)[index] = value;
}

/* Of lines that have `count` values where they are stored. */
static int64_t line_start(const struct pass *pass, int64_t line, int64_t count) {
    return line / pass->stride * count * pass->stride + line % pass->stride;
}

static void load_line(const struct run *run, const struct pass *pass, int64_t line,
                      double complex *values) {
    const struct fft_step *fft = &run->step->fft;
    const void *array = run->at[pass->is_first ? INPUT : OUTPUT];
    gpuops_dtype dtype = fft->input.dtype;
    int64_t count = fft->kind == FFT_TO_REAL ? pass->length / 2 + 1 : pass->length;
    int64_t at = line_start(pass, line, count);
    bool is_real = pass->is_first && fft->kind == FFT_FROM_REAL;
    double sign = fft->kind == FFT_INVERSE || fft->kind == FFT_TO_REAL ? -1 : 1;
    for (int64_t i = 0; i < count; i++, at += pass->stride) {
        double *parts = (double *)&values[i];
        parts[0] = load(dtype, array, is_real ? at : 2 * at);
        parts[1] = is_real ? 0 : sign * load(dtype, array, 2 * at + 1);
    }
    for (int64_t i = count; i < pass->length; i++)
        values[i] = conj(values[pass->length - i]);
}

static void store_line(const struct run *run, const struct pass *pass, int64_t line,
                       const double complex *values) {
    const struct fft_step *fft = &run->step->fft;
    gpuops_dtype dtype = fft->output.dtype;
    int64_t count =
        pass->is_first && fft->kind == FFT_FROM_REAL ? pass->length / 2 + 1 : pass->length;
    int64_t at = line_start(pass, line, count);
    bool is_real = fft->kind == FFT_TO_REAL;
    double sign = fft->kind == FFT_INVERSE ? -1 : 1;
    for (int64_t i = 0; i < count; i++, at += pass->stride) {
        store(dtype, run->at[OUTPUT], is_real ? at : 2 * at, creal(values[i]));
        if (!is_real)
            store(dtype, run->at[OUTPUT], 2 * at + 1, sign * cimag(values[i]) + 0.0);
    }
}

static double unit_ns(const struct pass *pass) {
    double values = (double)pass->padded_length, line_ns = values * (4 + 5 * log2(values));
    return 50 * values + line_ns * (double)(pass->padded_length > pass->length
                                                ? 2 * pass->lines_per_unit + 1
                                                : pass->lines_per_unit);
}

static void transform_units(const struct run *run, uint32_t number, int64_t first, int64_t end,
                            void *workspace) {
    struct pass pass = find_pass(&run->step->fft, number);
    bool is_serial = units_run_serially(dft_bytes(pass.length), unit_ns(&pass));
    struct dft dft = dft_make(pass.length, is_serial ? run->scratch : workspace);
    end = MIN((run->round + end) * pass.lines_per_unit, pass.lines);
    for (int64_t line = (run->round + first) * pass.lines_per_unit; line < end; line++) {
        load_line(run, &pass, line, dft.line);
        dft_run(&dft);
        store_line(run, &pass, line, dft.spectrum);
    }
}

static void first_pass(const struct run *run, int64_t first, int64_t end, void *workspace) {
    transform_units(run, 0, first, end, workspace);
}

static void second_pass(const struct run *run, int64_t first, int64_t end, void *workspace) {
    transform_units(run, 1, first, end, workspace);
}

static void third_pass(const struct run *run, int64_t first, int64_t end, void *workspace) {
    transform_units(run, 2, first, end, workspace);
}

struct recipe fft_recipe(const struct step *step) {
    static unit_function *const passes[FFT_MAX_RANK] = {first_pass, second_pass, third_pass};
    struct recipe recipe = {0};
    for (uint32_t number = 0; number < MIN(step->fft.rank, FFT_MAX_RANK); number++) {
        struct pass pass = find_pass(&step->fft, number);
        int64_t units = piece_count(pass.lines, pass.lines_per_unit);
        if (!units_run_serially(dft_bytes(pass.length), unit_ns(&pass))) {
            add_phase(&recipe, passes[number], units, unit_ns(&pass));
            continue;
        }
        add_rounds(&recipe, passes[number], units, 1, unit_ns(&pass));
        recipe.scratch_bytes = MAX(recipe.scratch_bytes, dft_bytes(pass.length));
    }
    return recipe;
}
