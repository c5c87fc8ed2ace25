// Where a thread of a 2-D grid stands in a row-major matrix.
#pragma once

struct cell {
    int row, column;
};

__device__ inline cell this_cell() {
    return {(int)(blockIdx.y * blockDim.y + threadIdx.y),
            (int)(blockIdx.x * blockDim.x + threadIdx.x)};
}
