#include "kernels/cuda/device.h"
const struct family softmax_family = {};
