/* The header of a safetensors file: its length in 8 bytes, and then JSON that says where each
 * tensor lies. The tensors follow it with no gaps, little-endian and in C order. */
#pragma once

#include "proto/shape.h"

#include <jansson.h>
#include <stdio.h>

enum {
    SAFETENSORS_LENGTH_BYTES = 8
};

struct tensor {
    const char *key;
    struct array_type type;
    uint64_t offset; /* from the start of the file */
};

struct safetensors {
    struct tensor *tensors; /* in the file's order */
    size_t count;
    const json_t *metadata; /* an object of strings, or null */
    uint64_t header_bytes, file_bytes;
    json_t *json; /* holds the keys and the metadata */
};

/* From a file's first 8 bytes, the size of its header with those. */
bool safetensors_header_bytes(const void *start, uint64_t *bytes, struct error *error);
/* `bytes` is what the call above gave. Free the result whether or not these two succeed. */
bool safetensors_parse(const void *header, size_t bytes, struct safetensors *parsed,
                       struct error *error);
/* Leaves the file at the first tensor. It checks the size of a regular file. */
bool safetensors_read_header(FILE *file, struct safetensors *parsed, struct error *error);
void safetensors_free(struct safetensors *parsed);

/* The header for tensors that will follow it in this order, whose offsets it sets. `metadata` may
 * be null. The caller frees *header. */
bool safetensors_make_header(struct tensor *tensors, size_t count, const json_t *metadata,
                             char **header, size_t *bytes, struct error *error);
