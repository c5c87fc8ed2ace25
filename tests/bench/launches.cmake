if(GPUOPS_HAVE_CUDA)
    gpuops_test_program(bench-launches SOURCES bench/launches.c LIBRARIES gpuops CUDA::cuda_driver)
endif()
