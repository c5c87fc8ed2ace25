gpuops_fuzz_target(cubin SOURCES fuzz/cubin.c ../server/sandbox/programs/cubin.c
                   LIBRARIES gpuops_process)
