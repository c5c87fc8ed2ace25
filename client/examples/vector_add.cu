// c = a + b, for any length on any grid.
//   gpuopsctl launch vector_add.cu vector_add --grid 1 --block 32 in:1,2 in:10,20 out:f32:2=- 2
#include <cuda_runtime.h>

extern "C" __global__ void vector_add(const float *a, const float *b, float *c, size_t n) {
    size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += stride)
        c[i] = a[i] + b[i];
}
