/* Borrowed slabs, mapped into this process. Nothing here needs the GIL. */
#pragma once

#include "proto/error.h"

struct mapping;

/* The number that CUDA gives the GPU in this process. This loads the driver. */
bool cuda_ordinal(const char *uuid, int *ordinal, struct error *error);

/* Takes the loan, also when it fails. Loans of the same slabs of one daemon share a mapping. */
struct mapping *mapping_open(const char *daemon, gpuops_loan *loan, struct error *error);
void mapping_drop(struct mapping *mapping);
char *mapping_address(const struct mapping *mapping);
/* -1 for host memory. */
int mapping_ordinal(const struct mapping *mapping);
