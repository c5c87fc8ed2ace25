// The running sums of n ints, in three kernels with blocks of BLOCK threads. scan.py runs them.
#define BLOCK 256

// The sum of this thread's value and those before it. Every thread of the block must call it.
__device__ int scan_in_block(int value, int *total) {
    __shared__ int sums[BLOCK];
    unsigned me = threadIdx.x;
    sums[me] = value;
    __syncthreads();
    for (unsigned distance = 1; distance < BLOCK; distance *= 2) {
        if (me >= distance)
            value += sums[me - distance];
        __syncthreads();
        sums[me] = value;
        __syncthreads();
    }
    *total = sums[BLOCK - 1];
    __syncthreads();
    return value;
}

// Scans each block's part alone, and notes its total.
__global__ void scan_blocks(const int *x, int *sums, int *totals, unsigned n) {
    unsigned i = blockIdx.x * BLOCK + threadIdx.x;
    int total, sum = scan_in_block(i < n ? x[i] : 0, &total);
    if (i < n)
        sums[i] = sum;
    if (threadIdx.x == 0)
        totals[blockIdx.x] = total;
}

// One block scans all the totals, in place.
__global__ void scan_totals(int *totals, unsigned count) {
    int carry = 0;
    for (unsigned start = 0; start < count; start += BLOCK) {
        unsigned i = start + threadIdx.x;
        int total, sum = scan_in_block(i < count ? totals[i] : 0, &total);
        if (i < count)
            totals[i] = carry + sum;
        carry += total;
    }
}

__global__ void add_totals(int *sums, const int *totals, unsigned n) {
    unsigned i = blockIdx.x * BLOCK + threadIdx.x;
    if (blockIdx.x > 0 && i < n)
        sums[i] += totals[blockIdx.x - 1];
}
