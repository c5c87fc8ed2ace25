// A separable convolution in two passes, which share their weights. Past its edges the image is 0.
// convolution.py runs it.
#define RADIUS 2

__constant__ float weights[2 * RADIUS + 1];

// Along a line of `length` elements that are `stride` apart, for the one at `position`.
__device__ float convolve(const float *element, int position, int length, int stride) {
    float sum = 0;
    for (int offset = -RADIUS; offset <= RADIUS; offset++)
        if (position + offset >= 0 && position + offset < length)
            sum += weights[RADIUS - offset] * element[(long long)offset * stride];
    return sum;
}

__global__ void convolve_rows(const float *image, float *result, int rows, int columns) {
    int row = (int)(blockIdx.y * blockDim.y + threadIdx.y);
    int column = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    size_t i = (size_t)row * columns + column;
    if (row < rows && column < columns)
        result[i] = convolve(image + i, column, columns, 1);
}

__global__ void convolve_columns(const float *image, float *result, int rows, int columns) {
    int row = (int)(blockIdx.y * blockDim.y + threadIdx.y);
    int column = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    size_t i = (size_t)row * columns + column;
    if (row < rows && column < columns)
        result[i] = convolve(image + i, row, rows, columns);
}
