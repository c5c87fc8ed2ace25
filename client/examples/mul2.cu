// Doubles n ints in place.
//   gpuopsctl launch mul2.cu mul2 --grid 1 --block 32 inout:1,2,3=- 3
__global__ void mul2(int *x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        x[i] *= 2;
}
