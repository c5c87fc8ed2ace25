/* What maps and reductions share on the host: layouts, costs, and the kernels of each tier. */
#pragma once

#include "kernels/cuda/formula/words.h"
#include "kernels/cuda/runtime/core.h"

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

struct fused_kernels {
    CUfunction general;
    CUfunction plain; /* maps only */
};

/* The start of the state for whatever is fusable. */
struct prepared_fusable {
    struct cuda_prepared base;
    struct fused_module *module; /* as of this `generation` of the loaded modules */
    uint64_t generation;
};

/* The start of the state for a map or a reduction. */
struct prepared_formula {
    struct prepared_fusable fusable;
    uint32_t register_count;
    struct program program;
};

/* layout.c */
struct divisor make_divisor(uint64_t value);
uint64_t element_count(const struct elements *elements, uint32_t first_axis, uint32_t end_axis);
/* The axes from `slowest` on, and then those before it, are the layout's in C order. */
void layout_init(struct layout *layout, const struct elements *elements, uint32_t slowest);
void walk_init(struct walk *walk, const struct elements *elements, const struct strided *operand,
               uint32_t slowest);
/* Fills in the addresses and constants, and says whether every input is dense and starts aligned.
 */
bool layout_bind(struct layout *layout, const struct elements *elements, const uint64_t *buffers);
bool walk_bind(struct walk *walk, const struct operand *operand, const uint64_t *buffers);
/* The bytes of one element of every input. */
uint32_t input_bytes(const struct elements *elements);
/* The time that the fused tier takes, given what else it writes. */
uint64_t formula_ns(const struct cuda_backend *cuda, const struct elements *elements,
                    const struct operand *output, uint64_t output_count);

/* encode.c. Gives the number of registers that the interpreter needs. */
uint32_t encode_program(const struct formula *formula, struct program *program);
/* Two where a thread's pair of vectors would cross the bus as scattered halves. */
uint32_t map_pack_length(const struct map_step *map);

/* fused.c. Null while the step has no loaded kernel. */
const struct fused_kernels *fused_find(struct cuda_backend *cuda, const struct prepared *step);
/* How many elements of a plain map's widest operand fill a vector. */
uint32_t map_vector_length(const struct map_step *map);
bool fused_launch(CUfunction kernel, uint64_t blocks, uint32_t threads, void *work,
                  cudaStream_t stream, struct error *error);
/* The members of a struct that holds the formula for fused.cuh. */
void write_formula(FILE *source, const struct formula *formula);

/* group.c */
extern const struct family group_family;
/* Null if it has no kernel for them. */
struct prepared *group_prepare(struct cuda_backend *cuda, struct prepared *const *steps);
void group_write_source(FILE *source, const struct prepared *prepared);

/* reduce.c and softmax.cu: how a step lays threads over a row, which decides its bits. */
const struct reduce_work *reduce_work_of(const struct prepared *prepared);
/* For a row that fits a block. Each of them takes a vector at a time. */
uint32_t softmax_row_threads(const struct softmax_step *softmax);

/* interpreter.cu */
bool interpreter_warm_up(struct cuda_backend *cuda, struct error *error);
void interpret_map(const struct prepared_formula *prepared, const struct map_work *work,
                   uint64_t blocks, cudaStream_t stream);
void interpret_reduce(const struct prepared_formula *prepared, const struct reduce_work *work,
                      uint64_t blocks, cudaStream_t stream);

/* reduce_parts.cu: folds (part_count, kept) into (kept). */
bool parts_warm_up(struct cuda_backend *cuda, struct error *error);
bool join_parts(const struct cuda_backend *cuda, enum fold fold, struct results parts,
                uint64_t part_count, uint64_t kept, struct results output, cudaStream_t stream,
                struct error *error);

#ifdef __cplusplus
}
#endif
