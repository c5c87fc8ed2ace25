/* What the planner knows of a bundle: arrays by key, in the memory of one argument. */
#pragma once

#include "proto/bundle.h"
#include "proto/shape.h"

enum {
    MAX_FUNCTION_BYTES = 1 << 20,
    /* For all the calls in one expression together. */
    MAX_FUNCTION_TERMS = 1 << 17,
    MAX_FUNCTION_STEPS = 8192,
};

struct member {
    const char *key;
    struct array_type type;
    uint64_t offset;      /* a multiple of BUNDLE_ALIGNMENT */
    uint64_t file_offset; /* before it was aligned */
};

struct bundle {
    uint64_t serial;        /* tells it from every other bundle, in a plan's key */
    struct member *members; /* in order of key */
    size_t member_count;
    /* If it is a function: */
    struct expression *body;
    size_t body_bytes; /* of host memory */
    const char *parameters[MAX_FUNCTION_PARAMETERS];
    size_t parameter_count;
};

/* Null, with the error set, if there is no such key. */
const struct member *bundle_find(const struct bundle *bundle, const char *key, struct error *error);
/* The count of parameters, if none has that name. */
size_t bundle_find_parameter(const struct bundle *bundle, const char *name);
/* Sets `body`, from a text that may read the members and the parameters, and nothing else. */
bool bundle_parse_body(struct bundle *bundle, const char *text, size_t length, struct error *error);
