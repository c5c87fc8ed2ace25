/* From Hopper on, a kernel's blocks may start before the last kernel of its stream has ended, which
 * hides the launch. See launch_overlapping. */
#pragma once

__device__ inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
