file(GLOB sources CONFIGURE_DEPENDS *.c functions/*.c)
add_library(gpuops_expr STATIC ${sources})
target_link_libraries(gpuops_expr PUBLIC gpuops_kernels PRIVATE gpuops_wire)
