set(generated "${CMAKE_CURRENT_BINARY_DIR}/compile.pb-c")
add_custom_command(
    OUTPUT "${generated}.c" "${generated}.h"
    COMMAND "${PROTOC_C}" -I. "-I${PROJECT_SOURCE_DIR}/proto"
            "--c_out=${CMAKE_CURRENT_BINARY_DIR}" compile.proto
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    DEPENDS compile.proto "${PROJECT_SOURCE_DIR}/proto/gpuops.proto"
    VERBATIM)

# What the daemon and its helper programs share.
add_library(gpuops_process STATIC "${generated}.c" module.c process.c)
target_include_directories(gpuops_process SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(gpuops_process PUBLIC gpuops_wire gpuops_kernels)

add_library(gpuops_sandbox STATIC child.c compiler.c loans.c sandbox.c sandboxes.c variables.c)
target_link_libraries(gpuops_sandbox PUBLIC gpuops_process gpuops_store)

if(GPUOPS_HAVE_CUDA)
    add_subdirectory("${PROJECT_SOURCE_DIR}/kernels/cuda/compile" toolkit)
    add_subdirectory(programs)
endif()
