#include "kernels/cuda/device.h"
const struct family topk_family = {};
