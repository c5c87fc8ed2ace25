/* Works out which kernels and variables an image has, and what they take. */
#pragma once

#include "proto/error.h"

#include <compile.pb-c.h>

/* A probe is added to CUDA C where a name alone is not enough. Its variable points to the kernel,
 * which instantiates a template, and its own kernel has that kernel's type in its mangled name. */
#define PROBE_VARIABLE "gpuops_probe_address"
#define PROBE_KERNEL "gpuops_probe_type"

/* Blanks the probe's variable, and gives the symbol that it pointed to. Null if there is none. */
char *take_probe(char *ptx);

/* Sets the signature of an outcome whose image is a cubin. `probed` and `ptx` may be null. */
bool describe_kernel(const char *name, const char *probed, const char *ptx,
                     Gpuops__Outcome *outcome, struct error *error);
/* Likewise for all of its kernels. */
bool describe_module(const char *ptx, Gpuops__Outcome *outcome, struct error *error);

/* PTX declares every array as bytes, and the name of an extern "C" kernel has no types. So those
 * take a second compilation, with these lines after the source. Null if there is nothing to learn.
 */
char *type_probe(const Gpuops__Signature *signature, bool with_kernels);
void apply_variable_probe(Gpuops__Signature *signature, const char *ptx);
/* False if the signature is one kernel's, and its types are still unknown. */
bool apply_kernel_probe(Gpuops__Signature *signature, const char *ptx);
