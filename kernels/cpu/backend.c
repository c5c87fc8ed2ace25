/* The CPU backend: cuts each family's recipe into slices and parts, and runs them. */
#include "kernels/cpu/family.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/workers.h"
#include "kernels/slicing.h"

#include <cblas.h>
#include <stdio.h>
#include <string.h>

enum {
    /* Work that takes less than waking a worker is done by the calling thread. */
    INLINE_NS = 20000,
    EXPRESS_CAPACITY = 256,
    /* For an express plan's temporaries, and as much for its scratch. */
    EXPRESS_BYTES = 64 << 10,
};

static const double LONGEST_STEP_NS = 100.0 * 24 * 3600 * SECOND;

struct cut {
    struct stretch stretch; /* of all the phase's rounds */
    int64_t units_per_part;
};

struct cpu_prepared {
    struct prepared base;
    struct step_operands operands;
    struct recipe recipe;
    struct cut cuts[MAX_PHASES];
};

struct express_plan {
    struct prepared *const *steps;
    size_t count;
    uint32_t temporary_buffer;
};

struct express_job {
    const struct express_plan *plan;
    const uint64_t *buffers;
    void *cookie;
};

struct cpu_backend {
    struct backend base;
    struct workers *workers;
    void *workspace; /* the calling thread's */
    char *express_memory;
    struct express_job express[EXPRESS_CAPACITY];
    size_t express_posted, express_ended;
};

struct slice {
    struct run run;
    unit_function *function;
    int64_t first, end, units_per_part;
};

static struct recipe (*const recipes[STEP_KIND_COUNT])(const struct step *) = {
#define STEP(kind, name, ...) [STEP_##kind] = name##_recipe,
#include "kernels/steps.def"
};

extern const struct backend_ops gpuops_backend __attribute__((visibility("default")));

static struct cpu_backend *cpu_of(const struct backend *backend) {
    return CONTAINER_OF(backend, struct cpu_backend, base);
}

bool cpu_submit(struct backend *backend, enum queue queue, part_function *function,
                uint64_t part_count, const void *arguments, size_t size, struct error *error) {
    return workers_submit(cpu_of(backend)->workers, queue, function, part_count, arguments, size,
                          error);
}

uint32_t cpu_worker_count(const struct backend *backend) {
    return workers_count(cpu_of(backend)->workers);
}

static void cpu_close(struct backend *backend) {
    struct cpu_backend *cpu = cpu_of(backend);
    if (cpu->workers)
        workers_stop(cpu->workers);
    free(cpu->workspace);
    free(cpu->express_memory);
    free(cpu);
}

static bool cpu_open(const char *device, bool bare, struct backend **backend, struct error *error) {
    (void)device, (void)bare;
    struct cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return fail_no_memory(error);
    cpu->workspace = aligned_alloc(64, WORKSPACE_BYTES);
    cpu->express_memory = aligned_alloc(256, 2 * EXPRESS_BYTES);
    if (!(cpu->workspace && cpu->express_memory ? workers_start(&cpu->workers, error)
                                                : fail_no_memory(error))) {
        cpu_close(&cpu->base);
        return false;
    }
    openblas_set_num_threads(1);
    cpu->base.ops = &gpuops_backend;
    struct device_info *info = &cpu->base.device;
    snprintf(info->name, sizeof info->name, "CPU, threads: %u", workers_count(cpu->workers));
    snprintf(info->uuid, sizeof info->uuid, "cpu");
    info->memory_bytes = memory_total_bytes();
    *backend = &cpu->base;
    return true;
}

static bool cpu_prepare(struct backend *backend, const struct step *step, struct prepared **result,
                        struct error *error) {
    if (!recipes[step->kind])
        return fail(error, GPUOPS_UNSUPPORTED, "the CPU backend cannot run CUDA kernels");
    struct cpu_prepared draft = {.operands = step_operands(step),
                                 .recipe = recipes[step->kind](step)};
    uint32_t workers = cpu_worker_count(backend);
    uint64_t total_ns = 0;
    for (size_t i = 0; i < draft.recipe.phase_count; i++) {
        const struct phase *phase = &draft.recipe.phases[i];
        if (step_has_trait(step, STEP_BLOCKS) && !check_library_call(phase->unit_ns, error))
            return false;
        int64_t units_per_part = (int64_t)MAX(1, PART_NS / phase->unit_ns);
        int64_t parts = MAX(piece_count(phase->units, units_per_part), 1);
        double ns = (double)phase->rounds * (double)phase->units * phase->unit_ns /
                    (double)MIN(parts, workers);
        if (ns > LONGEST_STEP_NS)
            return fail(error, GPUOPS_LIMIT, "the CPU backend would need %.0f days for this",
                        ns / SECOND / (24 * 3600));
        draft.cuts[i] =
            (struct cut){{total_ns, (uint64_t)ns + 1, (uint64_t)(phase->rounds * phase->units),
                          (uint64_t)MIN(phase->units, workers)},
                         units_per_part};
        total_ns += draft.cuts[i].stretch.ns;
    }
    draft.base = (struct prepared){
        .step = step,
        .scratch_bytes = draft.recipe.scratch_bytes,
        .estimate_ns = total_ns,
    };
    struct cpu_prepared *prepared = malloc(sizeof *prepared);
    if (!prepared)
        return fail_no_memory(error);
    *prepared = draft;
    *result = &prepared->base;
    return true;
}

static void cpu_forget(struct backend *backend, struct prepared *prepared) {
    (void)backend;
    free(CONTAINER_OF(prepared, struct cpu_prepared, base));
}

static void find_operands(struct run *run, const struct cpu_prepared *prepared,
                          const uint64_t *buffers, uint32_t temporary_buffer, char *temporaries) {
    run->step = prepared->base.step;
    memset(run->at, 0, sizeof run->at);
    for (unsigned i = 0; i < prepared->operands.count; i++) {
        const struct operand_use *use = &prepared->operands.all[i];
        run->at[use->position] = use->operand->buffer == temporary_buffer
                                     ? temporaries + use->operand->offset
                                     : operand_pointer(use->operand, buffers);
    }
    if (prepared->recipe.elements)
        elements_constants(prepared->recipe.elements, buffers, run->constants);
}

static void run_part(const void *arguments, uint64_t part, void *workspace) {
    const struct slice *slice = arguments;
    int64_t first = slice->first + (int64_t)part * slice->units_per_part;
    slice->function(&slice->run, first, MIN(first + slice->units_per_part, slice->end), workspace);
}

/* Launches units of one round, which `slice` names. */
static bool launch_units(struct cpu_backend *cpu, const struct prepared *prepared, enum queue queue,
                         const struct slice *slice, struct error *error) {
    if (prepared->estimate_ns <= INLINE_NS && workers_queue_is_empty(cpu->workers, queue)) {
        slice->function(&slice->run, slice->first, slice->end, cpu->workspace);
        return true;
    }
    uint64_t parts = (uint64_t)piece_count(slice->end - slice->first, slice->units_per_part);
    return cpu_submit(&cpu->base, queue, run_part, parts, slice, sizeof *slice, error);
}

static bool cpu_launch(struct backend *backend, const struct prepared *base,
                       const struct launch *launch, struct error *error) {
    const struct cpu_prepared *prepared = CONTAINER_OF(base, struct cpu_prepared, base);
    struct slice slice = {
        .run = {.scratch = (void *)(uintptr_t)launch->scratch, .report = launch->report}};
    find_operands(&slice.run, prepared, launch->buffers, NO_TEMPORARIES.buffer, NULL);
    for (size_t i = 0; i < prepared->recipe.phase_count; i++) {
        const struct phase *phase = &prepared->recipe.phases[i];
        struct range range = take_units(launch->part, prepared->cuts[i].stretch);
        slice.function = phase->function;
        for (int64_t at = (int64_t)range.first, end = at + (int64_t)range.count; at < end;) {
            slice.run.round = at / phase->units;
            slice.first = at % phase->units;
            int64_t count = MIN(end - at, phase->units - slice.first);
            slice.end = slice.first + count;
            slice.units_per_part = prepared->cuts[i].units_per_part;
            /* A slice may be short because its units are slow, so workers get equal parts. */
            if (count < phase->units) {
                int64_t workers = cpu_worker_count(backend);
                int64_t parts_each = piece_count(count, slice.units_per_part * workers);
                slice.units_per_part = piece_count(count, parts_each * workers);
            }
            if (!launch_units(cpu_of(backend), base, launch->queue, &slice, error))
                return false;
            at += count;
        }
    }
    return true;
}

static uint64_t cpu_mark(struct backend *backend, enum queue queue) {
    return workers_mark(cpu_of(backend)->workers, queue);
}

static uint64_t cpu_passed(struct backend *backend, enum queue queue) {
    return workers_passed(cpu_of(backend)->workers, queue);
}

static const char *express_obstacle(struct prepared *const *steps, size_t count,
                                    uint64_t temporary_bytes) {
    /* As on a GPU, so that a program takes the same way through the daemon on both. */
    const uint64_t kinds = 1 << STEP_COPY | 1 << STEP_MAP | 1 << STEP_REDUCE | 1 << STEP_SOFTMAX |
                           1 << STEP_SORT | 1 << STEP_TOPK | 1 << STEP_MATMUL;
    uint64_t ns = 0;
    for (size_t i = 0; i < count; i++) {
        if (!(kinds >> steps[i]->step->kind & 1))
            return "a step is not a copy, map, reduction, softmax, sort, topk or matrix product";
        if ((ns += steps[i]->estimate_ns) > INLINE_NS)
            return "it would take the daemon's own thread too long";
        if (MAX(steps[i]->scratch_bytes, temporary_bytes) > EXPRESS_BYTES)
            return "its temporaries take more than 64 KiB";
    }
    return NULL;
}

static struct express_plan *cpu_express_prepare(struct backend *backend,
                                                struct prepared *const *steps, size_t count,
                                                struct temporary_buffer temporaries,
                                                const char **obstacle) {
    (void)backend;
    if ((*obstacle = express_obstacle(steps, count, temporaries.bytes)))
        return NULL;
    struct express_plan *plan = malloc(sizeof *plan);
    if (plan)
        *plan = (struct express_plan){steps, count, temporaries.buffer};
    else
        *obstacle = "the daemon is out of memory";
    return plan;
}

static bool cpu_express_post(struct backend *backend, const struct express_plan *plan,
                             const uint64_t *buffers, void *cookie) {
    struct cpu_backend *cpu = cpu_of(backend);
    if (cpu->express_posted - cpu->express_ended == EXPRESS_CAPACITY)
        return false;
    cpu->express[cpu->express_posted++ % EXPRESS_CAPACITY] =
        (struct express_job){plan, buffers, cookie};
    return true;
}

static void run_express(const struct cpu_backend *cpu, const struct express_job *job) {
    for (size_t i = 0; i < job->plan->count; i++) {
        const struct cpu_prepared *prepared =
            CONTAINER_OF(job->plan->steps[i], struct cpu_prepared, base);
        struct run run = {.scratch = cpu->express_memory + EXPRESS_BYTES};
        find_operands(&run, prepared, job->buffers, job->plan->temporary_buffer,
                      cpu->express_memory);
        for (size_t at = 0; at < prepared->recipe.phase_count; at++) {
            const struct phase *phase = &prepared->recipe.phases[at];
            for (run.round = 0; phase->units && run.round < phase->rounds; run.round++)
                phase->function(&run, 0, phase->units, cpu->workspace);
        }
    }
}

static size_t cpu_express_poll(struct backend *backend, bool may_stay, void **cookies,
                               size_t capacity) {
    (void)may_stay;
    struct cpu_backend *cpu = cpu_of(backend);
    size_t count = 0;
    while (count < capacity && cpu->express_ended != cpu->express_posted) {
        const struct express_job *job = &cpu->express[cpu->express_ended++ % EXPRESS_CAPACITY];
        run_express(cpu, job);
        cookies[count++] = job->cookie;
    }
    return count;
}

/* Nothing is resident, the workers reach all host memory, a new memfd holds zeroes, and there is no
 * context that could fail. */

static bool cpu_express_stop(struct backend *backend) {
    (void)backend;
    return true;
}

static bool cpu_host_register(struct backend *backend, void *memory, size_t size,
                              struct error *error) {
    (void)backend, (void)memory, (void)size, (void)error;
    return true;
}

static void cpu_host_unregister(struct backend *backend, void *memory) {
    (void)backend, (void)memory;
}

static bool cpu_check(struct backend *backend, struct error *error) {
    (void)backend, (void)error;
    return true;
}

const struct backend_ops gpuops_backend = {
    .name = "cpu",
    .open = cpu_open,
    .close = cpu_close,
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
    .host_register = cpu_host_register,
    .host_unregister = cpu_host_unregister,
    .prepare = cpu_prepare,
    .forget = cpu_forget,
    .launch = cpu_launch,
    .mark = cpu_mark,
    .passed = cpu_passed,
    .check = cpu_check,
    .express_prepare = cpu_express_prepare,
    .express_post = cpu_express_post,
    .express_poll = cpu_express_poll,
    .express_stop = cpu_express_stop,
    .search = &cpu_search_ops,
};
