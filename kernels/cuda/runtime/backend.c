/* The CUDA backend's table: starting the families, and handing each step to its own. */
#include "kernels/cuda/express/express.h"
#include "kernels/cuda/formula/formulas.h"

static const struct family *const families[] = {
#define STEP(kind, name, ...) [STEP_##kind] = &name##_family,
#include "kernels/steps.def"
    [STEP_LAUNCH] = &launch_family,
    /* It has no kind of its own. */
    [STEP_KIND_COUNT] = &transpose_family,
};

extern __attribute__((visibility("default"))) const struct backend_ops gpuops_backend;

extern const struct family biased_matmul_family, plain_matmul_family;

static bool warm_up(struct cuda_backend *cuda, struct error *error) {
    /* Any one will do, since all built-in kernels are compiled for the same architectures. */
    struct cudaFuncAttributes compiled;
    if (!queues_try_marks(cuda, error) ||
        !runtime_ok(cudaFuncGetAttributes(&compiled, express_kernel()), "load the built-in kernels",
                    error))
        return false;
    cuda->may_overlap = compiled.ptxVersion >= 90;
    card_measure_bus(cuda);
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (families[i] && families[i]->warm_up && !families[i]->warm_up(cuda, error))
            return false;
    return search_warm_up(cuda, error) && express_open(cuda, error) &&
           runtime_ok(cudaDeviceSynchronize(), "warm up the GPU", error);
}

static void cuda_close(struct backend *backend) {
    struct cuda_backend *cuda = cuda_of(backend);
    express_close(cuda);
    cudaDeviceSynchronize();
    for (size_t i = 0; !cuda->bare && i < COUNT_OF(families); i++)
        if (families[i] && families[i]->close)
            families[i]->close(cuda);
    fused_close(cuda);
    queues_close(cuda);
    free(cuda);
}

static bool cuda_open(const char *device, bool bare, struct backend **backend,
                      struct error *error) {
    struct cuda_backend *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return fail_no_memory(error);
    cuda->base.ops = &gpuops_backend;
    cuda->bare = bare;
    if (!card_open(cuda, device && *device ? device : "0", error)) {
        free(cuda);
        return false;
    }
    if (!queues_open(cuda, error) || !(bare || warm_up(cuda, error))) {
        cuda_close(&cuda->base);
        return false;
    }
    *backend = &cuda->base;
    return true;
}

static struct prepared *prepare_as(struct cuda_backend *cuda, const struct family *family,
                                   const struct step *step, struct error *error) {
    struct cuda_prepared *made = calloc(1, family->prepared_size);
    if (!made) {
        (void)fail_no_memory(error);
        return NULL;
    }
    *made = (struct cuda_prepared){.base.step = step, .family = family};
    if (family->prepare(cuda, &made->base, error))
        return &made->base;
    free(made);
    return NULL;
}

static bool cuda_prepare(struct backend *backend, const struct step *step,
                         struct prepared **prepared, struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    const struct family *family = families[step->kind];
    if (!family || !family->prepare || (cuda->bare && step->kind != STEP_LAUNCH))
        return fail(error, GPUOPS_UNSUPPORTED, "this backend runs no step of kind %d", step->kind);

    if (step->kind == STEP_MAP && transpose_claims(&step->map))
        family = &transpose_family;
    struct prepared *made = prepare_as(cuda, family, step, error);
    /* Which products the library has an algorithm for depends on its version and on the card. */
    if (!made && step->kind == STEP_MATMUL && error->status == GPUOPS_UNSUPPORTED) {
        error->status = GPUOPS_OK;
        made = prepare_as(cuda, &plain_matmul_family, step, error);
    }
    if (made)
        *prepared = made;
    return made;
}

/* It needs the scratch of the product alone. Null if the library cannot add the bias. */
static struct prepared *prepare_biased_matmul(struct cuda_backend *cuda, const struct step *step) {
    struct error unused;
    return prepare_as(cuda, &biased_matmul_family, step, &unused);
}

static void cuda_prepare_group(struct backend *backend, struct prepared *const *steps) {
    steps[0]->group = steps[0]->step->kind == STEP_MATMUL
                          ? prepare_biased_matmul(cuda_of(backend), steps[0]->step)
                          : group_prepare(cuda_of(backend), steps);
}

static void cuda_forget(struct backend *backend, struct prepared *prepared) {
    struct cuda_prepared *made = (struct cuda_prepared *)prepared;
    if (prepared->group)
        cuda_forget(backend, prepared->group);
    if (made->family->forget)
        made->family->forget(cuda_of(backend), prepared);
    free(made);
}

static bool cuda_launch(struct backend *backend, const struct prepared *prepared,
                        const struct launch *launch, struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    const struct family *family = ((const struct cuda_prepared *)prepared)->family;
    return family->launch(cuda, prepared, launch, cuda->streams[launch->queue], error) &&
           runtime_ok(cudaGetLastError(), "launch a kernel", error);
}

const struct backend_ops gpuops_backend = {
    .name = "cuda",
    .open = cuda_open,
    .close = cuda_close,
    .free_bytes = memory_free_bytes,
    .reserve = memory_reserve,
    .unreserve = memory_unreserve,
    .slab_create = memory_slab_create,
    .slab_export = memory_slab_export,
    .slab_import = memory_slab_import,
    .slab_destroy = memory_slab_destroy,
    .map = memory_map,
    .unmap = memory_unmap,
    .clear = memory_clear,
    .enter_thread = memory_enter_thread,
    .host_register = memory_host_register,
    .host_unregister = memory_host_unregister,
    .prepare = cuda_prepare,
    .forget = cuda_forget,
    .launch = cuda_launch,
    .mark = queues_mark,
    .passed = queues_passed,
    .check = queues_check,
    .express_prepare = express_prepare,
    .express_post = express_post,
    .express_poll = express_poll,
    .express_stop = express_stop,
    .is_fused = fused_is_loaded,
    .prepare_group = cuda_prepare_group,
    .fused_source = fused_source,
    .load_fused = fused_load,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_finish = graph_finish,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
    .search = &cuda_search_ops,
    .user_kernel = &cuda_user_kernel_ops,
};
