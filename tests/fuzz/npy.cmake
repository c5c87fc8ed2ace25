gpuops_fuzz_target(npy SOURCES fuzz/npy.c LIBRARIES gpuops_npy)
