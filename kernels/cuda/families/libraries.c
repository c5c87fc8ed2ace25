/* FFTs and linear algebra: estimates their steps, and hands them to the modules in libraries/. */
#include "kernels/cuda/runtime/library_queue.h"
#include "kernels/linalg.h"

#include <math.h>

struct library_prepared {
    struct cuda_prepared base;
    const struct library_ops *library;
    uint64_t units;
};

static bool prepare_calls(struct prepared *prepared, const char *module, uint64_t units,
                          double unit_ns, struct error *error) {
    struct library_prepared *self = (struct library_prepared *)prepared;
    self->units = units;
    prepared->estimate_ns = (uint64_t)MIN((double)units * unit_ns, 1e18) + 1;
    return check_library_call(unit_ns, error) &&
           (self->library = module_symbol(module, "gpuops_library", error)) &&
           self->library->measure(prepared->step, &prepared->scratch_bytes, error);
}

/* One pass over the data serves about ten bits of the transform's size. */
static bool prepare_fft(struct cuda_backend *cuda, struct prepared *prepared, struct error *error) {
    const struct fft_step *fft = &prepared->step->fft;
    uint64_t bytes =
        (uint64_t)(fft->batch * fft_count(fft, true)) * 4 * dtype_size(fft->input.dtype);
    double passes = ceil(log2((double)fft_count(fft, false)) / 10);
    return prepare_calls(prepared, "cufft", 1, passes * (double)estimate_ns(cuda, bytes, 0), error);
}

/* Factorisations reach a small part of the device's speed. Finding eigenvalues or singular values
 * also takes some launches for each column. */
static bool prepare_linalg(struct cuda_backend *cuda, struct prepared *prepared,
                           struct error *error) {
    const struct linalg_step *step = &prepared->step->linalg;
    double work_per_ns =
        (step->routine == LINALG_SVD ? 10.0 : 60.0) * cuda->properties.multiProcessorCount;
    if (step->a.dtype == GPUOPS_F64)
        work_per_ns /= sqrt(cuda->f64_cost);
    double column_ns = step->values.dtype ? 20000 : 2000;
    double unit_ns =
        50000 + column_ns * (double)MIN(step->m, step->n) + linalg_work(step) / work_per_ns;
    return prepare_calls(prepared, "cusolver", (uint64_t)step->batch, unit_ns, error);
}

static bool launch_calls(struct cuda_backend *cuda, const struct prepared *prepared,
                         const struct launch *launch, cudaStream_t stream, struct error *error) {
    const struct library_prepared *self = (const struct library_prepared *)prepared;
    struct stretch all = {.ns = prepared->estimate_ns, .units = self->units, .least_units = 1};
    struct library_call call = {.step = prepared->step,
                                .units = take_units(launch->part, all),
                                .scratch = launch->scratch,
                                .scratch_bytes = prepared->scratch_bytes,
                                .report = launch->report,
                                .stream = stream};
    struct step_operands operands = step_operands(prepared->step);
    for (unsigned i = 0; i < operands.count; i++)
        call.at[operands.all[i].position] =
            operand_pointer(operands.all[i].operand, launch->buffers);
    return !call.units.count || library_queue_add(cuda, self->library, &call, error);
}

const struct family fft_family = {.prepared_size = sizeof(struct library_prepared),
                                  .close = library_queue_close,
                                  .prepare = prepare_fft,
                                  .launch = launch_calls};
const struct family linalg_family = {.prepared_size = sizeof(struct library_prepared),
                                     .close = library_queue_close,
                                     .prepare = prepare_linalg,
                                     .launch = launch_calls};
