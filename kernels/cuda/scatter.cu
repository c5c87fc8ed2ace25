#include "kernels/cuda/device.h"
const struct family scatter_family = {};
