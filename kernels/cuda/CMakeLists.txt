# The CUDA backend's module. Only this folder sees CUDA's headers.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.c formula/*.c formula/*.cu express/*.c express/*.cu
     families/*.c families/*.cu search/*.c search/*.cu)

set(skeleton "${CMAKE_CURRENT_BINARY_DIR}/fused_skeleton.c")
file(GLOB skeleton_parts CONFIGURE_DEPENDS formula/*.h formula/*.cuh ../*.h ../*.def
     ../../proto/dtypes.def)
add_custom_command(
    OUTPUT "${skeleton}"
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${skeleton}" -P embed.cmake
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/formula"
    DEPENDS formula/embed.cmake ${skeleton_parts}
    VERBATIM)

add_library(gpuops-cuda MODULE ${sources} "${skeleton}")
target_link_libraries(gpuops-cuda PRIVATE
    gpuops_kernels CUDA::cudart_static CUDA::cuda_driver CUDA::cublasLt Threads::Threads)
# Bound lazily, so that it loads beside a driver that lacks some calls, and can say that it is too old.
target_link_options(gpuops-cuda PRIVATE
    LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:-z,lazy)

# No contraction, so that every tier rounds after each operation.
set(cuda_flags --fmad=false -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(GPUOPS_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(gpuops-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

set_target_properties(gpuops-cuda PROPERTIES
    PREFIX ""
    CUDA_STANDARD 20
    CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}"
    BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}"
    INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
install(TARGETS gpuops-cuda DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)

# Each is loaded at the first step that needs its library.
foreach(library cufft cusolver)
    add_library(gpuops-${library} MODULE libraries/${library}.c)
    target_link_libraries(gpuops-${library} PRIVATE
        gpuops_kernels CUDA::${library} CUDA::cuda_driver Threads::Threads)
    target_link_options(gpuops-${library} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
    set_target_properties(gpuops-${library} PROPERTIES
        PREFIX ""
        LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}"
        BUILD_RPATH "${CUDAToolkit_LIBRARY_DIR}"
        INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
    install(TARGETS gpuops-${library} DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)
endforeach()
