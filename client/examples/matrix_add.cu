// c = a + b on a 2-D grid. gpuopsctl finds the header and sends it along.
//   gpuopsctl launch matrix_add.cu matrix_add --grid 2,2 --block 16,16
//       in:a.npy in:b.npy out:f32:32x32=c.npy 32 32
#include "matrix.h"

__global__ void matrix_add(const float *a, const float *b, float *c, int rows, int columns) {
    cell at = this_cell();
    if (at.row < rows && at.column < columns) {
        size_t i = (size_t)at.row * columns + at.column;
        c[i] = a[i] + b[i];
    }
}
