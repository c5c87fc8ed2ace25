/* NumPy's .npy files, versions 1 to 3, read and written in pieces. */
#pragma once

#include "proto/shape.h"

#include <stdio.h>

enum {
    NPY_FIRST_BYTE = 0x93
};

struct npy_reader {
    struct array_type type;
    FILE *file;
    bool swapped;
    bool size_known; /* it is a regular file */
    uint64_t delivered;
    /* Fortran order is read out of order, from a mapping that holds the whole file. */
    void *mapping;
    size_t mapping_size;
    const char *fortran_data;
};

/* Reads the header. The file stays the caller's. Close the reader whether or not this succeeds. */
bool npy_open(struct npy_reader *reader, FILE *file, struct error *error);
/* The next whole elements, in C order and the host's byte order. */
bool npy_read(struct npy_reader *reader, void *buffer, size_t bytes, struct error *error);
void npy_close(struct npy_reader *reader);

/* The elements follow it, in C order. A failure shows in ferror. */
void npy_write_header(FILE *file, const struct array_type *type);
