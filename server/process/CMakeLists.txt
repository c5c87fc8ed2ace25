# What the daemon and its helper programs share, and how those confine themselves.
add_library(gpuops_process STATIC io.c process.c)
target_link_libraries(gpuops_process PUBLIC gpuops_wire gpuops_kernels)

if(GPUOPS_HAVE_CUDA)
    pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET GLOBAL libseccomp)
    add_library(gpuops_confine STATIC confine.c)
    target_link_libraries(gpuops_confine PUBLIC gpuops_common PkgConfig::SECCOMP)
endif()
