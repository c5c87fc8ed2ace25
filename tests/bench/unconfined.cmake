if(GPUOPS_HAVE_CUDA)
    gpuops_test_program(bench-unconfined-sandbox LIBRARIES gpuops_module
        SOURCES bench/unconfined.c ../server/sandbox/program/main.c
                ../server/sandbox/program/mappings.c)
endif()
