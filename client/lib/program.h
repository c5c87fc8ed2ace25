/* Expressions, kernels and modules. A program keeps its source, to give it to a restarted daemon.
 */
#pragma once

#include "client/lib/connection.h"

struct gpuops_program {
    struct link link;
    gpuops_connection *connection;
    size_t references; /* the caller's or the list of recent texts', and one for each job */
    uint64_t handle, epoch;
    Gpuops__Request *source;      /* Prepare or LoadKernel */
    Gpuops__Reply *description;   /* the first reply to it; null until then */
    uint32_t rooms[MAX_RESULTS];  /* what each result is expected to need */
    gpuops_program *module;       /* held: the one that a kernel was taken from, or null */
    gpuops_module_info *contents; /* of a module; it points into `description` */
};

/* A module is a program that has variables to set and read, and no kernel to run. */
struct gpuops_module {
    gpuops_program program;
};

static inline bool program_is_kernel(const gpuops_program *program) {
    return program->source->kind_case == GPUOPS__REQUEST__KIND_LOAD_KERNEL;
}

/* The request that has a kernel's source. */
static inline const Gpuops__LoadKernel *program_origin(const gpuops_program *kernel) {
    return (kernel->module ? kernel->module : kernel)->source->load_kernel;
}

/* These give null, and set the connection's error, when out of memory. */
gpuops_program *program_new(gpuops_connection *connection, const Gpuops__Request *source);
gpuops_program *program_new_expression(gpuops_connection *connection, const char *expression);
/* Borrowed until the next such call. */
gpuops_program *program_for_text(gpuops_connection *connection, const char *expression);
/* Takes the first reply to its source, unless it is out of memory. */
bool program_describe(gpuops_program *program, Gpuops__Reply *reply);
void program_drop(gpuops_program *program);
/* Leaves its module alone. */
void program_destroy(gpuops_program *program);
