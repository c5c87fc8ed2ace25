/* Fourier transforms. A complex array has a last axis of 2, which no `axis` counts. */
#include "server/plan/language/functions/families.h"

#include <math.h>

/* A variant is an fft_kind, perhaps with this. */
enum {
    KIND_MASK = 0xff,
    OVER_SEVERAL_AXES = 1 << 8,
};

struct transform {
    enum fft_kind kind;
    uint32_t axes;                    /* a bit for each */
    uint32_t last_axis;               /* as they were listed: the real one, if there is one */
    int64_t lengths[GPUOPS_MAX_RANK]; /* of the signal, by axis */
};

const struct lazy *complex_part(struct graph *graph, const struct lazy *z, int64_t part) {
    uint32_t last = z->type.rank - 1;
    if (!z->type.rank || z->type.shape[last] != 2)
        refuse(graph,
               "a complex array has a last axis of 2, unlike shape %s; stack((re, im), axis=-1) "
               "makes one",
               SHAPE_OF(z));
    return drop_axes(graph, lazy_slice(graph, z, last, part, 1), 1U << last);
}

const struct lazy *complex_from_parts(struct graph *graph, const struct lazy *real,
                                      const struct lazy *imaginary) {
    imaginary = lazy_broadcast(graph, imaginary, real->type.rank, real->type.shape);
    return lazy_join(graph, (const struct lazy *[]){real, imaginary}, 2, real->type.rank, true);
}

/* `x` has the shape of the signal, with no axis for the parts. */
static struct transform to_transform(struct graph *graph, const struct lazy *x,
                                     const struct value *args, int variant) {
    struct transform transform = {.kind = (enum fft_kind)(variant & KIND_MASK)};
    bool several = variant & OVER_SEVERAL_AXES, has_lengths = args[1].kind != VALUE_NONE;
    int64_t lengths[GPUOPS_MAX_RANK], axes[GPUOPS_MAX_RANK];
    uint32_t count = several ? x->type.rank : 1;
    if (has_lengths && several)
        count = to_integers(graph, args[1], "s", lengths);
    else if (has_lengths)
        lengths[0] = to_integer(graph, args[1], "n");
    for (uint32_t i = 0; i < count; i++)
        axes[i] = several ? (int64_t)i - count : to_integer(graph, args[2], "axis");
    if (several && args[2].kind != VALUE_NONE) {
        uint32_t listed = to_integers(graph, args[2], "axis", axes);
        if (has_lengths && listed != count)
            refuse(graph, "s has %u lengths for %u axes", count, listed);
        count = listed;
    }
    if (!count && transform.kind >= FFT_FROM_REAL)
        refuse(graph, "needs at least one axis");
    for (uint32_t i = 0; i < count; i++) {
        uint32_t axis = transform.last_axis = checked_axis(graph, axes[i], x, 0);
        int64_t length = x->type.shape[axis];
        if (has_lengths && !(several && lengths[i] == -1))
            length = lengths[i];
        else if (!has_lengths && transform.kind == FFT_TO_REAL && i == count - 1)
            length = 2 * (length - 1);
        if (transform.axes >> axis & 1)
            refuse(graph, "axis %u of shape %s is named twice", axis, SHAPE_OF(x));
        if (length < 1)
            refuse(graph, "a transform's length must be at least 1, not %" PRId64, length);
        transform.axes |= 1U << axis;
        transform.lengths[axis] = length;
    }
    return transform;
}

/* Cropped, or padded with zeroes, to what the transform reads. */
static const struct lazy *fitted(struct graph *graph, const struct lazy *x,
                                 const struct transform *transform) {
    struct margin margins[GPUOPS_MAX_RANK] = {0};
    for (uint32_t axis = 0; axis < x->type.rank; axis++) {
        int64_t length = transform->lengths[axis];
        if (transform->kind == FFT_TO_REAL && axis == transform->last_axis)
            length = length / 2 + 1;
        if (transform->axes >> axis & 1)
            margins[axis].after = length - x->type.shape[axis];
    }
    return lazy_pad(graph, x, margins, lazy_constant(graph, x->type.dtype, integer_value(0)));
}

/* One step, over the axes of `x` that are listed. */
static const struct lazy *transform_axes(struct graph *graph, const struct lazy *x,
                                         struct fft_step fft, const uint32_t *axes) {
    uint32_t rank = x->type.rank - (fft.kind != FFT_FROM_REAL), listed = 0, count = 0;
    uint32_t order[GPUOPS_MAX_RANK + 1], back[GPUOPS_MAX_RANK + 1];
    for (uint32_t i = 0; i < fft.rank; i++)
        listed |= 1U << axes[i];
    for (uint32_t axis = 0; axis < rank; axis++)
        if (!(listed >> axis & 1))
            order[count++] = axis;
    memcpy(order + count, axes, fft.rank * sizeof *axes);
    order[rank] = rank;
    x = lazy_permute(graph, x, order);
    fft.batch = lazy_span(x, 0, count);

    int64_t shape[GPUOPS_MAX_RANK + 1], length = fft.lengths[fft.rank - 1];
    memcpy(shape, x->type.shape, sizeof x->type.shape);
    shape[rank - 1] = fft.kind == FFT_FROM_REAL ? length / 2 + 1 : length;
    shape[rank] = 2;
    struct array_type type =
        checked_type(graph, x->type.dtype, rank + (fft.kind != FFT_TO_REAL), shape);
    struct step step = {STEP_FFT, .fft = fft};
    const struct lazy *result = step_bind_output(graph, &step.fft.output, type);
    if (fft.batch) {
        step_bind_input(graph, &step, &step.fft.input, x);
        if (step.fft.input.offset % 16) {
            const struct lazy *aligned = step_bind_output(graph, &step.fft.input, x->type);
            lazy_write(graph, x, aligned);
        }
        step_emit(graph, &step);
    }
    for (uint32_t axis = 0; axis <= rank; axis++)
        back[order[axis]] = axis;
    return lazy_permute(graph, result, back);
}

/* Over the axes whose bits are set, from the last. A real input's first step has `real_axis`. */
static const struct lazy *transform_all(struct graph *graph, const struct lazy *x,
                                        enum fft_kind kind, uint32_t left, uint32_t real_axis) {
    for (uint32_t axis = 0; axis < x->type.rank; axis++)
        if (x->type.shape[axis] == 1)
            left &= ~(1U << axis);
    while (left || kind == FFT_FROM_REAL) {
        uint32_t axes[FFT_MAX_RANK], first = FFT_MAX_RANK;
        if (kind == FFT_FROM_REAL)
            axes[--first] = real_axis;
        for (; left && first; left &= ~(1U << axes[first]))
            axes[--first] = 31 - (uint32_t)__builtin_clz(left);
        struct fft_step fft = {.kind = kind, .rank = FFT_MAX_RANK - first};
        for (uint32_t i = 0; i < fft.rank; i++)
            fft.lengths[i] = x->type.shape[axes[first + i]];
        x = transform_axes(graph, x, fft, axes + first);
        if (kind == FFT_FROM_REAL)
            kind = FFT_FORWARD;
    }
    return x;
}

/* NumPy ignores the imaginary parts that a real signal cannot have, and cuFFT does not. */
static const struct lazy *transform_to_real(struct graph *graph, const struct lazy *z,
                                            uint32_t axis, int64_t length) {
    if (length == 1)
        return complex_part(graph, z, 0);
    const struct lazy *twice =
        lazy_apply_number(graph, OP_MULTIPLY, lazy_iota(graph, length / 2 + 1), integer_value(2));
    const struct lazy *is_end =
        lazy_apply(graph, OP_BITWISE_OR, lazy_apply(graph, OP_LOGICAL_NOT, twice, NULL),
                   lazy_apply_number(graph, OP_EQUAL, twice, integer_value(length)));
    while (is_end->type.rank < z->type.rank - axis)
        is_end = lazy_insert_axis(graph, is_end, 1);
    const struct lazy *is_ignored = lazy_apply(graph, OP_BITWISE_AND, is_end,
                                               lazy_cast(graph, lazy_iota(graph, 2), GPUOPS_BOOL));
    z = lazy_where(graph, is_ignored, lazy_constant(graph, z->type.dtype, integer_value(0)), z);
    return transform_axes(
        graph, z, (struct fft_step){.kind = FFT_TO_REAL, .rank = 1, .lengths = {length}}, &axis);
}

static const struct lazy *normalised(struct graph *graph, const struct lazy *x,
                                     const struct transform *transform, struct value norm) {
    enum {
        BACKWARD,
        ORTHO,
        FORWARD
    };
    static const char *const norms[] = {"backward", "ortho", "forward", NULL};
    int choice = norm.kind == VALUE_NONE ? BACKWARD : to_choice(graph, norm, "norm", norms);
    bool is_inverse = transform->kind == FFT_INVERSE || transform->kind == FFT_TO_REAL;
    double count = 1;
    for (uint32_t axis = 0; axis < GPUOPS_MAX_RANK; axis++)
        count *= transform->axes >> axis & 1 ? (double)transform->lengths[axis] : 1;
    if (choice == (is_inverse ? FORWARD : BACKWARD))
        return x;
    return lazy_apply_number(graph, OP_MULTIPLY, x,
                             real_value(1 / (choice == ORTHO ? sqrt(count) : count)));
}

static struct value build_fft(struct graph *graph, const struct value *args, int variant) {
    const struct lazy *x = to_array(graph, args[0]);
    enum fft_kind kind = (enum fft_kind)(variant & KIND_MASK);
    x = lazy_cast(graph, x, dtype_class(dtype_as_float(x->type.dtype)));
    struct transform transform =
        to_transform(graph, kind == FFT_FROM_REAL ? x : complex_part(graph, x, 0), args, variant);
    uint32_t last = transform.last_axis, others = transform.axes & ~(1U << last);
    x = fitted(graph, x, &transform);
    if (kind == FFT_FROM_REAL && transform.lengths[last] == 1) {
        x = complex_from_parts(graph, x, lazy_constant(graph, x->type.dtype, integer_value(0)));
        kind = FFT_FORWARD;
    }
    if (kind == FFT_TO_REAL)
        x = transform_to_real(graph, transform_all(graph, x, FFT_INVERSE, others, 0), last,
                              transform.lengths[last]);
    else
        x = transform_all(graph, x, kind, kind == FFT_FROM_REAL ? others : transform.axes, last);
    return array_value(normalised(graph, x, &transform, args[3]));
}

#define FOURIER(name, input, summary, kind)                                                    \
    FUNCTION(name, input ", n=None, axis=-1, norm=None", summary, .build = build_fft,          \
             .variant = (kind)),                                                               \
        FUNCTION(name "n", input ", s=None, axes=None, norm=None", name ", over several axes", \
                 .build = build_fft, .variant = (kind) | OVER_SEVERAL_AXES)

const struct function fourier_functions[] = {
    FOURIER("fft", "z", "the Fourier transform; complex values are pairs on a last axis",
            FFT_FORWARD),
    FOURIER("ifft", "z", "the inverse of fft", FFT_INVERSE),
    FOURIER("rfft", "x", "the first n // 2 + 1 values of the fft of real x", FFT_FROM_REAL),
    FOURIER("irfft", "z", "the inverse of rfft", FFT_TO_REAL),
    {0},
};
