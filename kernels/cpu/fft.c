/* Fourier transforms by KISS FFT, in doubles. Each axis is a phase, and a unit is some of its
 * lines.
 *
 * The library is slow for a length with a large prime factor. Such a transform is computed as a
 * convolution with a chirp, by transforms whose length is a power of 2 (Bluestein's algorithm). */
#include "kernels/cpu/family.h"
#include "kernels/cpu/kissfft/kissfft.h"
#include "kernels/scalar.h"

#include <complex.h>

enum {
    INPUT,
    OUTPUT,
    LARGEST_DIRECT_FACTOR = 37,
    /* A plan costs as much as a few transforms, so a unit has lines up to about so many values. */
    UNIT_VALUES = 1 << 15,
};

static const struct kissfft_ops *_Atomic library;

/* The lines along one axis of (lines / stride, length, stride). */
struct pass {
    int64_t length, stride, lines, lines_per_unit;
    int64_t plan_length; /* more than the length for a convolution */
    bool is_first;
};

struct transformer {
    const struct pass *pass;
    void *plan;
    double complex *line, *spectrum, *chirp, *filter; /* the last two for a convolution */
};

bool fft_load_library(struct error *error) {
    const struct kissfft_ops *loaded = module_symbol("kissfft", "gpuops_kissfft", error);
    if (loaded)
        library = loaded;
    return loaded;
}

static int64_t plan_length(int64_t length) {
    int64_t rest = length, padded = 1;
    for (int64_t factor = 2; factor <= LARGEST_DIRECT_FACTOR; factor++)
        while (rest % factor == 0)
            rest /= factor;
    while (padded < 2 * length - 1)
        padded *= 2;
    return rest == 1 ? length : padded;
}

/* The first pass is along the last axis, from the input to the output. The others are in place. */
static struct pass find_pass(const struct fft_step *fft, uint32_t number) {
    uint32_t axis = fft->rank - 1 - number;
    struct pass pass = {
        .length = fft->lengths[axis], .stride = fft_count(fft, true), .is_first = !number};
    for (uint32_t outer = 0; outer <= axis; outer++)
        pass.stride = number ? pass.stride / fft->lengths[outer] : 1;
    pass.lines = fft->batch * (fft_count(fft, number) / pass.length);
    pass.plan_length = plan_length(pass.length);
    pass.lines_per_unit = MIN(MAX(UNIT_VALUES / pass.plan_length, 1), pass.lines);
    return pass;
}

static uint64_t buffer_bytes(const struct pass *pass) {
    return (uint64_t)pass->plan_length * sizeof(double complex) *
           (pass->plan_length > pass->length ? 4 : 2);
}

static bool make_filter(const struct transformer *it) {
    int64_t length = it->pass->length, padded = it->pass->plan_length;
    for (int64_t i = 0; i < padded; i++)
        it->line[i] = 0;
    /* i * i is taken modulo the period first, since a large angle would lose its last digits. */
    for (int64_t i = 0, square = 0; i < length; square = (square + 2 * i + 1) % (2 * length), i++) {
        it->chirp[i] = cexp(-I * M_PI * (double)square / (double)length);
        it->line[i] = it->line[i ? padded - i : 0] = conj(it->chirp[i]) / (double)padded;
    }
    return library->transform(it->plan, it->line, it->filter);
}

/* From `line` to `spectrum`. An inverse transform is the conjugate of that of the conjugate. */
static bool transform(const struct transformer *it) {
    int64_t length = it->pass->length, padded = it->pass->plan_length;
    if (!it->chirp)
        return library->transform(it->plan, it->line, it->spectrum);
    for (int64_t i = 0; i < padded; i++)
        it->line[i] = i < length ? it->line[i] * it->chirp[i] : 0;
    bool worked = library->transform(it->plan, it->line, it->spectrum);
    for (int64_t i = 0; i < padded; i++)
        it->line[i] = conj(it->spectrum[i] * it->filter[i]);
    worked = worked && library->transform(it->plan, it->line, it->spectrum);
    for (int64_t i = 0; i < length; i++)
        it->spectrum[i] = conj(it->spectrum[i]) * it->chirp[i];
    return worked;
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
    double values = (double)pass->plan_length, line_ns = values * (4 + 5 * log2(values));
    return 50 * values + line_ns * (double)(pass->plan_length > pass->length
                                                ? 2 * pass->lines_per_unit + 1
                                                : pass->lines_per_unit);
}

static void transform_units(const struct run *run, uint32_t number, int64_t first, int64_t end,
                            void *workspace) {
    struct pass pass = find_pass(&run->step->fft, number);
    bool takes_turns = units_take_turns(buffer_bytes(&pass), unit_ns(&pass));
    struct transformer it = {&pass, library->make_plan((size_t)pass.plan_length),
                             .line = takes_turns ? run->scratch : workspace};
    it.spectrum = it.line + pass.plan_length;
    bool worked = it.plan;
    if (pass.plan_length > pass.length) {
        it.chirp = it.spectrum + pass.plan_length;
        it.filter = it.chirp + pass.plan_length;
        worked = worked && make_filter(&it);
    }
    end = MIN((run->round + end) * pass.lines_per_unit, pass.lines);
    for (int64_t line = (run->round + first) * pass.lines_per_unit; worked && line < end; line++) {
        load_line(run, &pass, line, it.line);
        worked = transform(&it);
        store_line(run, &pass, line, it.spectrum);
    }
    library->free_plan(it.plan);
    if (!worked)
        step_report_once(run->report, 0, FAILURE_NO_MEMORY);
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
        if (!units_take_turns(buffer_bytes(&pass), unit_ns(&pass))) {
            add_phase(&recipe, passes[number], units, unit_ns(&pass));
            continue;
        }
        add_rounds(&recipe, passes[number], units, 1, unit_ns(&pass));
        /* The library allocates the plan itself. As much scratch makes the job's user pay for it.
         */
        uint64_t plan_bytes = (uint64_t)pass.plan_length * sizeof(double complex);
        recipe.scratch_bytes = MAX(recipe.scratch_bytes, buffer_bytes(&pass) + plan_bytes);
    }
    return recipe;
}
