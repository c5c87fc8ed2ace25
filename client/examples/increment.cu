// A whole CUDA program, which nvcc builds as it is. gpuops takes the kernel and never runs main.
//   gpuopsctl launch increment.cu increment --grid 1 --block 32 inout:1,2,3=- 3
#include <stdio.h>

__global__ void increment(int *x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        x[i] += 1;
}

int main() {
    int host[4] = {1, 2, 3, 4}, *device;
    cudaMalloc(&device, sizeof host);
    cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);
    increment<<<1, 32>>>(device, 4);
    cudaError_t status = cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost);
    printf("%s: %d %d %d %d\n", cudaGetErrorString(status), host[0], host[1], host[2], host[3]);
    cudaFree(device);
    return status != cudaSuccess;
}
