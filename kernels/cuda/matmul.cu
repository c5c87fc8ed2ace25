#include "kernels/cuda/device.h"
const struct family matmul_family = {};
