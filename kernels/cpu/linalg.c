/* Linear algebra, by the LAPACK in OpenBLAS. A unit is a matrix. */
#include "kernels/linalg.h"

#include "kernels/cpu/family.h"

#include <string.h>

enum {
    /* What LAPACK's blocked routines want for each row or column, beyond their least workspace. */
    BLOCK = 64,
};

/* OpenBLAS installs no header for these. Fortran takes every argument by address, and then the
 * length of each string. */
typedef const int *in;
typedef void getrf_routine(in m, in n, void *a, in lda, int *pivots, int *info);
typedef void getrs_routine(const char *trans, in n, in nrhs, void *a, in lda, int *pivots, void *b,
                           in ldb, int *info, size_t);
typedef void potrf_routine(const char *uplo, in n, void *a, in lda, int *info, size_t);
typedef void geqrf_routine(in m, in n, void *a, in lda, void *tau, void *work, in lwork, int *info);
typedef void orgqr_routine(in m, in n, in k, void *a, in lda, void *tau, void *work, in lwork,
                           int *info);
typedef void syevd_routine(const char *jobz, const char *uplo, in n, void *a, in lda, void *w,
                           void *work, in lwork, int *iwork, in liwork, int *info, size_t, size_t);
typedef void heevd_routine(const char *jobz, const char *uplo, in n, void *a, in lda, void *w,
                           void *work, in lwork, void *rwork, in lrwork, int *iwork, in liwork,
                           int *info, size_t, size_t);
typedef void real_gesdd_routine(const char *jobz, in m, in n, void *a, in lda, void *s, void *u,
                                in ldu, void *vt, in ldvt, void *work, in lwork, int *iwork,
                                int *info, size_t);
typedef void complex_gesdd_routine(const char *jobz, in m, in n, void *a, in lda, void *s, void *u,
                                   in ldu, void *vt, in ldvt, void *work, in lwork, void *rwork,
                                   int *iwork, int *info, size_t);

extern getrf_routine sgetrf_, dgetrf_, cgetrf_, zgetrf_;
extern getrs_routine sgetrs_, dgetrs_, cgetrs_, zgetrs_;
extern potrf_routine spotrf_, dpotrf_, cpotrf_, zpotrf_;
extern geqrf_routine sgeqrf_, dgeqrf_, cgeqrf_, zgeqrf_;
extern orgqr_routine sorgqr_, dorgqr_, cungqr_, zungqr_;
extern syevd_routine ssyevd_, dsyevd_;
extern heevd_routine cheevd_, zheevd_;
extern real_gesdd_routine sgesdd_, dgesdd_;
extern complex_gesdd_routine cgesdd_, zgesdd_;

#define PRECISION(step, single, twice) ((step)->a.dtype == GPUOPS_F32 ? (single) : (twice))
/* These call the routine for the step's dtype, with the remaining arguments. */
#define CALL_PRECISION(step, single, twice, ...) PRECISION(step, single, twice)(__VA_ARGS__)
#define CALL(step, s, d, c, z, ...) \
    ((step)->is_complex ? PRECISION(step, c, z) : PRECISION(step, s, d))(__VA_ARGS__)

/* A unit's memory: a copy of the matrix, which every routine overwrites, and its work arrays. */
struct memory {
    void *a, *tau, *work, *reals;
    int *integers;
    int work_count, real_count, integer_count;
    size_t bytes;
};

static void *take(struct memory *memory, uintptr_t start, size_t bytes) {
    start += memory->bytes;
    memory->bytes += round_up(bytes, 64);
    return (void *)start;
}

/* The counts are at least those that each routine's manual page asks for. */
static struct memory lay_out(const struct linalg_step *step, uintptr_t start) {
    int64_t m = step->m, n = step->n, k = step->k, squares = step->left.dtype ? n * n : 0;
    int64_t work = 0, reals = 0, integers = 0;
    if (step->routine == LINALG_QR) {
        work = MAX(n, k) * MIN(BLOCK, m);
    } else if (step->routine == LINALG_EIGH) {
        work = 2 * squares + (BLOCK + 6) * n + 1;
        reals = 2 * squares + 5 * n + 1;
        integers = 5 * n + 3;
    } else if (step->routine == LINALG_SVD) {
        work = 4 * squares + 10 * n + m + BLOCK * (3 * n + k);
        reals = 7 * n + (squares ? MAX(5 * squares, 2 * m * n + 2 * squares) : 0);
        integers = 8 * n;
    } else {
        integers = n;
    }
    size_t element = linalg_element_bytes(step);
    struct memory memory = {
        .work_count = (int)work, .real_count = (int)reals, .integer_count = (int)integers};
    memory.a = take(&memory, start, linalg_bytes(step, LINALG_A));
    memory.tau = take(&memory, start, (size_t)MIN(m, n) * element);
    memory.work = take(&memory, start, (size_t)work * element);
    memory.reals = take(&memory, start, step->is_complex ? (size_t)reals * element / 2 : 0);
    memory.integers = take(&memory, start, (size_t)integers * sizeof(int));
    return memory;
}

/* Each of these gives LAPACK's `info`. */

static int factor_lu(const struct linalg_step *step, void **at, const struct memory *memory) {
    int n = (int)step->n, k = (int)step->k, info;
    CALL(step, sgetrf_, dgetrf_, cgetrf_, zgetrf_, &n, &n, memory->a, &n, memory->integers, &info);
    memcpy(at[LINALG_LEFT], at[LINALG_B] ? at[LINALG_B] : memory->a,
           linalg_bytes(step, LINALG_LEFT));
    for (int i = 0; at[LINALG_PIVOTS] && i < n; i++)
        ((int64_t *)at[LINALG_PIVOTS])[i] = memory->integers[i];
    if (at[LINALG_B] && !info)
        CALL(step, sgetrs_, dgetrs_, cgetrs_, zgetrs_, "N", &n, &k, memory->a, &n, memory->integers,
             at[LINALG_LEFT], &n, &info, 1);
    return info;
}

static int factor_cholesky(const struct linalg_step *step, void **at, const struct memory *memory) {
    int n = (int)step->n, info;
    CALL(step, spotrf_, dpotrf_, cpotrf_, zpotrf_, "L", &n, memory->a, &n, &info, 1);
    memcpy(at[LINALG_LEFT], memory->a, linalg_bytes(step, LINALG_LEFT));
    return info;
}

static int factor_qr(const struct linalg_step *step, void **at, const struct memory *memory) {
    int m = (int)step->m, n = (int)step->n, k = (int)step->k, reflectors = MIN(m, n), info;
    CALL(step, sgeqrf_, dgeqrf_, cgeqrf_, zgeqrf_, &m, &n, memory->a, &m, memory->tau, memory->work,
         &memory->work_count, &info);
    memcpy(at[LINALG_RIGHT], memory->a, linalg_bytes(step, LINALG_RIGHT));
    memcpy(at[LINALG_LEFT], memory->a,
           MIN(linalg_bytes(step, LINALG_A), linalg_bytes(step, LINALG_LEFT)));
    if (!info)
        CALL(step, sorgqr_, dorgqr_, cungqr_, zungqr_, &m, &k, &reflectors, at[LINALG_LEFT], &m,
             memory->tau, memory->work, &memory->work_count, &info);
    return info;
}

static int factor_eigh(const struct linalg_step *step, void **at, const struct memory *memory) {
    const char *job = at[LINALG_LEFT] ? "V" : "N";
    int n = (int)step->n, info;
    if (step->is_complex)
        CALL_PRECISION(step, cheevd_, zheevd_, job, "L", &n, memory->a, &n, at[LINALG_VALUES],
                       memory->work, &memory->work_count, memory->reals, &memory->real_count,
                       memory->integers, &memory->integer_count, &info, 1, 1);
    else
        CALL_PRECISION(step, ssyevd_, dsyevd_, job, "L", &n, memory->a, &n, at[LINALG_VALUES],
                       memory->work, &memory->work_count, memory->integers, &memory->integer_count,
                       &info, 1, 1);
    if (at[LINALG_LEFT])
        memcpy(at[LINALG_LEFT], memory->a, linalg_bytes(step, LINALG_LEFT));
    return info;
}

static int factor_svd(const struct linalg_step *step, void **at, const struct memory *memory) {
    const char *job = !at[LINALG_LEFT] ? "N" : step->k > step->n ? "A" : "S";
    int m = (int)step->m, n = (int)step->n, info;
    if (step->is_complex)
        CALL_PRECISION(step, cgesdd_, zgesdd_, job, &m, &n, memory->a, &m, at[LINALG_VALUES],
                       at[LINALG_LEFT], &m, at[LINALG_RIGHT], &n, memory->work, &memory->work_count,
                       memory->reals, memory->integers, &info, 1);
    else
        CALL_PRECISION(step, sgesdd_, dgesdd_, job, &m, &n, memory->a, &m, at[LINALG_VALUES],
                       at[LINALG_LEFT], &m, at[LINALG_RIGHT], &n, memory->work, &memory->work_count,
                       memory->integers, &info, 1);
    return info;
}

static void factor(const struct run *run, int64_t matrix, void *space) {
    static int (*const routines[])(const struct linalg_step *, void **, const struct memory *) = {
        [LINALG_SOLVE] = factor_lu,          [LINALG_LU] = factor_lu,
        [LINALG_CHOLESKY] = factor_cholesky, [LINALG_QR] = factor_qr,
        [LINALG_EIGH] = factor_eigh,         [LINALG_SVD] = factor_svd,
    };
    const struct linalg_step *step = &run->step->linalg;
    struct memory memory = lay_out(step, (uintptr_t)space);
    void *at[LINALG_OPERAND_COUNT];
    linalg_locate(step, run->at, matrix, at);
    memcpy(memory.a, at[LINALG_A], linalg_bytes(step, LINALG_A));
    int info = routines[step->routine](step, at, &memory);
    if (info < 0)
        step_report_once(run->report, info, FAILURE_OF_LIBRARY);
    else if (info && linalg_failure(step))
        step_report_once(run->report, matrix, linalg_failure(step));
}

static void factor_in_workspace(const struct run *run, int64_t first, int64_t end,
                                void *workspace) {
    for (int64_t matrix = first; matrix < end; matrix++)
        factor(run, matrix, workspace);
}

static void factor_in_scratch(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)first, (void)end, (void)workspace;
    factor(run, run->round, run->scratch);
}

struct recipe linalg_recipe(const struct step *step) {
    const struct linalg_step *linalg = &step->linalg;
    struct recipe recipe = {0};
    size_t bytes = lay_out(linalg, 0).bytes;
    double ns =
        2000 + (double)bytes / 4 + linalg_work(linalg) / (linalg->a.dtype == GPUOPS_F32 ? 40 : 20);
    if (units_run_serially(bytes, ns)) {
        add_rounds(&recipe, factor_in_scratch, linalg->batch, 1, ns);
        recipe.scratch_bytes = bytes;
    } else {
        add_phase(&recipe, factor_in_workspace, linalg->batch, ns);
    }
    return recipe;
}
