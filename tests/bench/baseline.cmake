if(GPUOPS_HAVE_CUDA)
    gpuops_test_program(bench-baseline SOURCES bench/baseline.cu)
endif()
