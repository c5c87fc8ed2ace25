/* The module gpuops-cufft.so: STEP_FFT by cuFFT. */
#include "kernels/cuda/libraries/library.h"

#include <cufftXt.h>
#include <pthread.h>
#include <string.h>

enum {
    INPUT,
    OUTPUT,
    /* No account pays for an idle plan's tables on the device. */
    MAX_IDLE_PLANS = 16,
    MAX_IDLE_TABLE_BYTES = 128 << 20,
    LARGEST_DIRECT_FACTOR = 127,
    /* A work area holds at most so many complex values for each element, as cuFFT's manual says.
     * Tables were seen to take as many. */
    WORST_CASE = 8,
};

struct plan {
    struct fft_step key;
    cufftHandle handle;
    size_t work_bytes;
};

/* Oldest first. A plan serves one thread at a time, so it leaves the list while it is used. */
static struct plan idle[MAX_IDLE_PLANS];
static size_t idle_count;
static uint64_t idle_table_bytes;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

static bool serves(const struct plan *plan, const struct fft_step *fft) {
    const struct fft_step *key = &plan->key;
    return key->input.dtype == fft->input.dtype &&
           MAX(key->kind, FFT_INVERSE) == MAX(fft->kind, FFT_INVERSE) && key->batch == fft->batch &&
           key->rank == fft->rank &&
           !memcmp(key->lengths, fft->lengths, fft->rank * sizeof *fft->lengths);
}

static uint64_t worst_case_bytes(const struct fft_step *fft, int64_t count) {
    return (uint64_t)count * WORST_CASE * 2 * dtype_size(fft->input.dtype);
}

/* A length with a large prime factor takes Bluestein's algorithm. Other tables are a few MiB. */
static uint64_t table_bytes(const struct fft_step *fft) {
    uint64_t bytes = 0;
    for (uint32_t axis = 0; axis < fft->rank; axis++)
        if (fft_has_factor_above(fft->lengths[axis], LARGEST_DIRECT_FACTOR))
            bytes += worst_case_bytes(fft, fft->lengths[axis]);
    return bytes;
}

static struct plan remove_idle(size_t place) {
    struct plan plan = idle[place];
    idle_table_bytes -= table_bytes(&plan.key);
    memmove(idle + place, idle + place + 1, (--idle_count - place) * sizeof *idle);
    return plan;
}

/* With no embedding given, the data is dense and cuFFT ignores the strides and distances. */
static cufftResult make_plan(const struct fft_step *fft, struct plan *plan) {
    bool is_double = fft->input.dtype == GPUOPS_F64;
    cudaDataType real = is_double ? CUDA_R_64F : CUDA_R_32F,
                 pair = is_double ? CUDA_C_64F : CUDA_C_32F;
    long long lengths[FFT_MAX_RANK];
    for (uint32_t axis = 0; axis < fft->rank; axis++)
        lengths[axis] = fft->lengths[axis];
    *plan = (struct plan){.key = *fft};
    cufftResult result = cufftCreate(&plan->handle);
    if (result)
        return result;
    result = cufftSetAutoAllocation(plan->handle, 0);
    if (!result)
        result = cufftXtMakePlanMany(plan->handle, (int)fft->rank, lengths, NULL, 1, 1,
                                     fft->kind == FFT_FROM_REAL ? real : pair, NULL, 1, 1,
                                     fft->kind == FFT_TO_REAL ? real : pair, fft->batch,
                                     &plan->work_bytes, pair);
    if (result)
        cufftDestroy(plan->handle);
    return result;
}

static cufftResult take_plan(const struct fft_step *fft, struct plan *plan) {
    bool found = false;
    pthread_mutex_lock(&idle_lock);
    for (size_t place = 0; !found && place < idle_count; place++)
        if ((found = serves(&idle[place], fft)))
            *plan = remove_idle(place);
    pthread_mutex_unlock(&idle_lock);
    return found ? CUFFT_SUCCESS : make_plan(fft, plan);
}

static void give_back(const struct plan *plan) {
    uint64_t bytes = table_bytes(&plan->key);
    if (bytes > MAX_IDLE_TABLE_BYTES) {
        cufftDestroy(plan->handle);
        return;
    }
    pthread_mutex_lock(&idle_lock);
    while (idle_count == MAX_IDLE_PLANS || idle_table_bytes + bytes > MAX_IDLE_TABLE_BYTES) {
        cufftHandle oldest = remove_idle(0).handle;
        pthread_mutex_unlock(&idle_lock);
        cufftDestroy(oldest);
        pthread_mutex_lock(&idle_lock);
    }
    idle[idle_count++] = *plan;
    idle_table_bytes += bytes;
    pthread_mutex_unlock(&idle_lock);
}

/* A transform to real values overwrites its input, so it gets a copy, first in the scratch. */
static uint64_t copied_bytes(const struct fft_step *fft) {
    uint64_t values = (uint64_t)(fft->batch * fft_count(fft, true));
    return fft->kind == FFT_TO_REAL ? 2 * values * dtype_size(fft->input.dtype) : 0;
}

static uint64_t work_offset(const struct fft_step *fft) {
    return round_up(copied_bytes(fft), LIBRARY_ALIGNMENT);
}

/* cuFFT allocates the tables itself, and the job pays for them by as much more scratch. A plan with
 * large ones is not made before that. */
static bool measure(const struct step *step, uint64_t *scratch_bytes, struct error *error) {
    const struct fft_step *fft = &step->fft;
    uint64_t tables = table_bytes(fft);
    *scratch_bytes = work_offset(fft) + tables;
    if (tables > MAX_IDLE_TABLE_BYTES) {
        *scratch_bytes += worst_case_bytes(fft, fft->batch * fft_count(fft, false));
        return true;
    }
    struct plan plan;
    cufftResult result = take_plan(fft, &plan);
    if (result)
        return fail(error, result == CUFFT_ALLOC_FAILED ? GPUOPS_NO_MEMORY : GPUOPS_UNSUPPORTED,
                    "cuFFT cannot plan this transform: status %d", result);
    /* A work area is always set, so it has an address even if it is not needed. */
    *scratch_bytes += MAX(plan.work_bytes, LIBRARY_ALIGNMENT);
    give_back(&plan);
    return true;
}

static cufftResult execute(const struct library_call *call, const struct plan *plan) {
    const struct fft_step *fft = &call->step->fft;
    void *input = call->at[INPUT];
    if (work_offset(fft) + plan->work_bytes > call->scratch_bytes)
        return CUFFT_NO_WORKSPACE;
    if (copied_bytes(fft)) {
        if (cuMemcpyDtoDAsync(call->scratch, (uintptr_t)input, copied_bytes(fft), call->stream))
            return CUFFT_EXEC_FAILED;
        input = (void *)(uintptr_t)call->scratch;
    }
    bool is_inverse = fft->kind == FFT_INVERSE || fft->kind == FFT_TO_REAL;
    cufftResult result = cufftSetStream(plan->handle, call->stream);
    if (!result)
        result =
            cufftSetWorkArea(plan->handle, (void *)(uintptr_t)(call->scratch + work_offset(fft)));
    if (!result)
        result = cufftXtExec(plan->handle, input, call->at[OUTPUT],
                             is_inverse ? CUFFT_INVERSE : CUFFT_FORWARD);
    return result;
}

static void run(const struct library_call *call) {
    struct plan plan;
    cufftResult result = take_plan(&call->step->fft, &plan);
    if (!result) {
        result = execute(call, &plan);
        /* Another thread may destroy an idle plan. The backend meets a failure of this again. */
        cuStreamSynchronize(call->stream);
        give_back(&plan);
    }
    if (result)
        step_report_once(call->report, result,
                         result == CUFFT_ALLOC_FAILED ? FAILURE_NO_MEMORY : FAILURE_OF_LIBRARY);
}

__attribute__((visibility("default"))) const struct library_ops gpuops_library = {measure, run};
