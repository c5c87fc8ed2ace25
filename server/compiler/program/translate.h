/* Carries out a request, with NVRTC, nvcc and ptxas. */
#pragma once

#include "proto/error.h"

#include <compile.pb-c.h>

/* Works in the current folder. It sets the outcome's log on failure too. It frees nothing, since
 * its process ends right afterwards.
 *
 * `shared` is what an earlier request for another kernel of the source left in it, and is filled in
 * if it is empty. *compiled says whether any compiler had to run. */
bool translate(const Gpuops__CompileRequest *request, Gpuops__Translation *shared,
               Gpuops__Outcome *outcome, bool *compiled, struct error *error);
