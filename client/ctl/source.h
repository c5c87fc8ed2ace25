/* A kernel's file, with the user's own headers and the compiler's options. */
#pragma once

#include <gpuops.h>

gpuops_source source_gather(const char *path);
