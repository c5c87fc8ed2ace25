#include "kernels/cuda/device.h"
const struct family nonzero_family = {};
