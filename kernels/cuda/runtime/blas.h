/* Float matrix products through cuBLASLt, accumulated in f32 or wider and never in TF32. */
#pragma once

#include "kernels/cuda/runtime/device.h"

#ifdef __cplusplus
extern "C" {
#endif

struct blas_matrix {
    const void *start;
    bool transposed;
    int64_t lead, batch_stride; /* as in struct matrix */
};

/* Lengths and leads are at most INT32_MAX. */
struct blas_product {
    gpuops_dtype dtype, output_dtype; /* the same, or f32 from a 16-bit float */
    struct blas_matrix a, b, output;
    int64_t batch, m, n, k;
    bool adds;        /* to what the output holds */
    const void *bias; /* null, or n elements of the output's dtype to add to each row */
    void *workspace;
    size_t workspace_bytes;
};

/* A cublasLtMatmulAlgo_t. */
struct blas_algorithm {
    uint64_t data[8];
};

enum {
    BLAS_WORKSPACE_BYTES = 32 << 20
};

bool blas_open(struct cuda_backend *cuda, struct error *error);
void blas_close(struct cuda_backend *cuda);
/* Any thread may call this. The choice also serves a product that differs in `adds`, or whose
 * matrices start a multiple of 16 bytes or of their batch stride further on. */
bool blas_choose(const struct cuda_backend *cuda, const struct blas_product *product,
                 struct blas_algorithm *algorithm, struct error *error);
/* Around blas_multiply. It fails while another thread chooses, which may hold the library's own
 * lock for milliseconds. */
bool blas_try_lock(void);
void blas_unlock(void);
bool blas_multiply(const struct blas_product *product, const struct blas_algorithm *algorithm,
                   cudaStream_t stream, struct error *error);

#ifdef __cplusplus
}
#endif
