/* The module gpuops-cusolver.so: STEP_LINALG by cuSOLVER, a matrix at a time. */
#include "kernels/cuda/libraries/library.h"
#include "kernels/linalg.h"

#include <cusolverDn.h>
#include <pthread.h>

/* A handle serves one thread at a time. Neither is ever destroyed. */
struct solver {
    cusolverDnHandle_t handle;
    cusolverDnParams_t options;
};
static struct solver for_measuring, for_running;
static pthread_mutex_t measuring_lock = PTHREAD_MUTEX_INITIALIZER;

/* The arguments of a routine. Those from `a` to `work` are in the scratch. */
struct arguments {
    const struct linalg_step *step;
    cusolverDnHandle_t handle;
    cusolverDnParams_t options;
    CUstream stream;
    cudaDataType type, real_type;
    void *at[LINALG_OPERAND_COUNT];
    void *a, *tau, *work;
    int64_t *pivots;
    int *info;
    void *host_work;
    size_t work_bytes, host_work_bytes;
    uint64_t scratch_bytes;
};

static cusolverStatus_t open_solver(struct solver *solver) {
    cusolverDnHandle_t handle = solver->handle;
    cusolverStatus_t status = handle ? CUSOLVER_STATUS_SUCCESS : cusolverDnCreate(&handle);
    if (status)
        return status;
    solver->handle = handle;
    return solver->options ? CUSOLVER_STATUS_SUCCESS : cusolverDnCreateParams(&solver->options);
}

static cusolverEigMode_t eigh_job(const struct linalg_step *step) {
    return step->left.dtype ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
}

static signed char svd_job(const struct linalg_step *step, int64_t columns) {
    return !step->left.dtype ? 'N' : columns > step->n ? 'A' : 'S';
}

/* Forming Q has no routine that takes the type as an argument. */
#define FORM_Q(it, suffix, ...)                                                       \
    ((it)->type == CUDA_R_32F   ? cusolverDnSorgqr##suffix((it)->handle, __VA_ARGS__) \
     : (it)->type == CUDA_R_64F ? cusolverDnDorgqr##suffix((it)->handle, __VA_ARGS__) \
     : (it)->type == CUDA_C_32F ? cusolverDnCungqr##suffix((it)->handle, __VA_ARGS__) \
                                : cusolverDnZungqr##suffix((it)->handle, __VA_ARGS__))

/* These calls read no matrix, so the address of `a` stands for all. */
static cusolverStatus_t measure_work(struct arguments *it) {
    const struct linalg_step *step = it->step;
    int64_t m = step->m, n = step->n;
    size_t *device = &it->work_bytes, *host = &it->host_work_bytes;
    switch (step->routine) {
    case LINALG_SOLVE:
    case LINALG_LU:
        return cusolverDnXgetrf_bufferSize(it->handle, it->options, n, n, it->type, it->a, n,
                                           it->type, device, host);
    case LINALG_CHOLESKY:
        return cusolverDnXpotrf_bufferSize(it->handle, it->options, CUBLAS_FILL_MODE_LOWER, n,
                                           it->type, it->a, n, it->type, device, host);
    case LINALG_EIGH:
        return cusolverDnXsyevd_bufferSize(it->handle, it->options, eigh_job(step),
                                           CUBLAS_FILL_MODE_LOWER, n, it->type, it->a, n,
                                           it->real_type, it->a, it->type, device, host);
    case LINALG_SVD:
        return cusolverDnXgesvd_bufferSize(it->handle, it->options, svd_job(step, step->k),
                                           svd_job(step, n), m, n, it->type, it->a, m,
                                           it->real_type, it->a, it->type, it->a, m, it->type,
                                           it->a, n, it->type, device, host);
    default: {
        int elements = 0;
        cusolverStatus_t status =
            cusolverDnXgeqrf_bufferSize(it->handle, it->options, m, n, it->type, it->a, m, it->type,
                                        it->tau, it->type, device, host);
        if (!status)
            status = FORM_Q(it, _bufferSize, (int)m, (int)step->k, (int)MIN(m, n), it->a, (int)m,
                            it->tau, &elements);
        *device = MAX(*device, (size_t)elements * linalg_element_bytes(step));
        return status;
    }
    }
}

static void *take(struct arguments *it, uint64_t scratch, size_t bytes) {
    scratch += it->scratch_bytes;
    it->scratch_bytes += round_up(bytes + 1, LIBRARY_ALIGNMENT);
    return (void *)(uintptr_t)scratch;
}

static cusolverStatus_t lay_out(struct arguments *it, struct solver *solver,
                                const struct linalg_step *step, uint64_t scratch) {
    bool is_double = step->a.dtype == GPUOPS_F64;
    cusolverStatus_t status = open_solver(solver);
    *it = (struct arguments){step, solver->handle, solver->options,
                             .real_type = is_double ? CUDA_R_64F : CUDA_R_32F};
    it->type = !step->is_complex ? it->real_type : is_double ? CUDA_C_64F : CUDA_C_32F;
    it->a = take(it, scratch, linalg_bytes(step, LINALG_A));
    it->tau = take(it, scratch, (size_t)MIN(step->m, step->n) * linalg_element_bytes(step));
    it->pivots = take(it, scratch, (size_t)MIN(step->m, step->n) * sizeof *it->pivots);
    it->info = take(it, scratch, sizeof *it->info);
    if (!status)
        status = measure_work(it);
    it->work = take(it, scratch, it->work_bytes);
    return status;
}

static bool measure(const struct step *step, uint64_t *scratch_bytes, struct error *error) {
    struct arguments it;
    pthread_mutex_lock(&measuring_lock);
    cusolverStatus_t status = lay_out(&it, &for_measuring, &step->linalg, LIBRARY_ALIGNMENT);
    pthread_mutex_unlock(&measuring_lock);
    *scratch_bytes = it.scratch_bytes;
    return !status ||
           fail(error,
                status == CUSOLVER_STATUS_ALLOC_FAILED ? GPUOPS_NO_MEMORY : GPUOPS_UNSUPPORTED,
                "cuSOLVER cannot plan this factorisation: status %d", status);
}

static cusolverStatus_t from_driver(CUresult result) {
    return result ? CUSOLVER_STATUS_EXECUTION_FAILED : CUSOLVER_STATUS_SUCCESS;
}

/* To an operand that may be absent. */
static cusolverStatus_t copy(const struct arguments *it, void *to, const void *from, size_t bytes) {
    return from_driver(to ? cuMemcpyDtoDAsync((uintptr_t)to, (uintptr_t)from, bytes, it->stream)
                          : CUDA_SUCCESS);
}

static cusolverStatus_t clear(const struct arguments *it, void *memory, size_t bytes) {
    return from_driver(cuMemsetD8Async((uintptr_t)memory, 0, bytes, it->stream));
}

/* A copy to pageable memory can block other threads' calls while it waits, so the wait is first. */
static cusolverStatus_t read_info(const struct arguments *it, int *info) {
    CUresult result = cuStreamSynchronize(it->stream);
    if (!result)
        result = cuMemcpyDtoHAsync(info, (uintptr_t)it->info, sizeof *info, it->stream);
    return from_driver(result ? result : cuStreamSynchronize(it->stream));
}

/* Factors the copy of the matrix, in place. */
static cusolverStatus_t factor(const struct arguments *it) {
    const struct linalg_step *step = it->step;
    int64_t m = step->m, n = step->n;
#define WORK it->work, it->work_bytes, it->host_work, it->host_work_bytes, it->info
    switch (step->routine) {
    case LINALG_SOLVE:
    case LINALG_LU:
        return cusolverDnXgetrf(it->handle, it->options, n, n, it->type, it->a, n, it->pivots,
                                it->type, WORK);
    case LINALG_CHOLESKY:
        return cusolverDnXpotrf(it->handle, it->options, CUBLAS_FILL_MODE_LOWER, n, it->type, it->a,
                                n, it->type, WORK);
    case LINALG_EIGH:
        return cusolverDnXsyevd(it->handle, it->options, eigh_job(step), CUBLAS_FILL_MODE_LOWER, n,
                                it->type, it->a, n, it->real_type, it->at[LINALG_VALUES], it->type,
                                WORK);
    case LINALG_SVD:
        return cusolverDnXgesvd(it->handle, it->options, svd_job(step, step->k), svd_job(step, n),
                                m, n, it->type, it->a, m, it->real_type, it->at[LINALG_VALUES],
                                it->type, it->at[LINALG_LEFT], m, it->type, it->at[LINALG_RIGHT], n,
                                it->type, WORK);
    default:
        return cusolverDnXgeqrf(it->handle, it->options, m, n, it->type, it->a, m, it->type,
                                it->tau, it->type, WORK);
    }
#undef WORK
}

static cusolverStatus_t solve(const struct arguments *it) {
    int64_t n = it->step->n;
    void *x = it->at[LINALG_LEFT];
    cusolverStatus_t status = copy(it, x, it->at[LINALG_B], linalg_bytes(it->step, LINALG_LEFT));
    return status ? status
                  : cusolverDnXgetrs(it->handle, it->options, CUBLAS_OP_N, n, it->step->k, it->type,
                                     it->a, n, it->pivots, it->type, x, n, it->info);
}

static cusolverStatus_t form_q(const struct arguments *it) {
    const struct linalg_step *step = it->step;
    size_t a_bytes = linalg_bytes(step, LINALG_A), q_bytes = linalg_bytes(step, LINALG_LEFT);
    int m = (int)step->m,
        elements = (int)MIN(it->work_bytes / linalg_element_bytes(step), INT32_MAX);
    void *q = it->at[LINALG_LEFT];
    cusolverStatus_t status = copy(it, it->at[LINALG_RIGHT], it->a, a_bytes);
    if (!status)
        status = clear(it, q, q_bytes);
    if (!status)
        status = copy(it, q, it->a, MIN(a_bytes, q_bytes));
    return status ? status
                  : FORM_Q(it, , m, (int)step->k, (int)MIN(m, step->n), q, m, it->tau, it->work,
                           elements, it->info);
}

/* Makes the outputs that `factor` does not write itself. */
static cusolverStatus_t finish(const struct arguments *it) {
    const struct linalg_step *step = it->step;
    if (step->routine == LINALG_SVD)
        return CUSOLVER_STATUS_SUCCESS;
    if (step->routine == LINALG_SOLVE)
        return solve(it);
    if (step->routine == LINALG_QR)
        return form_q(it);
    cusolverStatus_t status = copy(it, it->at[LINALG_LEFT], it->a, linalg_bytes(step, LINALG_A));
    return status ? status
                  : copy(it, it->at[LINALG_PIVOTS], it->pivots, linalg_bytes(step, LINALG_PIVOTS));
}

static cusolverStatus_t run_matrix(struct arguments *it, const struct library_call *call,
                                   int64_t matrix) {
    const struct linalg_step *step = it->step;
    int info = 0;
    linalg_locate(step, call->at, matrix, it->at);
    cusolverStatus_t status = copy(it, it->a, it->at[LINALG_A], linalg_bytes(step, LINALG_A));
    if (!status)
        status = clear(it, it->info, sizeof *it->info);
    if (!status)
        status = factor(it);
    if (!status)
        status = read_info(it, &info);
    if (info < 0)
        return CUSOLVER_STATUS_INVALID_VALUE;
    if (info && linalg_failure(step))
        step_report_once(call->report, matrix, linalg_failure(step));
    return status ? status : finish(it);
}

static void run(const struct library_call *call) {
    struct arguments it;
    cusolverStatus_t status = lay_out(&it, &for_running, &call->step->linalg, call->scratch);
    it.stream = call->stream;
    if (!status && it.scratch_bytes > call->scratch_bytes)
        status = CUSOLVER_STATUS_INTERNAL_ERROR;
    if (!status && it.host_work_bytes && !(it.host_work = malloc(it.host_work_bytes)))
        status = CUSOLVER_STATUS_ALLOC_FAILED;
    if (!status)
        status = cusolverDnSetStream(it.handle, call->stream);
    for (uint64_t i = 0; !status && i < call->units.count; i++)
        status = run_matrix(&it, call, (int64_t)(call->units.first + i));
    /* The backend meets a failure of this again. */
    cuStreamSynchronize(call->stream);
    free(it.host_work);
    if (status)
        step_report_once(call->report, status,
                         status == CUSOLVER_STATUS_ALLOC_FAILED ? FAILURE_NO_MEMORY
                                                                : FAILURE_OF_LIBRARY);
}

__attribute__((visibility("default"))) const struct library_ops gpuops_library = {measure, run};
