/* The fused tier on the host: a step's source, and the bounded set of loaded kernels. */
#include "kernels/cuda/formula/formulas.h"

#include <stdio.h>
#include <string.h>

enum {
    MAX_MODULES = 256,
    /* Bytes that a thread should have in flight, and instructions worth repeating for that. */
    UNROLLED_BYTES = 64,
    UNROLLED_INSTRUCTIONS = 32,
};

/* fused.cuh with all that it includes, made by embed.cmake. */
extern const char fused_skeleton[];

struct fused_module {
    /* What follows the skeleton in a source: numbers only, and none of them a constant. */
    char *suffix;
    CUmodule module;
    struct fused_kernels kernels;
    uint64_t last_use, generation /* the first that had it */;
};

struct fused {
    uint64_t generation, uses;
    struct fused_module modules[MAX_MODULES]; /* free where there is no suffix */
};

uint32_t map_vector_length(const struct map_step *map) {
    size_t widest = dtype_size(map->output.at.dtype);
    for (uint32_t i = 0; i < map->elements.formula.input_count; i++)
        widest = MAX(widest, dtype_size(map->elements.inputs[i].at.dtype));
    return VECTOR_BYTES / widest;
}

static uint32_t choose_unroll(const struct elements *elements) {
    uint32_t unroll = MAX_UNROLL;
    while (unroll > 1 && (unroll * PACK_LENGTH * input_bytes(elements) > UNROLLED_BYTES ||
                          unroll * elements->formula.length > UNROLLED_INSTRUCTIONS))
        unroll /= 2;
    return unroll;
}

void write_formula(FILE *source, const struct formula *formula) {
    fprintf(source, "static constexpr int dtype = %d;\nstatic constexpr instruction code[] = {",
            formula->result_dtype);
    for (uint32_t at = 0; at < formula->length; at++) {
        const struct instruction *op = &formula->code[at];
        fprintf(source, "{%d,%d,%d,%d,%d,%d},", op->opcode, op->dtype, op->target, op->a, op->b,
                op->c);
    }
    fputs("};\n", source);
}

static void write_step(FILE *source, const struct step *step) {
    bool is_map = step->kind == STEP_MAP;
    const struct elements *elements = is_map ? &step->map.elements : &step->reduce.elements;
    fprintf(source, "struct F {\nstatic constexpr int unroll = %u, vector_length = %u;\n",
            choose_unroll(elements), is_map ? map_vector_length(&step->map) : 0);
    write_formula(source, &elements->formula);
    if (is_map)
        fputs("};\nMAP_KERNELS\n", source);
    else
        fprintf(source, "};\nREDUCE_KERNEL(%d)\n", step->reduce.reducer);
}

/* `prefix` and then the suffix. Null if there is no memory. */
static char *make_source(const char *prefix, const struct prepared *prepared) {
    char *text = NULL;
    size_t length;
    FILE *source = open_memstream(&text, &length);
    if (!source)
        return NULL;
    fputs(prefix, source);
    if (((const struct cuda_prepared *)prepared)->family == &group_family)
        group_write_source(source, prepared);
    else
        write_step(source, prepared->step);
    if (!(ferror(source) | fclose(source)))
        return text;
    free(text);
    return NULL;
}

static struct fused_module *find_suffix(struct fused *fused, const char *suffix) {
    for (struct fused_module *module = fused->modules; module < fused->modules + MAX_MODULES;
         module++)
        if (module->suffix && !strcmp(module->suffix, suffix))
            return module;
    return NULL;
}

const struct fused_kernels *fused_find(struct cuda_backend *cuda, const struct prepared *step) {
    /* A cache of the look-up: the one part of a prepared step that ever changes. */
    struct prepared_fusable *prepared = (struct prepared_fusable *)step;
    struct fused *fused = cuda->fused;
    if (!fused)
        return NULL;
    if (prepared->generation <
        (prepared->module ? prepared->module->generation : fused->generation)) {
        char *suffix = make_source("", step);
        if (!suffix)
            return NULL;
        prepared->module = find_suffix(fused, suffix);
        free(suffix);
        prepared->generation = fused->generation;
    }
    if (!prepared->module)
        return NULL;
    prepared->module->last_use = ++fused->uses;
    return &prepared->module->kernels;
}

bool fused_is_loaded(struct backend *backend, const struct prepared *prepared) {
    return prepared->fusable && fused_find(cuda_of(backend), prepared);
}

char *fused_source(struct backend *backend, const struct prepared *prepared) {
    (void)backend;
    return make_source(fused_skeleton, prepared);
}

static void unload(struct fused_module *module) {
    if (module->module) {
        graphs_invalidate();
        cuModuleUnload(module->module);
    }
    free(module->suffix);
    *module = (struct fused_module){0};
}

/* A free one has never been used. */
static struct fused_module *least_recently_used(struct fused *fused) {
    struct fused_module *oldest = fused->modules;
    for (struct fused_module *module = oldest; module < fused->modules + MAX_MODULES; module++)
        if (module->last_use < oldest->last_use)
            oldest = module;
    return oldest;
}

static bool load_kernel(CUmodule module, const char *name, CUfunction *kernel,
                        struct error *error) {
    return driver_ok(cuModuleGetFunction(kernel, module, name), "find a fused kernel", error) &&
           driver_ok(cuFuncLoad(*kernel), "load a fused kernel", error);
}

bool fused_load(struct backend *backend, const char *source, const void *cubin, size_t size,
                struct error *error) {
    struct cuda_backend *cuda = cuda_of(backend);
    size_t skeleton_length = strlen(fused_skeleton);
    if (!size || strncmp(source, fused_skeleton, skeleton_length) != 0)
        return fail(error, GPUOPS_INVALID, "that is no fused kernel of this release");
    const char *suffix = source + skeleton_length;
    if (!cuda->fused && !(cuda->fused = calloc(1, sizeof *cuda->fused)))
        return fail_no_memory(error);
    struct fused *fused = cuda->fused;
    if (find_suffix(fused, suffix))
        return true;

    struct fused_module made = {.suffix = strdup(suffix), .last_use = ++fused->uses};
    if (!made.suffix)
        return fail_no_memory(error);
    if (!driver_ok(cuModuleLoadData(&made.module, cubin), "load a fused kernel", error) ||
        !load_kernel(made.module, "general", &made.kernels.general, error) ||
        (strstr(suffix, "MAP_KERNELS") &&
         !load_kernel(made.module, "plain", &made.kernels.plain, error))) {
        unload(&made);
        return false;
    }
    struct fused_module *place = least_recently_used(fused);
    unload(place);
    made.generation = ++fused->generation;
    *place = made;
    return true;
}

bool fused_launch(CUfunction kernel, uint64_t blocks, uint32_t threads, void *work,
                  cudaStream_t stream, struct error *error) {
    return driver_ok(
        cuLaunchKernel(kernel, (unsigned)blocks, 1, 1, threads, 1, 1, 0, stream, &work, NULL),
        "launch a fused kernel", error);
}

void fused_close(struct cuda_backend *cuda) {
    for (int i = 0; cuda->fused && i < MAX_MODULES; i++)
        unload(&cuda->fused->modules[i]);
    free(cuda->fused);
}
