/* What a part of an expression stands for: a Python object, or an array. */
#pragma once

#include "proto/dtype.h"

/* Stands for Python's unbounded int, and holds every i64 and u64. */
typedef __int128 wide_int;

enum value_kind {
    VALUE_UNKNOWN, /* waits for a probe */
    VALUE_NONE,
    VALUE_ELLIPSIS,
    VALUE_TRUTH, /* these three are the weak scalars; a truth is kept in `integer` */
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_TEXT,
    VALUE_DTYPE,
    VALUE_BUNDLE,
    VALUE_COLLECTION,
    VALUE_ARRAY,
    VALUE_TUPLE, /* these three have a sequence; a slice's is start, stop and step */
    VALUE_LIST,
    VALUE_SLICE,
};

struct value {
    enum value_kind kind;
    uint8_t number; /* not 0 if this is a free number: see numbers.h */
    /* Traits of an array that comes from a collection: see records.h and filters.h. */
    bool is_text;
    uint8_t record_axis; /* unless 0, stored rows lie along this axis, where 1 is the last */
    uint8_t column;      /* unless 0, it is the live rows of variable `column - 1` */
    union {
        wide_int integer;
        double real;
        const char *text;
        gpuops_dtype dtype;
        uint32_t variable; /* a bundle's */
        const struct lazy *array;
        struct sequence *sequence;
    };
};

struct sequence {
    size_t count;
    const struct lazy *stacked; /* once it has been used as an array */
    gpuops_dtype stacked_as;    /* the dtype that was then asked for, or 0 */
    struct value items[];
};

static inline bool value_is_weak(struct value value) {
    return value.kind >= VALUE_TRUTH && value.kind <= VALUE_REAL;
}

static inline bool value_is_sequence(struct value value) {
    return value.kind == VALUE_TUPLE || value.kind == VALUE_LIST;
}

static inline double weak_real(struct value weak) {
    return weak.kind == VALUE_REAL ? weak.real : (double)weak.integer;
}

static inline struct value truth_value(bool truth) {
    return (struct value){.kind = VALUE_TRUTH, .integer = truth};
}

static inline struct value integer_value(wide_int integer) {
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline struct value real_value(double real) {
    return (struct value){.kind = VALUE_REAL, .real = real};
}

static inline struct value array_value(const struct lazy *array) {
    return (struct value){.kind = VALUE_ARRAY, .array = array};
}
