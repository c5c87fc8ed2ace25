# What both backends and the planner share. Backends link it; it knows none of them.
file(GLOB shared_sources CONFIGURE_DEPENDS *.c)
add_library(gpuops_kernels STATIC ${shared_sources})
target_link_libraries(gpuops_kernels PUBLIC gpuops_common m ${CMAKE_DL_LIBS})

add_subdirectory(cpu)
if(GPUOPS_HAVE_CUDA)
    add_subdirectory(cuda)
endif()
