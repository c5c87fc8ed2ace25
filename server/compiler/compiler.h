/* The compiler service: CUDA C and PTX become images, in other processes and through a disk cache.
 * No call waits for a compiler or for the disk. */
#pragma once

#include "proto/error.h"

#include <gpuops.pb-c.h>
#include <sys/types.h>

struct compiler;
struct compilation;
struct event_base;

enum {
    MAX_DEFINES = 256, /* and options */
    MAX_IMAGE_BYTES = 15 << 20,
    MAX_COMPILER_LOG_BYTES = 64 << 10,
    MAX_OUTCOME_BYTES = 2 * MAX_IMAGE_BYTES,
};

struct compiler_settings {
    const char *cache_folder; /* null or empty for no cache; made if it is missing */
    uint64_t cache_bytes;
    uint64_t time_limit_ns; /* for one compilation, from when it starts to run */
    uint64_t memory_bytes;  /* for each of its processes */
};

struct compile_request {
    /* The daemon's own CUDA C, which becomes a cubin with --fmad=false and never waits behind a
     * user's. Only `arch` goes with it. */
    const char *fused_source;
    const char *arch; /* "sm_90" */

    const Gpuops__Source *source;
    const char *trusted_folder; /* where the file is, if source->trusted */
    const char *kernel;         /* one to find and describe, which implies a cubin; or null */
    bool as_module;             /* likewise for all kernels */
    gpuops_format format;
    uid_t uid;
};

/* Valid during the callback. */
struct compiled {
    struct error error; /* its status is GPUOPS_OK on success */
    const char *log;    /* the compiler's warnings or errors, as plain text; never null */
    const void *image;
    size_t image_size;
    const void *packed; /* the whole outcome, for module_unpack */
    size_t packed_size;
};

typedef void compile_callback(void *context, const struct compiled *compiled);

/* Starts no process until one is needed. Null if memory ran out. */
struct compiler *compiler_new(struct event_base *events, const struct compiler_settings *settings);
/* Abandons every compilation, and ends the processes. Also to be called before an exec. */
void compiler_free(struct compiler *compiler);
bool compiler_is_busy(const struct compiler *compiler);
/* While it is not busy. The next compilation starts another. */
void compiler_end_process(struct compiler *compiler);

/* Copies the request. `done` is called once, from the event loop and never from in here, and the
 * compilation is gone by then. Null on failure, with UNSUPPORTED in a build with no toolkit. */
struct compilation *compiler_start(struct compiler *compiler, const struct compile_request *request,
                                   compile_callback *done, void *context, struct error *error);
/* Its callback is not called. */
void compilation_abandon(struct compilation *compilation);
