/* The body of a map kernel, for both tiers. NVRTC compiles this file too.
 *
 * A Program runs a formula on packs: load<PLAIN>(index, count) starts the loads, evaluate() gives
 * the values, and store() writes them. UNROLL packs are worth having in flight together. */
#pragma once

#include "kernels/cuda/formula/packs.cuh"

template <class Program> DEVICE void map_block(const Program &program, const map_work &work) {
    constexpr int UNROLL = least(Program::UNROLL, 2);
    const int length = work.pack_length, step = BLOCK_THREADS * length;
    uint64_t first = work.first + (uint64_t)blockIdx.x * (MAP_PACKS * step) + threadIdx.x * length;
#pragma unroll 1
    for (int pack = 0; pack < MAP_PACKS && first < work.end;
         pack += UNROLL, first += UNROLL * step) {
        typename Program::Loaded loaded[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            uint64_t index = first + i * step;
            loaded[i] = program.template load<false>(index, count_before(index, work.end, length));
        }
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            uint64_t index = first + i * step;
            int count = count_before(index, work.end, length);
            scalar values[PACK_LENGTH];
            program.evaluate(loaded[i], index, count, values);
            program.store(locate(work.layout, work.output, index, count), values);
        }
    }
}
