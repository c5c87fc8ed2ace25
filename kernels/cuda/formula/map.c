/* STEP_MAP: launches each part of it in the best tier that is ready. */
#include "kernels/cuda/formula/formulas.h"

/* A multiple of what a block of any map kernel takes. */
enum {
    SLICE_GRAIN = BLOCK_THREADS * MAP_VECTORS * VECTOR_BYTES
};

struct prepared_map {
    struct prepared_formula formula;
    uint64_t count;
    uint32_t vector_length;
    struct map_work work;
};

static bool prepare(struct cuda_backend *cuda, struct prepared *prepared, struct error *error) {
    (void)error;
    struct prepared_map *made = (struct prepared_map *)prepared;
    const struct map_step *map = &prepared->step->map;
    const struct elements *elements = &map->elements;
    made->formula.register_count = encode_program(&elements->formula, &made->formula.program);
    layout_init(&made->work.layout, elements, 0);
    walk_init(&made->work.output, elements, &map->output, 0);
    made->work.pack_length = map_pack_length(map);
    made->vector_length = map_vector_length(map);
    made->count = element_count(elements, 0, elements->rank);
    prepared->estimate_ns = formula_ns(cuda, elements, &map->output.at, made->count);
    prepared->fusable = true;
    return true;
}

static bool launch_slice(struct cuda_backend *cuda, const struct prepared *prepared,
                         const struct launch *launch, cudaStream_t stream, struct error *error) {
    const struct prepared_map *made = (const struct prepared_map *)prepared;
    const struct map_step *map = &prepared->step->map;
    struct map_work bound = made->work, *work = &bound;
    struct range range = take_elements(prepared, launch, made->count, SLICE_GRAIN,
                                       2 * (uint64_t)cuda->properties.multiProcessorCount);
    work->first = range.first;
    work->end = range.first + range.count;
    bool plain = layout_bind(&work->layout, &map->elements, launch->buffers);
    plain &= walk_bind(&work->output, &map->output.at, launch->buffers);

    const struct fused_kernels *fused = fused_find(cuda, prepared);
    if (fused && plain) {
        uint64_t tile = BLOCK_THREADS * MAP_VECTORS * made->vector_length;
        return fused_launch(fused->plain, divide_up(range.count, tile), BLOCK_THREADS, work, stream,
                            error);
    }
    uint64_t blocks = divide_up(range.count, BLOCK_THREADS * MAP_PACKS * work->pack_length);
    if (fused)
        return fused_launch(fused->general, blocks, BLOCK_THREADS, work, stream, error);
    interpret_map(&made->formula, work, blocks, stream);
    return true;
}

const struct family map_family = {
    .prepared_size = sizeof(struct prepared_map),
    .warm_up = interpreter_warm_up,
    .prepare = prepare,
    .launch = launch_slice,
};
