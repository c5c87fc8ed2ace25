/* What the families of functions share, and what the planner asks of them. */
#pragma once

#include "proto/util.h"
#include "server/plan/language/function.h"
#include "server/plan/language/graph.h"

#include <inttypes.h>

/* arguments.c: each of these refuses a value of the wrong kind. `what` names it in the message. */

/* Like "an array of f32 with shape (2, 3)". Use: describe(value).text */
struct description {
    char text[sizeof(struct shape_text) + 32];
};
struct description describe(struct value value);
struct value sequence_new(struct graph *graph, enum value_kind kind, size_t count);
struct value tuple_value(struct graph *graph, const struct value *items, size_t count);
struct value pair_value(struct graph *graph, const struct lazy *a, const struct lazy *b);
int64_t length_of(struct graph *graph, struct value value);
const struct lazy *to_array(struct graph *graph, struct value value);
const struct lazy *to_vector(struct graph *graph, struct value value, const char *what);
/* A weak scalar as it is, and anything else as an array. */
struct value to_operand(struct graph *graph, struct value value);
/* The dtype that operands promote to. */
gpuops_dtype common_dtype(const struct value *operands, size_t count);
const struct lazy *to_array_of(struct graph *graph, struct value value, gpuops_dtype dtype);
/* An array of rank 0 costs a probe. */
wide_int to_wide_integer(struct graph *graph, struct value value, const char *what);
/* Likewise, but saturates, far beyond any length. */
int64_t to_integer(struct graph *graph, struct value value, const char *what);
double to_real(struct graph *graph, struct value value, const char *what);
bool to_flag(struct graph *graph, struct value value, const char *what);
/* Which of the strings in `choices`, which ends with null, the value is. */
int to_choice(struct graph *graph, struct value value, const char *what,
              const char *const *choices);
/* None gives `fallback`. */
gpuops_dtype to_dtype(struct graph *graph, struct value value, gpuops_dtype fallback);
/* One integer or a sequence of them. Gives their count, which is at most GPUOPS_MAX_RANK. */
uint32_t to_integers(struct graph *graph, struct value value, const char *what, int64_t *integers);
/* An axis of `x`, once `added` more have been inserted. */
uint32_t checked_axis(struct graph *graph, int64_t axis, const struct lazy *x, uint32_t added);
uint32_t to_axis(struct graph *graph, struct value value, const struct lazy *x);
/* Likewise, but None flattens the array. */
uint32_t to_axis_or_flatten(struct graph *graph, struct value value, const struct lazy **x);
/* A bit for each axis named; None names all. */
uint32_t to_axes(struct graph *graph, struct value value, const struct lazy *x);

/* elementwise.c */
struct value apply_operator(struct graph *graph, enum opcode opcode, const struct value *args);

/* reductions.c */
/* Without the axes whose bits are set, which have length 1. */
const struct lazy *drop_axes(struct graph *graph, const struct lazy *x, uint32_t axes);
/* In the dtype that it accumulates in, and with its axes kept. */
const struct lazy *lazy_sum(struct graph *graph, const struct lazy *x, uint32_t axes);
/* The sum of all elements, with rank 0. */
const struct lazy *lazy_total(struct graph *graph, const struct lazy *x);

/* products.c: a @ b */
const struct lazy *lazy_matmul(struct graph *graph, const struct lazy *a, const struct lazy *b);

/* softmax.c: along the last axis */
const struct lazy *lazy_softmax(struct graph *graph, const struct lazy *x);

/* search_filter.c: `mask` may be null */
void search_bind_filter(struct graph *graph, struct search_step *search, const struct lazy *mask);

/* ordering.c: along the last axis */
const struct lazy *lazy_sort(struct graph *graph, const struct lazy *x);
const struct lazy *lazy_argsort(struct graph *graph, const struct lazy *x);
/* The two have one dtype. */
const struct lazy *lazy_searchsorted(struct graph *graph, const struct lazy *sorted,
                                     const struct lazy *values, bool counts_equal);

/* running.c: of an array that is not empty, whose dtype has 32 or 64 bits */
const struct lazy *lazy_cumsum(struct graph *graph, const struct lazy *x, uint32_t axis);

/* shaping.c: of the last two axes */
const struct lazy *lazy_diagonal(struct graph *graph, const struct lazy *x, int64_t offset);

/* extending.c */
struct margin {
    int64_t before, after;
    int64_t between; /* each two elements */
};
/* With a margin of `fill` for each axis. A negative margin crops. */
const struct lazy *lazy_pad(struct graph *graph, const struct lazy *x, const struct margin *margins,
                            const struct lazy *fill);
/* One number, or for each of `count` axes a number or a pair (before, after). */
void to_margins(struct graph *graph, struct value value, uint32_t count, struct margin *margins);

/* indexing.c */
const struct lazy *lazy_take(struct graph *graph, const struct lazy *table, uint32_t axis,
                             const struct lazy *indices);
struct value subscript(struct graph *graph, struct value whole, struct value index);

/* nonzero.c */
/* Asks early for lazy_flatnonzero's probe, so that several masks share a round trip. */
size_t ask_nonzero_count(struct graph *graph, const struct lazy *x);
/* Where the flattened array is not zero. This costs a probe. */
const struct lazy *lazy_flatnonzero(struct graph *graph, const struct lazy *x);
/* Likewise for a bool array whose count of true elements is known. */
const struct lazy *lazy_true_positions(struct graph *graph, const struct lazy *mask, int64_t count);

/* scattering.c: a copy of `x`, with values of its dtype where lazy_take would read */
const struct lazy *lazy_scatter(struct graph *graph, const struct lazy *x, uint32_t axis,
                                const struct lazy *indices, const struct lazy *values,
                                struct value reduce);

/* fourier.c: a complex array has a last axis of 2. Part 0 is real, and part 1 imaginary. */
const struct lazy *complex_part(struct graph *graph, const struct lazy *z, int64_t part);
const struct lazy *complex_from_parts(struct graph *graph, const struct lazy *real,
                                      const struct lazy *imaginary);

/* creation.c: `count` values from `start` to `stop`, which have rank 0 and one float dtype. */
const struct lazy *lazy_linspace(struct graph *graph, const struct lazy *start,
                                 const struct lazy *stop, int64_t count, bool endpoint);

/* text.c: for operands of which one is a collection's text */
struct value compare_text(struct graph *graph, enum opcode opcode, const struct value *args);
/* For isin's first two arguments: a u64 for each text, which is equal where the texts are. */
void replace_text_with_fingerprints(struct graph *graph, struct value *args);
