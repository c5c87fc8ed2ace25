/* cuBLASLt is column-major, so it is asked for the transposed product, b' @ a'. */
#include "kernels/cuda/runtime/blas.h"

#include <cublasLt.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum {
    MAX_ALIGNMENT = 16, /* all that is known of a buffer's address at prepare */
    WARM_UP_SIDE = 4096,
    YIELD_NS = 200000,
};

_Static_assert(sizeof(struct blas_algorithm) == sizeof(cublasLtMatmulAlgo_t), "holds one");

static cublasLtHandle_t library;
static pthread_t unpacker;
static bool has_unpacker;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_lock_wanted;
/* Taken first by those that choose, so that none takes the lock during another's pause. */
static pthread_mutex_t choosers_lock = PTHREAD_MUTEX_INITIALIZER;

struct description {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, output;
};

static bool blas_ok(cublasStatus_t status, const char *action, struct error *error) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return true;
    return fail(error,
                status == CUBLAS_STATUS_ALLOC_FAILED    ? GPUOPS_NO_MEMORY
                : status == CUBLAS_STATUS_NOT_SUPPORTED ? GPUOPS_UNSUPPORTED
                                                        : GPUOPS_DEVICE_FAILED,
                "cannot %s: cuBLASLt says %s", action, cublasLtGetStatusString(status));
}

static cudaDataType type_of(gpuops_dtype dtype) {
    static const cudaDataType types[DTYPE_END] = {[GPUOPS_F16] = CUDA_R_16F,
                                                  [GPUOPS_BF16] = CUDA_R_16BF,
                                                  [GPUOPS_F32] = CUDA_R_32F,
                                                  [GPUOPS_F64] = CUDA_R_64F};
    return types[dtype];
}

static cublasStatus_t describe_matrix(cublasLtMatrixLayout_t layout,
                                      const struct blas_matrix *matrix, gpuops_dtype dtype,
                                      int32_t batch, int64_t rows, int64_t columns) {
    int64_t lines = matrix->transposed ? columns : rows;
    int64_t line_length = matrix->transposed ? rows : columns;
    /* A lone line's lead means nothing, but the library checks it. */
    cublasStatus_t status = cublasLtMatrixLayoutInit(layout, type_of(dtype), line_length, lines,
                                                     lines > 1 ? matrix->lead : line_length);
    if (status || batch == 1)
        return status;
    status = cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                              sizeof batch);
    if (status)
        return status;
    return cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                            &matrix->batch_stride, sizeof matrix->batch_stride);
}

static cublasStatus_t describe_bias(cublasLtMatmulDesc_t operation, const void *bias) {
    const uint32_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    cublasStatus_t status = cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                                                           &epilogue, sizeof epilogue);
    return status ? status
                  : cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                                   &bias, sizeof bias);
}

static cublasStatus_t describe(const struct blas_product *product, struct description *it) {
    bool is_f64 = product->dtype == GPUOPS_F64;
    int32_t first = product->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    int32_t second = product->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    int32_t batch = (int32_t)product->batch;
    cublasStatus_t status =
        cublasLtMatmulDescInit(&it->operation, is_f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                               is_f64 ? CUDA_R_64F : CUDA_R_32F);
    if (!status)
        status = cublasLtMatmulDescSetAttribute(&it->operation, CUBLASLT_MATMUL_DESC_TRANSA, &first,
                                                sizeof first);
    if (!status)
        status = cublasLtMatmulDescSetAttribute(&it->operation, CUBLASLT_MATMUL_DESC_TRANSB,
                                                &second, sizeof second);
    if (!status && product->bias)
        status = describe_bias(&it->operation, product->bias);
    if (!status)
        status =
            describe_matrix(&it->a, &product->a, product->dtype, batch, product->m, product->k);
    if (!status)
        status =
            describe_matrix(&it->b, &product->b, product->dtype, batch, product->k, product->n);
    if (!status)
        status = describe_matrix(&it->output, &product->output, product->output_dtype, batch,
                                 product->m, product->n);
    return status;
}

static uint32_t alignment_of(const struct blas_matrix *matrix, gpuops_dtype dtype) {
    uint64_t step = matrix->batch_stride * dtype_size(dtype);
    uint64_t bits = (uintptr_t)matrix->start | step | MAX_ALIGNMENT;
    return (uint32_t)(bits & -bits);
}

static cublasStatus_t choose(const struct blas_product *product, struct description *it,
                             cublasLtMatmulHeuristicResult_t *choice) {
    uint32_t output = alignment_of(&product->output, product->output_dtype);
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } limits[] = {
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(&product->b, product->dtype)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(&product->a, product->dtype)},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, output},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output},
        /* The other schemes round partial sums to the output's dtype. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
    };
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasStatus_t status = cublasLtMatmulPreferenceInit(&preference);
    if (!status)
        status = cublasLtMatmulPreferenceSetAttribute(
            &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &product->workspace_bytes,
            sizeof product->workspace_bytes);
    for (size_t i = 0; !status && i < COUNT_OF(limits); i++)
        status = cublasLtMatmulPreferenceSetAttribute(&preference, limits[i].name, &limits[i].value,
                                                      sizeof limits[i].value);
    /* The library takes the bias's alignment from its address. */
    if (!status && product->bias)
        status = describe_bias(&it->operation, (void *)((uintptr_t)product->bias | MAX_ALIGNMENT));
    int found = 0;
    if (!status)
        status =
            cublasLtMatmulAlgoGetHeuristic(library, &it->operation, &it->b, &it->a, &it->output,
                                           &it->output, &preference, 1, choice, &found);
    return status || found ? status : CUBLAS_STATUS_NOT_SUPPORTED;
}

static cublasStatus_t start(const struct blas_product *product, struct description *it,
                            const cublasLtMatmulAlgo_t *algorithm, cudaStream_t stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    bool is_f64 = product->dtype == GPUOPS_F64;
    const void *alpha = is_f64 ? (const void *)&doubles[1] : &singles[1];
    const void *beta = is_f64 ? (const void *)&doubles[product->adds] : &singles[product->adds];
    void *output = (void *)product->output.start;
    return cublasLtMatmul(library, &it->operation, alpha, product->b.start, &it->b,
                          product->a.start, &it->a, beta, output, &it->output, output, &it->output,
                          algorithm, product->workspace, product->workspace_bytes, stream);
}

/* The library unpacks and loads a kernel at its first launch, which takes 5 to 100 ms. A launch
 * into a graph that is then thrown away does that here, runs nothing, and so reads none of the
 * addresses. If it fails, the first real launch does the loading, or reports the cause. */
static void load_kernel(struct blas_product product, struct description *it,
                        const cublasLtMatmulAlgo_t *algorithm) {
    const void **addresses[] = {&product.a.start, &product.b.start, &product.output.start,
                                (const void **)&product.workspace};
    for (size_t i = 0; i < COUNT_OF(addresses); i++)
        *addresses[i] = (const char *)*addresses[i] + ((i + 1) << 40);
    cudaStream_t stream;
    cudaGraph_t graph;
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess) {
        if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
            start(&product, it, algorithm, stream);
            if (cudaStreamEndCapture(stream, &graph) == cudaSuccess)
                cudaGraphDestroy(graph);
        }
        cudaStreamDestroy(stream);
    }
    cudaGetLastError();
}

bool blas_try_lock(void) {
    bool is_taken = !pthread_mutex_trylock(&lock);
    if (!is_taken)
        is_lock_wanted = true;
    return is_taken;
}

void blas_unlock(void) {
    pthread_mutex_unlock(&lock);
}

/* With a pause for those that wait to launch, or they would wait for all of a model's products. */
static void lock_for_choice(void) {
    pthread_mutex_lock(&choosers_lock);
    pthread_mutex_lock(&lock);
    if (!atomic_exchange(&is_lock_wanted, false))
        return;
    blas_unlock();
    nanosleep(&(struct timespec){.tv_nsec = YIELD_NS}, NULL);
    pthread_mutex_lock(&lock);
}

bool blas_choose(const struct cuda_backend *cuda, const struct blas_product *product,
                 struct blas_algorithm *algorithm, struct error *error) {
    struct description it;
    cublasLtMatmulHeuristicResult_t choice;
    const char *action = "plan the matrix product";
    /* The library asks for the calling thread's device. */
    if (!runtime_ok(cudaSetDevice(cuda->device), action, error) ||
        !blas_ok(describe(product, &it), action, error))
        return false;
    lock_for_choice();
    bool is_chosen = blas_ok(choose(product, &it, &choice), action, error);
    if (is_chosen) {
        load_kernel(*product, &it, &choice.algo);
        memcpy(algorithm, &choice.algo, sizeof *algorithm);
    }
    blas_unlock();
    pthread_mutex_unlock(&choosers_lock);
    return is_chosen;
}

bool blas_multiply(const struct blas_product *product, const struct blas_algorithm *algorithm,
                   cudaStream_t stream, struct error *error) {
    struct description it;
    cublasLtMatmulAlgo_t chosen;
    memcpy(&chosen, algorithm, sizeof chosen);
    const char *action = "multiply the matrices";
    return blas_ok(describe(product, &it), action, error) &&
           blas_ok(start(product, &it, &chosen, stream), action, error);
}

/* The first choice for a dtype unpacks the library's kernels, which takes over 100 ms. A thread
 * does that, so that neither the daemon's start nor a job waits for it. */
static void *unpack_kernels(void *device) {
    static const gpuops_dtype dtypes[] = {GPUOPS_F32, GPUOPS_F16, GPUOPS_BF16, GPUOPS_F64};
    const struct blas_matrix square = {.lead = WARM_UP_SIDE};
    cudaSetDevice(*(CUdevice *)device);
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        struct blas_product product = {.dtype = dtypes[i],
                                       .output_dtype = dtypes[i],
                                       .a = square,
                                       .b = square,
                                       .output = square,
                                       .batch = 1,
                                       .m = WARM_UP_SIDE,
                                       .n = WARM_UP_SIDE,
                                       .k = WARM_UP_SIDE,
                                       .workspace_bytes = BLAS_WORKSPACE_BYTES};
        struct description it;
        cublasLtMatmulHeuristicResult_t choice;
        if (!describe(&product, &it))
            choose(&product, &it, &choice);
    }
    return NULL;
}

bool blas_open(struct cuda_backend *cuda, struct error *error) {
    if (!blas_ok(cublasLtCreate(&library), "start the matrix library", error))
        return false;
    has_unpacker = !pthread_create(&unpacker, NULL, unpack_kernels, &cuda->device);
    return true;
}

void blas_close(struct cuda_backend *cuda) {
    (void)cuda;
    if (has_unpacker)
        pthread_join(unpacker, NULL);
    if (library)
        cublasLtDestroy(library);
    has_unpacker = false;
    library = NULL;
}
