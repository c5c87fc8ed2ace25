/* Carries out a request, with NVRTC, nvcc and ptxas. */
#pragma once

#include "proto/error.h"

#include <compile.pb-c.h>

/* Works in the current folder. It sets the outcome's log on failure too. It frees nothing, since
 * its process ends right afterwards. */
bool translate(const Gpuops__CompileRequest *request, Gpuops__Outcome *outcome,
               struct error *error);
