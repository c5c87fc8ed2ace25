#include "kernels/cuda/device.h"
const struct family scan_family = {};
