#include "kernels/cuda/device.h"
const struct family sort_family = {};
