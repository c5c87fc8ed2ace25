gpuops_test_program(library-scenarios
    SOURCES system/library/main.c system/library/jobs.c system/library/lifetime.c
        system/library/freeing.c system/library/deferring.c system/library/history.c
    LIBRARIES gpuops)
if(GPUOPS_SANITIZE)
    target_compile_definitions(library-scenarios PRIVATE SANITIZED)
endif()
