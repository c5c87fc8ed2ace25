#include "kernels/cuda/device.h"
const struct family transpose_family = {};
bool transpose_claims(const struct map_step *) { return false; }
