#include "kernels/cuda/device.h"
const struct family gather_family = {};
