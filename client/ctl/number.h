/* One number: from text and to text, from an element of an array and into one. */
#pragma once

#include "proto/dtype.h"

/* In the order of promotion. */
enum number_kind {
    NUMBER_TRUTH,
    NUMBER_INTEGER,
    NUMBER_NATURAL, /* above the largest i64 */
    NUMBER_HUGE,    /* an integer that no dtype holds exactly, kept in `real` */
    NUMBER_REAL,
};

struct number {
    enum number_kind kind;
    union {
        int64_t integer; /* a truth too */
        uint64_t natural;
        double real;
    };
    /* What rounding to f64 took from text beyond 2**53: infinite if the text is beyond all f64. */
    double residue;
};

/* `decimal` is '.' or ','. The other mark, a space or an apostrophe may group thousands. */
bool number_parse(const char *text, char decimal, struct number *number);
double number_real(struct number number);
struct number number_load(gpuops_dtype dtype, const void *element);
/* False if the dtype cannot hold it: out of range, or a fraction for an integer. Floats round. */
bool number_store(struct number number, gpuops_dtype dtype, void *element);
bool number_is_integer_beyond_f64(struct number number);
/* The dtype of text whose widest number is of that kind. */
gpuops_dtype number_dtype(enum number_kind kind);

/* The shortest text that reads back as the same element. Returned by value. */
struct number_text {
    char text[32];
};
struct number_text number_text(gpuops_dtype dtype, const void *element);
