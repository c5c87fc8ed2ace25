add_library(gpuops_module STATIC kernel_names.c module.c)
gpuops_server_messages(gpuops_module compile)
target_link_libraries(gpuops_module PUBLIC gpuops_process)

add_library(gpuops_compiler STATIC compiler.c)
target_link_libraries(gpuops_compiler PUBLIC gpuops_module gpuops_base)

if(GPUOPS_HAVE_CUDA)
    add_subdirectory("${PROJECT_SOURCE_DIR}/kernels/cuda/compile" toolkit)
    pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)
    # libstdc++ is for its demangler.
    gpuops_helper_program(gpuops-compiler gpuops_toolkit PkgConfig::CRYPTO stdc++)
endif()
