/* Reads a file of several arrays: safetensors, the index of its shards, or .npz. */
#pragma once

#include "proto/npy.h"
#include "proto/safetensors.h"

struct bundle_file {
    struct tensor *tensors;
    size_t count;
    json_t *metadata; /* an object of strings, or null */

    /* Set by bundle_file_lay_out. */
    char *header;
    size_t header_bytes;
    uint64_t bytes;

    struct npy_reader array; /* see bundle_file_open_array */

    struct origin *origins; /* one for each tensor */
    const char *only_key;
    json_t *texts; /* holds the keys and the paths */
    FILE *file, *member;
    const char *open_path;
    uint64_t position;
    size_t current;
};

/* By its ending, or by the first bytes of a regular file. */
bool is_bundle_file(const char *path);
/* Reads the arrays' keys and types. Close it whether or not this succeeds. */
bool bundle_file_open(struct bundle_file *bundle, const char *path, struct error *error);
/* For reading one array. The others may have no types, and in an .npz may be of any, such as text.
 */
bool bundle_file_open_for(struct bundle_file *bundle, const char *path, const char *key,
                          struct error *error);
void bundle_file_close(struct bundle_file *bundle);

/* Makes `array` read the tensor with this index. */
bool bundle_file_open_array(struct bundle_file *bundle, size_t index, struct error *error);

/* For reading the whole as a bundle's aligned bytes, in pieces that are multiples of 8 bytes. */
bool bundle_file_lay_out(struct bundle_file *bundle, struct error *error);
bool bundle_file_read(struct bundle_file *bundle, void *buffer, size_t size, struct error *error);
