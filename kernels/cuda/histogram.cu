#include "kernels/cuda/device.h"
const struct family histogram_family = {};
