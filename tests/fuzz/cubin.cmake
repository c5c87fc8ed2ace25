gpuops_fuzz_target(cubin SOURCES fuzz/cubin.c ../server/compiler/program/cubin.c
                   LIBRARIES gpuops_module)
