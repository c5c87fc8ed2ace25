/* The CUDA Toolkit that is installed at run time, and its NVRTC. */
#pragma once

#include "proto/error.h"

/* Looks in $CUDA_HOME, then where the toolkit was at build time, and warms NVRTC up. */
bool toolkit_load(struct error *error);
const char *toolkit_root(void);
/* Differs between any two releases. */
const char *toolkit_version(void);

struct nvrtc_job {
    const char *name, *source, *arch;
    const char *const *header_names, *const *headers;
    size_t header_count;
    const char *const *defines; /* and options, which start with a dash */
    size_t define_count;
    const char *include_folder; /* besides the toolkit's; null or empty for none */
    bool exact; /* a cubin that rounds after each operation, rather than PTX as nvcc would make */
};

/* *image and *log are the caller's to free. *log is left alone if the compiler said nothing. */
bool nvrtc_compile(const struct nvrtc_job *job, char **image, size_t *size, char **log,
                   struct error *error);
