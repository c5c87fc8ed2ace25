/* The interpreter's map and reduce kernels, which serve a formula until its fused kernel is there.
 */
#include "kernels/cuda/formula/interpreter.cuh"
#include "kernels/cuda/formula/map.cuh"
#include "kernels/cuda/formula/reduce.cuh"

#include "kernels/cuda/formula/formulas.h"

namespace {

struct LayoutSource {
    static constexpr int THREADS = BLOCK_THREADS;
    static constexpr bool FRESH = false;

    const layout &operands;

    DEVICE uint64_t constant(const word &op) const {
        return operands.constants[op.value];
    }

    DEVICE Spot spot(const word &input, uint64_t index, int count) const {
        return locate(operands, operands.inputs[input.code >> CODE_A & 15], index, count);
    }
};

using BulkInterpreter = Interpreter<LayoutSource>;

__global__ void __launch_bounds__(BLOCK_THREADS, 8)
    map_any(const __grid_constant__ map_work work, const __grid_constant__ program program) {
    map_block(BulkInterpreter{{work.layout}, program.summary, program.words}, work);
}

__global__ void __launch_bounds__(BLOCK_THREADS, 5)
    reduce_any(const __grid_constant__ reduce_work work, const __grid_constant__ program program,
               int fold) {
    reduce_block(BulkInterpreter{{work.layout}, program.summary, program.words},
                 Folder{fold, widened(program.summary.dtype)}, work);
}

constexpr int shared_bytes(int register_count) {
    return register_count * REGISTER_BYTES * BLOCK_THREADS;
}

} // namespace

bool interpreter_warm_up(cuda_backend *, error *error) {
    /* With its own shared memory, a reduction may need more than a kernel gets unasked. */
    return load_kernels_beside((const void *)map_any, error) &&
           runtime_ok(cudaFuncSetAttribute(reduce_any, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           shared_bytes(FORMULA_MAX_REGISTERS)),
                      "set up the interpreter", error);
}

void interpret_map(const prepared_formula *prepared, const map_work *work, uint64_t blocks,
                   cudaStream_t stream) {
    map_any<<<blocks, BLOCK_THREADS, shared_bytes(prepared->register_count), stream>>>(
        *work, prepared->program);
}

void interpret_reduce(const prepared_formula *prepared, const reduce_work *work, uint64_t blocks,
                      cudaStream_t stream) {
    reduce_any<<<blocks, BLOCK_THREADS, shared_bytes(prepared->register_count), stream>>>(
        *work, prepared->program, prepared->fusable.base.base.step->reduce.reducer);
}
